"""The hidden variables over which the panels of the run dashboard repeat."""

from grafana_foundation_sdk.models.dashboard import VariableHide, VariableSort

from deploy.grafana.source.builders import create_query_variable, select_all_by_default
from deploy.grafana.source.promql import set_labels

# Regular expressions. A key is shown by default if it matches the first, and not the second.
MAIN_KEYS = (
    "loss|reward|learning_rate|grad_norm|kl|entropy|mean_token_accuracy"
    "|rewards/(accuracies|margins)|objective/.*|embedding_loss|eval_.*"
)
TIMING_SUFFIXES = ".*(runtime|_per_second|preparation_time)"


def create_key_variable(
    name, expression, fallback, pattern="(.*)", sort=VariableSort.ALPHABETICAL_DESC
):
    """Return a variable of the `key` labels of `expression`, parsed with the regex `pattern`.

    If there are none, its value is `fallback`, which becomes the title of one empty panel. The
    descending order puts `loss` before the evaluation keys.
    """
    query = f"count by (key) ({expression}) or on () {set_labels('vector(1)', key=fallback)}"
    variable = create_query_variable(name, name, f"query_result({query})")
    variable.regex(f'/key="{pattern}"/').sort(sort).hide(VariableHide.HIDE_VARIABLE)
    return select_all_by_default(variable)
