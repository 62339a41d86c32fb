"""The text of findings, run states, checkpoints and scan errors, shared by every output."""

from collections import defaultdict

from watcher.checkpoints.models import CheckpointInfo
from watcher.detection import Finding, collect_remedies
from watcher.errors import ErrorReason, ScanError
from watcher.runs.models import RunSnapshot, RunState, Snapshot

UNREADABLE_ERROR_KIND = "unreadable"

# A run with only these errors is still read normally.
_NON_BLOCKING_REASONS = (ErrorReason.CONCURRENT_WRITERS, ErrorReason.NOT_RETAINED)
_DURATION_UNITS = [(86400, "d"), (3600, "h"), (60, "min")]


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 2, such as "90 min"."""
    unit_seconds, unit = next(
        (entry for entry in _DURATION_UNITS if seconds >= 2 * entry[0]), (1, "s")
    )
    return f"{max(seconds / unit_seconds, 0):,.0f} {unit}"


def format_progress(run: RunSnapshot) -> str:
    """Return "step N of M", or "step N" if `max_steps` is unknown."""
    step, max_steps = run.metadata.global_step, run.metadata.max_steps or 0
    return f"step {step:,} of {max_steps:,}" if max_steps > 0 else f"step {step:,}"


def format_job_location(run: RunSnapshot) -> str:
    """List the host, process ID and Slurm job of `run`. The result is empty if none is known."""
    if (location := run.attempt.job_location) is None:
        return ""
    fields = {"host": location.host, "pid": location.pid, "Slurm job": location.slurm_job}
    return ", ".join(f"{label} {value}" for label, value in fields.items() if value)


def format_checkpoint_label(checkpoint: CheckpointInfo) -> str:
    """Name `checkpoint` in a sentence. A retained copy is outside the run, so its path is used."""
    name = checkpoint.path if checkpoint.is_retained else checkpoint.name
    return f"{name} (weights only)" if checkpoint.is_resumable is False else name


def format_checkpoint_caveat(checkpoint: CheckpointInfo) -> str:
    """Describe the limitations of a resume from `checkpoint`, or return "" if it has none."""
    if checkpoint.is_resumable is None:
        return "Whether it contains optimizer state is not known."
    if checkpoint.is_resumable:
        return ""
    return (
        "It lacks optimizer or scheduler state, so a resume restores weights only "
        "and restarts the learning rate schedule."
    )


def format_resume_lines(checkpoint: CheckpointInfo) -> list[str]:
    """Return the resume instruction and any caveat. The path ends its line, for easy copying."""
    lines = (f"Resume from {checkpoint.path}", format_checkpoint_caveat(checkpoint))
    return [line for line in lines if line]


def format_finding(finding: Finding) -> str:
    """Return the message of `finding`, naming its checkpoint if a rollback would help."""
    if finding.checkpoint is None:
        if finding.is_critical:
            return f"{finding.message} The run has no usable checkpoint from before the onset."
        return finding.message
    label = format_checkpoint_label(finding.checkpoint)
    if finding.invalidates_checkpoint:
        return f"{finding.message} The last good checkpoint is {label}."
    if finding.recommends_earlier_checkpoint:
        return f"{finding.message} The checkpoint to keep is {label}."
    return finding.message


def format_state_cause(run: RunSnapshot, *, include_location: bool = True) -> str | None:
    """Explain why `run` is failed, stalled or abandoned. Return None for any other state.

    With `include_location`, the text names the job's host, process ID and Slurm job.
    """
    timing = run.timing
    if timing.state is RunState.ABANDONED:
        return "The run stopped writing before its last step, and is no longer recent."
    if timing.state not in (RunState.FAILED, RunState.STALLED):
        return None
    progress = format_progress(run)
    if include_location and (location := format_job_location(run)):
        progress += f" ({location})"
    position = f"after training, at {progress}" if timing.has_training_ended else f"at {progress}"
    if timing.state is RunState.FAILED:
        return f"The job failed {position}: {timing.failure_message or 'unknown cause'}"
    timeout = format_duration(timing.stall_timeout)
    diagnosis = (
        "The process is alive, so it has probably hung."
        if timing.is_alive
        else "The job has exited or hung."
    )
    return f"The run has made no progress for over {timeout}, {position}. {diagnosis}"


def get_remedies(run: RunSnapshot) -> list[str]:
    """Return the recommended actions for `run`, most urgent first."""
    state, remedies = run.timing.state, collect_remedies(run.findings)
    if state is RunState.FAILED:
        return ["Read the end of the job's log, and fix the cause.", *remedies]
    if run.critical_finding and state in (RunState.RUNNING, RunState.STALLED):
        return ["Stop the job.", *remedies]
    if state is RunState.STALLED:
        remedy = "py-spy dump shows where it is blocked."
        if not run.timing.is_alive:
            remedy = f"Check with the scheduler whether the job is running. If it is, {remedy}"
        return [remedy, *remedies]
    return remedies


def select_resume_checkpoint(run: RunSnapshot) -> CheckpointInfo | None:
    """Return the checkpoint from which `run` should be resumed, or None to recommend no resume.

    A run with a critical finding always gets a recommendation. An interrupted run (failed,
    stalled, stopped or abandoned) gets one unless a finding recommends a different checkpoint,
    since the two would contradict each other.
    """
    last_good = run.last_good_checkpoint
    if run.critical_finding:
        return last_good
    if run.timing.state in (RunState.RUNNING, RunState.FINISHED):
        return None
    has_conflict = any(
        finding.recommends_earlier_checkpoint and finding.checkpoint not in (last_good, None)
        for finding in run.findings
    )
    return None if has_conflict else last_good


def format_error(error: ScanError) -> str:
    """Return "PATH: MESSAGE"."""
    return f"{error.path}: {error.message}"


def get_error_kind(error: ScanError) -> str:
    """Classify `error` for reports as "unreadable", "two_jobs" or "not_kept"."""
    return error.reason.value if error.reason in _NON_BLOCKING_REASONS else UNREADABLE_ERROR_KIND


def group_errors_by_run(snapshot: Snapshot) -> dict[RunSnapshot, list[ScanError]]:
    """Map each run that has scan errors to those errors.

    A run under an unreachable root has the root's error in place of its own.
    """
    root_errors = {
        root.name: [
            ScanError(
                root=root.name,
                run="",
                path=root.name,
                reason=ErrorReason.HUNG if root.is_hung else ErrorReason.IO,
                message=root.error_message,
                since=root.last_reachable_time,
            )
        ]
        for root in snapshot.roots
        if root.error_message
    }
    run_errors = defaultdict(list)
    for error in snapshot.errors:
        run_errors[error.root, error.run].append(error)
    return {
        run: errors
        for run in snapshot.runs
        if (errors := root_errors.get(run.root) or run_errors.get((run.root, run.name)))
    }
