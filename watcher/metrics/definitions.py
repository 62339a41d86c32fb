"""The name, help string, labels and value of every metric."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from watcher import __version__
from watcher.detection import Finding
from watcher.errors import ErrorReason
from watcher.incidents.incident import Incident, IncidentTarget, iter_incident_targets
from watcher.metrics.run_values import (
    estimate_tokens_per_second,
    format_incident_cause,
    get_job_labels,
    get_last_eval_step,
)
from watcher.runs.models import RootSnapshot, RunSnapshot, Snapshot
from watcher.runs.timestamps import is_copied_run
from watcher.text import escape_surrogates

# The label values, the value (None is omitted), and optionally the run's user labels.
type MetricSample = (
    tuple[tuple[str, ...], float | None] | tuple[tuple[str, ...], float, Mapping[str, str]]
)
type DeliveryCounts = Mapping[tuple[str, str], int]  # By (receiver name, result).

_DEDICATED_KEYS = ("loss", "learning_rate", "grad_norm", "eval_loss")  # Each has its own metric.
_RESUMABLE_LABELS = {True: "yes", False: "no", None: "unknown"}


@dataclass(frozen=True)
class MetricDefinition[Source]:
    """A metric whose samples are computed from values of type `Source`."""

    name: str
    help: str
    labels: tuple[str, ...]
    get_samples: Callable[[Source], Iterable[MetricSample]]

    @property
    def type(self) -> Literal["counter", "gauge"]:
        return "counter" if self.name.endswith("_total") else "gauge"

    def collect(self, sources: Iterable[Source]) -> Metric:
        """Return a metric family with the samples of all `sources`."""
        family_class = CounterMetricFamily if self.type == "counter" else GaugeMetricFamily
        family = family_class(self.name, self.help, labels=self.labels)
        for source in sources:
            for sample in self.get_samples(source):
                if sample[1] is not None:
                    family.add_metric(sample[0], sample[1])
                    family.samples[-1].labels.update(*sample[2:])
        return family


def _define_run_gauge(
    name: str, help: str, get_value: Callable[[RunSnapshot], float | None]
) -> MetricDefinition[RunSnapshot]:
    return MetricDefinition(
        name, help, ("root", "run"), lambda run: [((run.root, run.name), get_value(run))]
    )


def _define_labeled_run_gauge(
    name: str,
    help: str,
    extra_labels: tuple[str, ...],
    get_samples: Callable[[RunSnapshot], Iterable[MetricSample]],
) -> MetricDefinition[RunSnapshot]:
    """Define a gauge whose `get_samples` supplies only the values of `extra_labels`."""

    def get_run_samples(run: RunSnapshot) -> list[MetricSample]:
        return [((run.root, run.name, *sample[0]), sample[1]) for sample in get_samples(run)]

    return MetricDefinition(name, help, ("root", "run", *extra_labels), get_run_samples)


def _define_key_gauge(key: str) -> MetricDefinition[RunSnapshot]:
    return _define_run_gauge(
        f"trainer_{key}", f"Latest logged {key}.", lambda run: run.history.latest_values.get(key)
    )


def _define_finding_gauge(
    name: str, help: str, get_value: Callable[[Finding], int | None]
) -> MetricDefinition[RunSnapshot]:
    def get_samples(run: RunSnapshot) -> list[MetricSample]:
        return [((finding.kind, finding.severity), get_value(finding)) for finding in run.findings]

    return _define_labeled_run_gauge(name, help, ("kind", "severity"), get_samples)


def _get_generic_key_samples(run: RunSnapshot, is_eval: bool) -> list[MetricSample]:
    """Return the latest value of each evaluation or training key that has no dedicated metric."""
    return [
        ((key.removeprefix("eval_"),), value)
        for key, value in sorted(run.history.latest_values.items())
        if key.startswith("eval_") == is_eval and key not in (*_DEDICATED_KEYS, "epoch")
    ]


def _get_hyperparameter_samples(run: RunSnapshot) -> list[MetricSample]:
    hyperparameters = sorted(run.hyperparameters.items())
    return [((name,), value) for name, value in hyperparameters if not isinstance(value, str)]


# These depend on one `RunSnapshot` only, so their text is cached for as long as it is current.
RUN_METRICS: list[MetricDefinition[RunSnapshot]] = [
    *map(_define_key_gauge, _DEDICATED_KEYS),
    _define_run_gauge(
        "trainer_reward", "Latest total reward of a policy run.", lambda run: run.detection.reward
    ),
    _define_labeled_run_gauge(
        "trainer_eval_metric",
        "Latest value of every other eval_ key, labeled without that prefix.",
        ("metric",),
        lambda run: _get_generic_key_samples(run, is_eval=True),
    ),
    _define_labeled_run_gauge(
        "trainer_train_metric",
        "Latest value of every other numeric key.",
        ("metric",),
        lambda run: _get_generic_key_samples(run, is_eval=False),
    ),
    _define_run_gauge(
        "trainer_global_step", "Number of completed steps.", lambda run: run.metadata.global_step
    ),
    _define_run_gauge("trainer_eval_step", "Step of the latest evaluation.", get_last_eval_step),
    _define_run_gauge(
        "trainer_max_steps", "Number of planned steps.", lambda run: run.metadata.max_steps
    ),
    _define_run_gauge(
        "trainer_epoch", "Number of completed epochs.", lambda run: run.metadata.epoch
    ),
    _define_run_gauge(
        "trainer_progress_ratio",
        "Completed steps as a fraction of the planned steps.",
        lambda run: run.metadata.progress,
    ),
    _define_run_gauge(
        "trainer_best_metric",
        "Best value of the Trainer's metric_for_best_model.",
        lambda run: run.metadata.best_metric,
    ),
    _define_run_gauge(
        "trainer_best_checkpoint_step",
        "Step of the Trainer's best_model_checkpoint.",
        lambda run: run.metadata.best_step,
    ),
    MetricDefinition(
        "trainer_run_info",
        "Always 1. The owner is the Unix user who owns the output directory.",
        ("root", "run", "owner"),
        lambda run: [((run.root, run.name, run.owner), 1, run.labels)],
    ),
    _define_labeled_run_gauge(
        "trainer_job_info",
        "Always 1. Where the latest attempt runs, and what it trains. An unknown label is empty.",
        ("hostname", "slurm_job_id", "pod_name", "model_name"),
        lambda run: [(labels, 1)] if any(labels := get_job_labels(run)) else [],
    ),
    _define_labeled_run_gauge(
        "trainer_family_info",
        "Always 1. The family is the training type: supervised, preference or policy.",
        ("family",),
        lambda run: [((run.detection.training_type,), 1)],
    ),
    _define_labeled_run_gauge(
        "trainer_hyperparameter",
        "Value of a numeric training argument. True is 1, and false is 0.",
        ("name",),
        _get_hyperparameter_samples,
    ),
    _define_labeled_run_gauge(
        "trainer_run_state",
        "1 for the current state: running, stalled, failed, abandoned, stopped or finished.",
        ("state",),
        lambda run: [((run.timing.state,), 1)],
    ),
    _define_run_gauge(
        "trainer_recent",
        "1 until the run is abandoned, or a day after it ends. Only recent runs raise alerts.",
        lambda run: run.timing.is_recent,
    ),
    _define_run_gauge(
        "trainer_last_update_timestamp_seconds",
        "Unix time of the run's last write.",
        lambda run: run.timing.last_write_time,
    ),
    _define_run_gauge(
        "trainer_stall_allowance_seconds",
        "Stall timeout: the time without progress after which the run is stalled.",
        lambda run: run.timing.stall_timeout,
    ),
    _define_run_gauge(
        "trainer_steps_per_second",
        "Step rate, estimated from the times of recent writes.",
        lambda run: run.timing.steps_per_second,
    ),
    _define_run_gauge(
        "trainer_tokens_per_second",
        "Logged train_tokens_per_second. Without it or after a resume, the recent token rate.",
        estimate_tokens_per_second,
    ),
    _define_run_gauge(
        "trainer_estimated_finish_timestamp_seconds",
        "Unix time at which a running job will reach its last step, at the current step rate.",
        lambda run: run.timing.finish_time,
    ),
    _define_run_gauge(
        "trainer_diverged",
        "1 while a critical finding is active, else 0.",
        lambda run: run.critical_finding is not None,
    ),
    _define_finding_gauge("trainer_finding", "1 while the finding is active.", lambda _: 1),
    _define_finding_gauge(
        "trainer_finding_onset_step",
        "Step at which the finding began.",
        lambda finding: finding.onset_step,
    ),
    _define_finding_gauge(
        "trainer_finding_checkpoint_step",
        "Step of the last checkpoint on disk from before the finding's onset.",
        lambda finding: finding.checkpoint.step if finding.checkpoint else None,
    ),
    _define_run_gauge(
        "trainer_last_good_checkpoint_step",
        "Step of the checkpoint to resume from: the last before any critical finding.",
        lambda run: run.last_good_checkpoint.step if run.last_good_checkpoint else None,
    ),
    _define_run_gauge(
        "trainer_last_good_checkpoint_resumable",
        "1 if the last good checkpoint has optimizer and scheduler state, 0 if weights only.",
        lambda run: run.last_good_checkpoint.is_resumable if run.last_good_checkpoint else None,
    ),
    _define_run_gauge(
        "trainer_kept_bytes",
        "Size of the checkpoints that --keep-good retains for the run.",
        lambda run: run.retained_bytes,
    ),
    _define_run_gauge(
        "trainer_spikes",
        "Number of loss and gradient spikes in the full history.",
        lambda run: run.detection.spike_count,
    ),
    _define_run_gauge(
        "trainer_last_spike_step",
        "Step of the latest spike.",
        lambda run: run.detection.last_spike_step,
    ),
    _define_run_gauge(
        "trainer_checkpoint_size_bytes",
        "Size of the latest checkpoint.",
        lambda run: run.checkpoint_bytes,
    ),
]


def _define_daemon_gauge(
    name: str, help: str, get_value: Callable[[Snapshot], float]
) -> MetricDefinition[Snapshot]:
    return MetricDefinition(name, help, (), lambda snapshot: [((), get_value(snapshot))])


def _define_root_metric(
    name: str, help: str, get_value: Callable[[RootSnapshot], float | None]
) -> MetricDefinition[Snapshot]:
    def get_samples(snapshot: Snapshot) -> list[MetricSample]:
        return [((root.name,), get_value(root)) for root in snapshot.roots]

    return MetricDefinition(name, help, ("root",), get_samples)


def _define_root_counter(
    name: str, help: str, counter_name: str, kind: str = ""
) -> MetricDefinition[Snapshot]:
    """Define a metric for the entry `(counter_name, kind)` of `RootSnapshot.counters`."""
    return _define_root_metric(name, help, lambda root: root.counters.get((counter_name, kind), 0))


def _define_labeled_root_counter(
    name: str, help: str, counter_name: str, label: str, kinds: Sequence[str]
) -> MetricDefinition[Snapshot]:
    """Define a metric with one series, starting at 0, for each of `kinds` as its `label`."""

    def get_samples(snapshot: Snapshot) -> list[MetricSample]:
        return [
            ((root.name, kind), root.counters.get((counter_name, kind), 0))
            for root in snapshot.roots
            for kind in kinds
        ]

    return MetricDefinition(name, help, ("root", label), get_samples)


def _get_free_space_samples(snapshot: Snapshot) -> list[MetricSample]:
    return [((run.root, run.name), free_bytes) for run, free_bytes in snapshot.free_bytes.items()]


def _get_error_count_samples(snapshot: Snapshot) -> list[MetricSample]:
    return list(Counter((error.root, error.run, error.reason) for error in snapshot.errors).items())


def _get_error_time_samples(snapshot: Snapshot) -> list[MetricSample]:
    errors = sorted(snapshot.errors, key=lambda error: error.since)
    return list({(error.root, error.run, error.reason): error.since for error in errors}.items())


def _iter_exported_incidents(snapshot: Snapshot) -> Iterator[tuple[IncidentTarget, Incident]]:
    for target in iter_incident_targets(snapshot):
        if not target.incidents or (target.run and is_copied_run(target.run)):
            continue
        for incident in target.incidents:
            if not incident.is_stale(snapshot.timestamp):
                yield target, incident


def _get_incident_samples(snapshot: Snapshot) -> Iterator[MetricSample]:
    """Yield series with every label that routes an alert, so that the rules need no join."""
    for (key, run, _), incident in _iter_exported_incidents(snapshot):
        run_labels = (run.owner, run.timing.state, run.attempt.id or "") if run else ("", "", "")
        path = resumable = ""
        if checkpoint := incident.checkpoint:
            path = escape_surrogates(checkpoint.path)
            resumable = _RESUMABLE_LABELS[checkpoint.is_resumable]
        labels = (*key, incident.type, incident.kind, *run_labels, path, resumable)
        yield labels, incident.step, _get_user_labels(snapshot, key[1], run)


def _get_user_labels(
    snapshot: Snapshot, run_name: str, run: RunSnapshot | None
) -> Mapping[str, str]:
    """`run` is None for a run with no readable file, and for a root, whose `run_name` is empty."""
    if run:
        return run.labels
    return snapshot.config.get_run_config(run_name).labels if run_name else {}


def _get_incident_cause_samples(snapshot: Snapshot) -> Iterator[MetricSample]:
    for target, incident in _iter_exported_incidents(snapshot):
        yield (*target.key, incident.type, incident.kind, format_incident_cause(incident)), 1


FREE_SPACE_METRIC = MetricDefinition(
    "trainer_disk_free_bytes",
    "Free space on the file system of the output directory, ignoring quotas.",
    ("root", "run"),
    _get_free_space_samples,
)
# These can change while every `RunSnapshot` stays the same, so each scrape recomputes them.
SNAPSHOT_METRICS: list[MetricDefinition[Snapshot]] = [
    FREE_SPACE_METRIC,
    MetricDefinition(
        "trainer_incident",
        "An active incident, whose type is the trouble label. The value is its onset step.",
        ("root", "run", "trouble", "kind", "owner", "state", "attempt", "checkpoint", "resumable"),
        _get_incident_samples,
    ),
    MetricDefinition(
        "trainer_incident_info",
        "Always 1. The cause of an active incident, for the text of an alert.",
        ("root", "run", "trouble", "kind", "cause"),
        _get_incident_cause_samples,
    ),
    MetricDefinition(
        "watcher_build_info", "Always 1.", ("version",), lambda _: [((__version__,), 1)]
    ),
    _define_daemon_gauge(
        "watcher_ready", "1 once the first scan is complete.", lambda snapshot: snapshot.is_ready
    ),
    _define_daemon_gauge(
        "watcher_shards",
        "Number of shards that the runs are divided into.",
        lambda snapshot: snapshot.shard_count,
    ),
    _define_daemon_gauge(
        "watcher_runs", "Number of exported runs.", lambda snapshot: len(snapshot.runs)
    ),
    _define_daemon_gauge(
        "watcher_denied_runs",
        "Number of runs omitted from this scrape, because the scraper's user cannot read them.",
        lambda snapshot: snapshot.denied_run_count,
    ),
    _define_root_metric(
        "watcher_root_reachable",
        "0 while the root cannot be listed or does not respond. Its runs keep their last values.",
        lambda root: root.error_message is None,
    ),
    _define_root_metric(
        "watcher_last_scan_timestamp_seconds",
        "Unix time at which the last successful scan ended. Scans read files; scrapes do not.",
        lambda root: root.last_scan_time,
    ),
    _define_root_metric(
        "watcher_scan_duration_seconds",
        "Duration of the last successful scan.",
        lambda root: root.scan_seconds,
    ),
    _define_root_counter("watcher_scans_total", "Scans of the root.", "scans"),
    _define_root_metric(
        "watcher_events_active",
        "1 while inotify is active for the root.",
        lambda root: root.is_inotify_active,
    ),
    _define_root_counter(
        "watcher_event_faults_total",
        "Inotify errors: lost events, failed setups and restarts.",
        "event_faults",
    ),
    _define_labeled_root_counter(
        "watcher_updates_total",
        "Run updates, by their trigger: event or scan.",
        counter_name="updates",
        label="cue",
        kinds=["event", "scan"],
    ),
    _define_root_counter("watcher_rows_parsed_total", "Log rows parsed.", "rows"),
    _define_root_counter(
        "watcher_appends_total", "State files that extended a history.", "changes", "append"
    ),
    _define_root_counter(
        "watcher_rewinds_total",
        "State files that shared only a prefix with the previous history.",
        "changes",
        "rewind",
    ),
    _define_root_counter(
        "watcher_replacements_total",
        "State files that shared no prefix with the previous history.",
        "changes",
        "replacement",
    ),
    _define_labeled_root_counter(
        "watcher_read_errors_total",
        "Failed reads, including those of partially written files.",
        counter_name="read_errors",
        label="reason",
        kinds=list(ErrorReason),
    ),
    _define_daemon_gauge(
        "watcher_orphaned_kept_bytes",
        "Size of the checkpoints that --keep-good retains for deleted or renamed runs.",
        lambda snapshot: snapshot.orphaned_bytes or 0,
    ),
    MetricDefinition(
        "watcher_unreadable",
        "Number of a run's files and directories that remain unreadable, or exceed a limit.",
        ("root", "run", "reason"),
        _get_error_count_samples,
    ),
    MetricDefinition(
        "watcher_unreadable_timestamp_seconds",
        "Unix time at which the latest unreadable path was written, or first failed to be read.",
        ("root", "run", "reason"),
        _get_error_time_samples,
    ),
]

NOTIFICATIONS_METRIC: MetricDefinition[DeliveryCounts] = MetricDefinition(
    "watcher_notifications_total",
    "Deliveries to each receiver, by result: sent or failed.",
    ("receiver", "result"),
    lambda delivery_counts: delivery_counts.items(),
)

WEB_METRIC: MetricDefinition[str | None] = MetricDefinition(
    "watcher_web_info",
    "Always 1. The value of --external-url, if it is set, for the link in an alert.",
    ("url",),
    lambda external_url: [((external_url,), 1)] if external_url else [],
)
