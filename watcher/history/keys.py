"""The log keys that the built-in rules interpret, by role. A role can have several names."""

LOSS = ("loss", "embedding_loss")  # The second is SetFit's.
EVAL_LOSS = ("eval_loss", "eval_embedding_loss")
GRADIENT_NORM = ("grad_norm",)
LEARNING_RATE = ("learning_rate",)
TOKEN_ACCURACY = ("mean_token_accuracy", "token_acc")  # TRL's and ms-swift's.

# Policy optimization: GRPO, AsyncGRPO, RLOO, PPO, SDPO and their variants.
REWARD = ("reward", "objective/rlhf_reward", "self_distillation/reward_mean")
REWARD_STD = ("reward_std", "reward_group_std", "self_distillation/reward_std")
ZERO_STD_GROUP_FRACTION = (
    "frac_reward_zero_std",
    "frac_zero_std_groups",
    "self_distillation/flat_group_fraction",
)
ENTROPY = ("entropy", "entropy/mean", "policy/entropy_avg")  # GRPO's, ms-swift's and PPO's.
KL_DIVERGENCE = ("kl",)
COMPLETION_LENGTH = ("completions/mean_length", "completion_length")
TRUNCATED_COMPLETION_FRACTION = ("completions/clipped_ratio", "response_clip_ratio")
POLICY_CLIP_RATIO = ("clip_ratio/region_mean", "clip_ratio")  # Also in rows that have no reward.
# Each reward function logs PREFIX + NAME, optionally followed by "/mean" or one of the suffixes.
REWARD_FUNCTION_PREFIXES = ("rewards/", "self_distillation/rewards/")
REWARD_FUNCTION_STD_SUFFIXES = ("/std", "/group_std")

# Preference training: DPO, KTO, ORPO and reward models.
REWARD_MARGIN = ("rewards/margins", "margin")
PREFERENCE_ACCURACY = ("rewards/accuracies", "accuracy")
CHOSEN_REWARD = ("rewards/chosen",)
CHOSEN_LOG_PROBABILITY = ("logps/chosen",)

_ESSENTIAL_KEYS = frozenset(("epoch", "train_loss", "train_runtime", "eval_runtime")).union(
    LOSS,
    EVAL_LOSS,
    GRADIENT_NORM,
    LEARNING_RATE,
    REWARD,
    REWARD_STD,
    ZERO_STD_GROUP_FRACTION,
    ENTROPY,
    KL_DIVERGENCE,
    COMPLETION_LENGTH,
    TRUNCATED_COMPLETION_FRACTION,
    POLICY_CLIP_RATIO,
    REWARD_MARGIN,
    PREFERENCE_ACCURACY,
    CHOSEN_LOG_PROBABILITY,
)


def is_essential(key: str) -> bool:
    """Return whether findings or run states depend on exactly this `key`."""
    return key in _ESSENTIAL_KEYS


def matches_essential_pattern(key: str) -> bool:
    """Return whether `key` is an essential key of one evaluation set or reward function."""
    if key.startswith("eval_"):
        return key.endswith(("_runtime", "_loss"))
    return key.startswith(REWARD_FUNCTION_PREFIXES)
