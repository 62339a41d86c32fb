"""Remedies that several rules share, selected by the run's hyperparameters and metrics."""

from watcher.detection.models import RuleContext
from watcher.history import keys

FROZEN_WEIGHTS_REMEDY = (
    "Check that some parameters are trainable, and that the loss depends on them."
)


def format_learning_rate(context: RuleContext) -> str:
    """Return "the learning rate", followed by its configured value if that is known."""
    rate = context.inputs.hyperparameters.get("learning_rate")
    return "the learning rate" + ("" if rate is None else f" (now {rate:.3g})")


def recommend_stable_updates(context: RuleContext) -> str:
    """Recommend a lower learning rate, and each safeguard that the run is known to lack."""
    hyperparameters = context.inputs.hyperparameters
    actions = [f"Lower {format_learning_rate(context)}"]
    if hyperparameters.get("max_grad_norm") == 0:
        actions.append("clip gradients with max_grad_norm")
    if hyperparameters.get("warmup_steps") == 0 and not hyperparameters.get("warmup_ratio"):
        actions.append("add a warm-up")
    return ", or ".join(actions) + "."


def recommend_divergence_remedy(context: RuleContext) -> str:
    return f"{recommend_stable_updates(context)} Inspect the data at the onset."


def recommend_overflow_remedy(context: RuleContext) -> str:
    uses_fp16 = context.inputs.hyperparameters.get("fp16")
    if uses_fp16:
        return f"Use bf16 in place of fp16, or lower {format_learning_rate(context)}."
    if uses_fp16 is None:
        return f"{recommend_stable_updates(context)} If the run uses fp16, use bf16 in its place."
    return recommend_divergence_remedy(context)


def recommend_policy_gradient_remedy(context: RuleContext) -> str:
    """Return the remedy for a policy that has no gradient although its rewards differ."""
    fractions = context.get_series(keys.TRUNCATED_COMPLETION_FRACTION).values
    if len(fractions) and fractions[-1] >= context.thresholds.supermajority_fraction:
        return "Raise max_completion_length, or turn off mask_truncated_completions."
    return FROZEN_WEIGHTS_REMEDY
