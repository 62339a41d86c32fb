"""Problems of the host: slower steps, a restart, a corrupt checkpoint and a full disk."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watcher.detection.models import (
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
)
from watcher.detection.statistics import find_streak_start, mean, median
from watcher.history import keys
from watcher.history.series import FloatArray, StepTimestamps

_MAX_INTERVAL_COUNT = 256
_MIN_INTERVAL_SECONDS = 10  # The timestamps of some logs have a resolution of one second.
_BYTES_PER_UNIT = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}


class Slowdown(NamedTuple):
    """The median seconds per step before and after the onset."""

    previous_duration: float
    current_duration: float


def detect_slowdown(
    context: RuleContext, is_suppressed: SuppressionCheck[Slowdown]
) -> RuleMatch | None:
    """Match a sustained increase of the step duration by `slowdown_factor`."""
    thresholds = context.thresholds
    factor, min_intervals = thresholds.slowdown_factor, thresholds.slowdown_min_intervals
    steps, seconds = _sample_timestamps(context.inputs.step_timestamps)
    if len(steps) <= 2 * min_intervals:
        return None
    durations = (seconds[1:] - seconds[:-1]) / (steps[1:] - steps[:-1])
    # One or two slow intervals are an evaluation, or time in the scheduler's queue.
    recent_duration = min(durations[-min_intervals:].tolist())
    if recent_duration < factor * durations.min():
        return None
    onset_index = find_streak_start(durations > recent_duration / math.sqrt(factor))
    if not min_intervals <= onset_index < len(durations):
        return None
    slowdown = Slowdown(median(durations[:onset_index]), median(durations[onset_index:]))
    if not 0 < factor * slowdown.previous_duration <= slowdown.current_duration:
        return None
    min_seconds = min(thresholds.slowdown_min_seconds, seconds[onset_index] - seconds[0])
    if seconds[-1] - seconds[onset_index] < min_seconds or is_suppressed(slowdown):
        return None
    values = {"previous": slowdown.previous_duration, "current": slowdown.current_duration}
    return RuleMatch(steps.item(onset_index), steps.item(onset_index), values)


def _sample_timestamps(timestamps: StepTimestamps) -> tuple[NDArray[np.int64], FloatArray]:
    """Return a bounded number of evenly spaced steps, and their times in seconds.

    The stride is a power of two, so that the samples stay stable as timestamps are appended.
    """
    elapsed = timestamps.seconds.item(-1) - timestamps.seconds.item(0) if len(timestamps) else 0
    interval_count: float = 1
    if elapsed > _MIN_INTERVAL_SECONDS:
        interval_count = min(elapsed / _MIN_INTERVAL_SECONDS, _MAX_INTERVAL_COUNT)
    stride = 1 << max(math.ceil((len(timestamps) - 1) / interval_count) - 1, 0).bit_length()
    return timestamps.steps[::stride], timestamps.seconds[::stride]


def has_completion_length_increased(context: RuleContext, slowdown: Slowdown) -> bool:
    """Suppress a slowdown that the generation of longer completions explains."""
    lengths = context.get_series(keys.COMPLETION_LENGTH).filter_finite_nonzero().values
    if not len(lengths):
        return False
    row_count = context.thresholds.no_learning_min_rows
    initial_length, recent_length = mean(lengths[:row_count]), mean(lengths[-row_count:])
    duration_ratio = slowdown.current_duration / slowdown.previous_duration
    return duration_ratio * initial_length < context.thresholds.slowdown_factor * recent_length


SLOWDOWN = Rule(
    name="slowdown",
    kind=FindingKind.SLOWDOWN,
    severity=Severity.WARNING,
    priority=110,
    detector=detect_slowdown,
    suppressions=(has_completion_length_increased,),
    message=(
        "A step has taken {current:.3g} s since step {onset_step:,}, up from {previous:.3g} s: "
        "likely a throttled device, a starved data loader, or another job on the same machine."
    ),
    remedy="Check for a throttled or shared GPU, and for slow storage.",
)


def detect_restart(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match if a restart in the same process discarded at least `sustained_min_steps`."""
    step_count = context.inputs.restarted_from_step or 0
    if step_count < context.thresholds.sustained_min_steps:
        return None
    return RuleMatch(0, 0, {"step_count": step_count})


RESTART = Rule(
    name="restart",
    kind=FindingKind.RESTART,
    severity=Severity.WARNING,
    priority=115,
    is_reported_with_critical=True,
    detector=detect_restart,
    message=(
        "Training restarted at step 0 in the same process, and discarded {step_count:,} steps: "
        "likely auto_find_batch_size or a retry after an error."
    ),
    remedy="Set a batch size that fits in memory, or resume from a checkpoint when retrying.",
)


def detect_corrupt_checkpoint(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a latest checkpoint that failed validation."""
    checkpoint = context.inputs.latest_checkpoint
    if checkpoint is None or not checkpoint.corruption:
        return None
    values = {"checkpoint_name": checkpoint.name, "corruption": checkpoint.corruption}
    if checkpoint.is_final_model:
        return RuleMatch(checkpoint.step, checkpoint.step, values, variant="final_model")
    return RuleMatch(checkpoint.step, checkpoint.step - 1, values)


BAD_CHECKPOINT = Rule(
    name="bad_checkpoint",
    kind=FindingKind.BAD_CHECKPOINT,
    severity=Severity.WARNING,
    priority=120,
    is_reported_with_critical=True,
    detector=detect_corrupt_checkpoint,
    message=(
        "{checkpoint_name} cannot be loaded: {corruption}. It is the latest, so "
        "resume_from_checkpoint=True would select it."
    ),
    message_variants=frozendict(final_model="The final model cannot be loaded: {corruption}."),
    remedy="Pass an earlier checkpoint as resume_from_checkpoint: the latest will not load.",
    indicates_corrupt_checkpoint=True,
)


def detect_disk_full(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match if `AuxiliaryInputs.disk_shortage` is set."""
    if context.inputs.disk_shortage is None:
        return None
    checkpoint_size, free_space = map(_format_bytes, context.inputs.disk_shortage)
    checkpoint = context.inputs.latest_checkpoint
    step = checkpoint.step if checkpoint else context.metadata.global_step
    return RuleMatch(step, step, {"checkpoint_size": checkpoint_size, "free_space": free_space})


def _format_bytes(byte_count: int) -> str:
    for unit, unit_bytes in _BYTES_PER_UNIT.items():
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.3g} {unit}"
    return f"{byte_count} B"


DISK_FULL = Rule(
    name="disk_full",
    kind=FindingKind.DISK_FULL,
    severity=Severity.WARNING,
    priority=130,
    is_reported_with_critical=True,
    detector=detect_disk_full,
    message=(
        "The next checkpoint will not fit: the latest takes {checkpoint_size}, and {free_space} is "
        "free. The job will likely fail when it writes that checkpoint."
    ),
    remedy="Free some space before the next checkpoint.",
)
