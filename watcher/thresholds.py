"""The thresholds of the detection rules and of the run states."""

from dataclasses import dataclass, field, fields


def _define_threshold[Number: (int, float)](toml_key: str, default: Number) -> Number:
    """Return a `Thresholds` field that the configuration file sets with `toml_key`."""
    return field(default=default, metadata={"toml_key": toml_key})


@dataclass(frozen=True)
class Thresholds:
    """The numeric parameters of the detection rules and of the run states.

    docs/findings.md describes each one under its TOML key. The keys are a public interface; the
    attribute names are not.
    """

    # Shared by several rules.
    baseline_rows: int = _define_threshold("level_rows", 5)
    sustained_min_rows: int = _define_threshold("stuck_rows", 5)
    sustained_min_steps: int = _define_threshold("stuck_steps", 20)
    recurrence_factor: float = _define_threshold("relapse_factor", 2.0)
    significance_z_score: float = _define_threshold("significance", 3.0)
    significant_drop_fraction: float = _define_threshold("clear_fall", 0.1)

    # nonfinite, zero_loss and lr_zero.
    invalid_loss_min_rows: int = _define_threshold("dead_rows", 3)
    zero_loss_min_steps: int = _define_threshold("dead_steps", 10)
    converged_loss: float = _define_threshold("converged_loss", 0.03)
    converged_loss_fraction: float = _define_threshold("converged_share", 0.1)
    rounding_tolerance: float = _define_threshold("rounded_loss", 0.001)
    completion_fraction: float = _define_threshold("schedule_end", 0.95)
    zero_learning_rate_steps: int = _define_threshold("lr_zero_steps", 200)

    # frozen.
    frozen_min_rows: int = _define_threshold("frozen_rows", 10)
    frozen_min_evals: int = _define_threshold("frozen_evals", 3)
    frozen_max_p_value: float = _define_threshold("frozen_chance", 0.001)
    masked_step_probability: float = _define_threshold("masked_step_chance", 0.2)
    abrupt_std_fraction: float = _define_threshold("abrupt_share", 0.5)
    sparse_reward_max_steps: int = _define_threshold("sparse_reward_steps", 100)

    # divergence.
    divergence_min_rows: int = _define_threshold("divergence_rows", 8)
    divergence_min_steps: int = _define_threshold("divergence_steps", 100)
    divergence_baseline_fraction: float = _define_threshold("divergence_rise", 0.12)
    divergence_progress_fraction: float = _define_threshold("divergence_setback", 0.2)
    divergence_noise_factor: float = _define_threshold("divergence_noise", 3.0)
    explosion_increase_fraction: float = _define_threshold("blow_up_rise", 0.6)
    initial_rows_increase_fraction: float = _define_threshold("first_rows_rise", 0.3)
    explosion_min_rows: int = _define_threshold("blow_up_rows", 3)
    explosion_min_steps: int = _define_threshold("blow_up_steps", 50)
    oscillation_row_fraction: float = _define_threshold("swing_share", 0.25)
    warmup_baseline_fraction: float = _define_threshold("hump_rise", 0.7)
    warmup_progress_fraction: float = _define_threshold("hump_setback", 0.85)
    recovery_fraction: float = _define_threshold("recovery_share", 0.25)
    initial_loss_increase_fraction: float = _define_threshold("initial_loss_increase", 0.08)
    confirmed_explosion_fraction: float = _define_threshold("confirmed_explosion_increase", 0.4)
    lost_progress_fraction: float = _define_threshold("lost_progress_increase", 0.05)
    unaffected_eval_fraction: float = _define_threshold("unaffected_eval_fraction", 0.25)

    # label_leakage and likelihood_displacement.
    leakage_loss_fraction: float = _define_threshold("leakage_loss_fraction", 0.01)
    displacement_fraction: float = _define_threshold("displacement_fraction", 0.25)
    displacement_margin_factor: float = _define_threshold("displacement_margin_factor", 4.0)

    # reward_collapse.
    reward_baseline_fraction: float = _define_threshold("reward_fall", 0.4)
    reward_progress_fraction: float = _define_threshold("reward_setback", 0.7)
    reward_noise_factor: float = _define_threshold("reward_noise", 2.5)
    reward_z_score: float = _define_threshold("reward_significance", 4.5)
    reward_drop_min_rows: int = _define_threshold("reward_rows", 4)
    reward_drop_min_steps: int = _define_threshold("reward_steps", 40)
    early_reward_drop_min_steps: int = _define_threshold("reward_least_steps", 10)
    recovery_max_steps: int = _define_threshold("recovery_steps", 100)
    stable_policy_factor: float = _define_threshold("steady_factor", 1.5)
    low_entropy_fraction: float = _define_threshold("entropy_low", 0.03)
    collapsed_entropy_fraction: float = _define_threshold("entropy_gone", 0.012)
    entropy_explosion_nats: float = _define_threshold("entropy_rise", 1.5)
    supermajority_fraction: float = _define_threshold("nearly_all", 0.9)
    empty_completion_length: float = _define_threshold("empty_length", 1.2)
    short_completion_fraction: float = _define_threshold("empty_share", 0.03)
    short_completion_length: float = _define_threshold("short_completion_length", 8.0)
    vanished_fraction: float = _define_threshold("vanished_fraction", 0.25)

    # no_learning.
    min_improvement: float = _define_threshold("learning_gain", 0.03)
    no_learning_min_rows: int = _define_threshold("learning_rows", 20)
    no_learning_min_steps: int = _define_threshold("learning_steps", 500)
    no_learning_min_progress: float = _define_threshold("learning_progress", 0.25)
    no_learning_floor_steps: int = _define_threshold("learning_min_steps", 60)
    trivial_loss_fraction: float = _define_threshold("trivial_loss_fraction", 0.75)
    unigram_loss_fraction: float = _define_threshold("unigram_loss_fraction", 0.6)
    min_early_improvement: float = _define_threshold("early_gain", 0.01)
    saturated_std_fraction: float = _define_threshold("mastered_spread", 0.2)

    # overfit and eval_collapse.
    sustained_min_evals: int = _define_threshold("lasting_evals", 2)
    overfit_increase_fraction: float = _define_threshold("overfit_rise", 0.1)
    overfit_noise_factor: float = _define_threshold("overfit_noise", 1.5)
    overfit_min_increase: float = _define_threshold("overfit_floor", 0.01)
    eval_collapse_factor: float = _define_threshold("collapse_factor", 2.0)
    direction_eval_count: int = _define_threshold("direction_evals", 4)
    max_score_count: int = _define_threshold("most_scores", 16)

    # spike and gradient_growth.
    spike_factor: float = _define_threshold("spike_factor", 4.0)
    spike_recent_rows: int = _define_threshold("spike_recent_rows", 20)
    spike_loss_ratio: float = _define_threshold("spike_loss_ratio", 1.5)
    spike_gradient_ratio: float = _define_threshold("spike_gradient_ratio", 10.0)
    preference_spike_ratio: float = _define_threshold("preference_spike_ratio", 3.0)
    clipped_spike_ratio: float = _define_threshold("clipped_spike_ratio", 100.0)
    gradient_growth_factor: float = _define_threshold("growth_factor", 20.0)
    gradient_growth_min_rows: int = _define_threshold("growth_rows", 8)

    # lr_restart and slowdown.
    restart_drop_factor: float = _define_threshold("restart_drop", 3.0)
    slowdown_factor: float = _define_threshold("slowdown_factor", 2.0)
    slowdown_min_intervals: int = _define_threshold("slowdown_stretches", 3)
    slowdown_min_seconds: int = _define_threshold("slowdown_seconds", 600)

    # Run states.
    stall_factor: float = _define_threshold("stall_factor", 3.0)
    stall_floor_seconds: int = _define_threshold("stall_floor_seconds", 15 * 60)
    stall_default_seconds: int = _define_threshold("stall_default_seconds", 12 * 3600)
    heartbeat_timeout_seconds: int = _define_threshold("heartbeat_timeout_seconds", 90)
    silent_work_seconds: int = _define_threshold("silent_work_seconds", 3600)
    abandoned_after_seconds: int = _define_threshold("abandoned_after_seconds", 24 * 3600)


THRESHOLD_FIELDS = frozendict(
    (threshold.metadata["toml_key"], threshold) for threshold in fields(Thresholds)
)
