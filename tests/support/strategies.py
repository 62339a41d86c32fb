"""Hypothesis strategies for log rows. Their strings imitate the syntax of a state file."""

from hypothesis import strategies as st

_strings = st.sampled_from(
    ["", "2.5", "nan", "é", "},{", '"log_history": [', "},\n    {", "]}", "\\"]
)
_scalars = st.one_of(st.floats(), st.integers(), st.none(), st.booleans(), _strings)
_keys = st.sampled_from(["loss", "eval_loss", "epoch", "a/b", "two words", "log_history", "é"])

arbitrary_values = st.recursive(
    _scalars,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(_keys, children, max_size=2),
    max_leaves=4,
)
arbitrary_row = st.builds(
    lambda metrics, step_field: metrics | step_field,
    st.dictionaries(_keys, arbitrary_values, max_size=4),
    st.fixed_dictionaries({}, optional={"step": st.integers(0, 50) | _scalars}),
)
arbitrary_rows = st.lists(arbitrary_row, max_size=8)
