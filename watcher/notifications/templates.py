"""The text of notifications. Users parse the titles, so they must not change."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from watcher.incidents.incident import Incident, IncidentType
from watcher.incidents.messages import (
    format_finding,
    format_job_location,
    format_progress,
    format_resume_lines,
    get_remedies,
)
from watcher.notifications.planner import (
    FLAP_MESSAGE_COUNT,
    NotificationEvent,
    PendingNotification,
    ResolutionType,
)
from watcher.notifications.receivers import NotificationMessage, NotifyType
from watcher.runs.models import RunSnapshot
from watcher.sources.base import JobLocation


class _MessageTemplate(NamedTuple):
    title: str  # Follows the name of the run or root.
    batch_title: str  # Follows the number of notifications.
    notify_type: NotifyType
    impact: str = ""  # A line of the body that describes the effect on monitoring.


_TEMPLATES: dict[NotificationEvent | None, _MessageTemplate] = {
    IncidentType.CRITICAL_FINDING: _MessageTemplate(
        "is broken: {kind}", "runs are broken", "failure"
    ),
    IncidentType.FAILED: _MessageTemplate("has failed", "runs have failed", "failure"),
    IncidentType.UNREACHABLE: _MessageTemplate(
        "is unreachable", "paths are unreachable", "failure", "Its runs are not being monitored."
    ),
    IncidentType.CONCURRENT_WRITERS: _MessageTemplate(
        "has two jobs writing in it", "folders each have two jobs", "warning"
    ),
    IncidentType.UNREADABLE: _MessageTemplate(
        "is unreadable", "runs are unreadable", "warning", "This run is not being monitored."
    ),
    IncidentType.STALLED: _MessageTemplate("has stalled", "runs have stalled", "warning"),
    IncidentType.WARNING: _MessageTemplate("has a warning: {kind}", "warnings", "warning"),
    ResolutionType.REACHABLE: _MessageTemplate(
        "is back", "paths are back", "success", "Monitoring of its runs has resumed."
    ),
    ResolutionType.READABLE: _MessageTemplate(
        "can be read again", "runs can be read again", "success", "Monitoring has resumed."
    ),
    ResolutionType.RECOVERED: _MessageTemplate("has recovered", "runs have recovered", "success"),
    ResolutionType.ENDED: _MessageTemplate("has {state}", "runs have ended", "info"),
}
# The fraction of a receiver's limit for the body. The title, link and escaping need the rest.
_BODY_LENGTH_FRACTION = 0.8


def build_message(
    pending: PendingNotification, external_url: str | None, now: float
) -> NotificationMessage:
    """Build the message for one notification. It links to the web UI if `external_url` is set."""
    (root_name, run_name), run, _ = pending.target
    query = f"?{urlencode({'run': run_name, 'root': root_name}, errors='replace')}" if run else ""
    link = f"{external_url}/{query}" if external_url else None
    incident = pending.incident
    return NotificationMessage(
        title=_format_title(pending),
        lines=list(_format_body(pending, now)),
        notify_type=_TEMPLATES[pending.event].notify_type,
        link=link,
        environment=_build_environment(run, incident, link) if run and incident else {},
        alert_keys=[sent.alert_key for sent in pending.state_updates.values() if sent.alert_key],
    )


def build_batch_message(
    batch: Sequence[PendingNotification], external_url: str | None, now: float, max_length: int
) -> NotificationMessage:
    """Build one message for a `batch` of notifications of the same event, with a line for each.

    If the full lines exceed `max_length` characters, it lists as many titles as fit.
    """
    max_length = int(max_length * _BODY_LENGTH_FRACTION)
    lines = [
        " ".join([f"• {_format_title(pending)}.", *_format_body(pending, now)]) for pending in batch
    ]
    if sum(len(line) + 1 for line in lines) > max_length:
        lines = list(_format_title_list(batch, max_length))
    template = _TEMPLATES[batch[0].event]
    title = f"{len(batch):,} {template.batch_title}"
    link = external_url and f"{external_url}/"
    return NotificationMessage(title, lines, template.notify_type, link)


def _format_title(pending: PendingNotification) -> str:
    run, incident = pending.target.run, pending.incident
    suffix = _TEMPLATES[pending.event].title.format(
        kind=incident and incident.kind, state=run and run.timing.state
    )
    return f"{pending.target.name} {suffix}"


def _format_title_list(batch: Sequence[PendingNotification], max_length: int) -> Iterator[str]:
    total_length = 0
    for index, pending in enumerate(batch):
        owner = f" (owner {run.owner})" if (run := pending.target.run) else ""
        line = f"• {_format_title(pending)}{owner}"
        total_length += len(line) + 1
        if total_length > max_length:
            yield f"and {len(batch) - index:,} more."
            return
        yield line


def _format_body(pending: PendingNotification, now: float) -> Iterator[str]:
    run = pending.target.run
    if pending.incident:
        yield pending.incident.message
    if impact := _TEMPLATES[pending.event].impact:
        yield impact
    if run:
        yield from _format_run_details(pending, run)
    if pending.flapping_until > now:
        minutes = math.ceil((pending.flapping_until - now) / 60)
        yield (
            f"This incident is flapping: it has occurred {FLAP_MESSAGE_COUNT} times recently, so "
            f"its resolutions and recurrences will not be notified for {minutes:,} minutes."
        )
    if run:
        yield f"Run: {run.path} (owner {run.owner})"
        if location := format_job_location(run):
            yield f"Job: {location}"
        if run.labels:
            yield f"Labels: {', '.join(map('='.join, sorted(run.labels.items())))}"


def _format_run_details(pending: PendingNotification, run: RunSnapshot) -> Iterator[str]:
    event, incident = pending.event, pending.incident
    if event is IncidentType.CRITICAL_FINDING:
        if run.timing.failure_message:
            yield f"The job has failed: {run.timing.failure_message}"
        yield " ".join(get_remedies(run))
    if incident and incident.checkpoint and event is not IncidentType.WARNING:
        yield from format_resume_lines(incident.checkpoint)
    if event is ResolutionType.RECOVERED:
        yield f"The run is {run.timing.state}, at {format_progress(run)}."
        for finding in run.findings:
            if finding.indicates_schedule_restart:
                yield format_finding(finding)
    if event is ResolutionType.ENDED:
        key = next(iter(run.detection.primary_metric_keys), "loss")
        value = run.history.latest_values.get(key)
        final_metric = "" if value is None else f", with {key} {value:.4g}"
        yield f"The run ended at {format_progress(run)}{final_metric}."


def _build_environment(run: RunSnapshot, incident: Incident, link: str | None) -> dict[str, str]:
    """Return the variables of `--on-critical`, without their prefix."""
    location, checkpoint = run.attempt.job_location or JobLocation(), incident.checkpoint
    variables = {
        "RUN": run.name,
        "ROOT": run.root,
        "RUN_PATH": run.path,
        "RUN_URL": link,
        "OWNER": run.owner,
        "KIND": incident.kind,
        "STEP": incident.step,
        "MESSAGE": incident.message,
        "CHECKPOINT": checkpoint and checkpoint.path,
        "JOB_HOST": location.host,
        "JOB_PID": location.pid,
        "JOB_SLURM_ID": location.slurm_job,
        **{f"LABEL_{name.upper()}": value for name, value in run.labels.items()},
    }
    return {name: "" if value is None else str(value) for name, value in variables.items()}
