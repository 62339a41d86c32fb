"""Update the runs of one output directory from a `ScanResult`."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from watcher.checkpoints.models import CheckpointInfo, CheckpointRef
from watcher.checkpoints.selection import AttemptProgress, CheckpointSelector
from watcher.config import MAX_KEY_COUNT, MAX_KEY_LENGTH, ScanOptions
from watcher.detection import AuxiliaryInputs, DetectionResult, Finding, InitialLoss
from watcher.detection.custom import ConfiguredRules
from watcher.discovery.directory import DirectoryInfo, ScanResult
from watcher.errors import ErrorReason, ScanError
from watcher.history.series import StepTimestamps
from watcher.runs.attempts import CheckpointAncestry, HistoryMerger, MergedHistory
from watcher.runs.delivery import HeartbeatTimeoutEstimator
from watcher.runs.earlier_attempts import EarlierAttemptTracker
from watcher.runs.file_cache import FileCache, HyperparameterCache, ScanCounters
from watcher.runs.grouping import RunFiles, RunGrouper
from watcher.runs.liveness import Liveness, compute_stall_timeout, has_later_trial
from watcher.runs.models import AttemptInfo, ReadResult, RunSnapshot, RunState, RunTiming
from watcher.runs.state_selection import StateSelector
from watcher.runs.timestamps import COPY_WINDOW_SECONDS, StepRate, WriteTimeTracker
from watcher.sources.base import JobMetadata
from watcher.sources.model_config import ModelConfigCache
from watcher.sources.trainer_state import TrainerState
from watcher.storage.base import Storage, path_exists
lazy from watcher.checkpoints.retention import RetentionPolicy
lazy from watcher.checkpoints.store import RunIdentity

logger = logging.getLogger(__name__)

# How often to check conditions that can change without a write to the run's files: a later trial
# starts, or a concurrent writer stops.
_RECHECK_INTERVAL_SECONDS = 60
_PARTIAL_WRITE_GRACE_SECONDS = 3  # An incomplete file becomes an error after this time.
# How long a run is still reported after its files are deleted, if its directory remains.
_EMPTY_RUN_TTL_SECONDS = 600
_EMPTY_CRITICAL_RUN_TTL_SECONDS = 5  # Users delete the files to dismiss a critical finding.
_INTERNAL_ERROR_RETRY_SECONDS = 300


class RunTracker:
    """Builds the snapshots of one run.

    `is_new` means that the run's first file appeared while `root` was being watched.
    """

    def __init__(
        self,
        storage: Storage,
        root: str,
        name: str,
        options: ScanOptions,
        file_cache: FileCache,
        counters: ScanCounters,
        is_new: bool,
    ) -> None:
        self.snapshot: RunSnapshot | None = None  # None while no file has a readable attempt.
        self.errors: tuple[ScanError, ...] = ()  # Excludes the read errors of single files.
        self.next_check_time = math.inf  # When an update is due even if no file has changed.
        self._storage = storage
        self._root = root
        self._options = options
        self._config = options.config.get_run_config(name)
        self._rules = ConfiguredRules(self._config)
        self._file_cache = file_cache
        self._state_selector = StateSelector(file_cache, counters)
        self._merger = HistoryMerger()
        self._ancestry = CheckpointAncestry(file_cache)
        self._checkpoint_selector = CheckpointSelector(storage, self._ancestry.get_ancestor_step)
        self._retention: RetentionPolicy | None = None
        self._earlier_attempts = EarlierAttemptTracker(
            self._rules.evaluate_all_rules, options.job_start_time
        )
        self._heartbeat_timeouts = HeartbeatTimeoutEstimator()
        self._write_times = WriteTimeTracker(is_new)
        self._hyperparameter_cache = HyperparameterCache(storage)
        self._model_config_cache = ModelConfigCache(storage)
        self._liveness: Liveness | None = None
        self._detection_cache: tuple[object, DetectionResult] | None = None

    def update(self, files: RunFiles, free_bytes: int | None, now: float) -> None:
        """Set `snapshot`, `errors` and `next_check_time` from `files` at the Unix time `now`.

        `free_bytes` is the free space on the run's device, or None if that is unknown.
        """
        merged = self._merge_history(files, now)
        if merged is None:
            self.snapshot, self.errors = None, ()
            self.next_check_time = self._state_selector.next_check_time
            return
        attempt, directory, selector = (
            merged.attempt,
            files.output_directory,
            self._checkpoint_selector,
        )
        job_metadata = attempt.job_metadata
        row_times = self._write_times.update_row_times(
            merged.base_state, [link.logs for link in merged.resume_chain], files.checkpoints
        )
        step_rate, step_timestamps = self._write_times.update_step_rate(
            attempt.state, attempt.logs, files.checkpoints
        )
        self._liveness = self._build_liveness(merged, files, job_metadata, step_rate, now)
        timing = self._liveness.compute_timing(now)

        if self._options.history_only:
            inputs, detection = AuxiliaryInputs(), DetectionResult()
            findings: tuple[Finding, ...] = ()
            last_good_checkpoint = None
        else:
            self._ancestry.set_history(merged)
            selector.update(files.checkpoints, directory, _get_attempt_progress(merged), now)
            inputs = self._build_rule_inputs(merged, files, step_timestamps, timing, free_bytes)
            detection = self._evaluate_rules(merged, inputs)
            self._update_retention(directory, timing, detection, merged.metadata.best_step, now)
            findings, last_good_checkpoint = self._assign_checkpoints(detection)

        ctimes_ns = [file.ctime_ns for file in files.state_files + files.log_files]
        self.snapshot = snapshot = RunSnapshot(
            root=self._root,
            name=directory.run_name,
            path=directory.path,
            owner=self._storage.get_owner_name(directory.owner_id),
            metadata=merged.metadata,
            history=merged.history,
            timing=timing,
            detection=detection,
            findings=findings,
            last_good_checkpoint=last_good_checkpoint,
            checkpoint_bytes=selector.checkpoint_bytes,
            retained_bytes=self._retention.retained_bytes if self._retention else None,
            attempt=AttemptInfo(
                id=job_metadata.attempt_id,
                resume_step=attempt.resume_step if attempt.logs else None,
                has_own_rows=merged.has_own_rows,
                job_location=job_metadata.job,
            ),
            step_timestamps=step_timestamps,
            row_times=row_times,
            earlier_attempts=self._earlier_attempts.update_attempts(merged),
            resume_steps=merged.resume_steps,
            hyperparameters=inputs.hyperparameters,
            checkpoints=tuple(map(self._omit_partial_state, files.checkpoints)),
            state_file=attempt.state.file if attempt.state else None,
            last_change_time=max(ctimes_ns, default=0) / 1e9,
            directory_inode=directory.inode,
            labels=self._config.labels,
        )
        self.errors = tuple(self._iter_errors(merged, snapshot, now))
        self.next_check_time = self._get_next_check_time(snapshot, now)

    def refresh_timing(self, now: float) -> None:
        """Advance the snapshot's timing to `now` without reading any file."""
        if self.snapshot and self._liveness and now >= self.snapshot.timing.next_check_time:
            self.snapshot = replace(self.snapshot, timing=self._liveness.compute_timing(now))

    def _merge_history(self, files: RunFiles, now: float) -> MergedHistory | None:
        state = self._state_selector.select_state(
            files.state_files,
            has_critical_finding=bool(self.snapshot and self.snapshot.critical_finding),
            fails_critical_rule=self._fails_critical_rule,
            now=now,
        )
        logs = [
            segment
            for file in files.log_files
            for segment in self._file_cache.get_log_segments(file)
        ]
        return self._merger.merge_segments(state, logs)

    def _fails_critical_rule(self, state: TrainerState) -> bool:
        if self._options.history_only:
            return False
        detection = self._rules.evaluate_builtin_rules(state.history, state.metadata)
        return detection.critical_finding is not None

    def _build_liveness(
        self,
        merged: MergedHistory,
        files: RunFiles,
        job_metadata: JobMetadata,
        step_rate: StepRate | None,
        now: float,
    ) -> Liveness:
        state, logs = merged.attempt.state, merged.attempt.logs
        stall_timeout = compute_stall_timeout(
            merged.history, step_rate, job_metadata, self._config.thresholds
        )
        # A heartbeat is the only evidence that its job is alive, since a new state file could be
        # another job's.
        state_files = () if job_metadata.heartbeat_interval else files.state_files
        last_write_time = self._write_times.update_last_write_time(
            state, logs, state_files, stall_timeout, now
        )
        log = logs[0] if logs else None
        liveness = Liveness(
            metadata=merged.metadata,
            has_summary=merged.has_summary,
            job_metadata=job_metadata,
            step_rate=step_rate,
            logging_interval=merged.attempt.logging_interval,
            stall_timeout=stall_timeout,
            last_write_time=last_write_time,
            log=log,
            heartbeat_timeout=self._heartbeat_timeouts.update_timeout(
                log, last_write_time, self._config.thresholds, now
            ),
            thresholds=self._config.thresholds,
            job_start_time=self._options.job_start_time,
            is_superseded=files.is_superseded,
        )
        if state and state.metadata.is_trial:
            is_idle = liveness.compute_timing(now).state in (RunState.STALLED, RunState.ABANDONED)
            trial_path = files.output_directory.path
            if is_idle and has_later_trial(self._storage, trial_path, state.write_time):
                return replace(liveness, is_superseded=True)
        return liveness

    def _build_rule_inputs(
        self,
        merged: MergedHistory,
        files: RunFiles,
        step_timestamps: StepTimestamps,
        timing: RunTiming,
        free_bytes: int | None,
    ) -> AuxiliaryInputs:
        selector = self._checkpoint_selector
        is_active = timing.state in (RunState.RUNNING, RunState.STALLED)
        disk_shortage = _get_disk_shortage(selector.checkpoint_bytes, free_bytes)
        state = merged.attempt.state
        return AuxiliaryInputs(
            step_timestamps=step_timestamps,
            resume_steps=merged.resume_steps,
            restarted_from_step=merged.restarted_from_step,
            hyperparameters=self._hyperparameter_cache.get_hyperparameters(
                merged.attempt.state, merged.attempt.logs, files.training_args_directories
            ),
            latest_checkpoint=selector.latest_checkpoint,
            disk_shortage=disk_shortage if is_active else None,
            last_finite_weights_step=selector.last_finite_weights_step,
            checkpoint_steps=tuple([entry.step for entry in files.checkpoints if entry.step]),
            model_config=self._model_config_cache.get_config(
                state.file if state else None, files.output_directory.path
            ),
            data_switch_steps=self._config.data_switch_steps,
            initial_loss=_get_initial_loss(merged),
        )

    def _evaluate_rules(self, merged: MergedHistory, inputs: AuxiliaryInputs) -> DetectionResult:
        """Evaluate the rules, unless only a heartbeat or the time has changed since last time."""
        cache_key = (
            merged.history,
            merged.metadata,
            len(inputs.step_timestamps),
            inputs.resume_steps,
            inputs.restarted_from_step,
            inputs.hyperparameters,
            inputs.latest_checkpoint,
            inputs.disk_shortage,
            inputs.last_finite_weights_step,
            inputs.checkpoint_steps,
            inputs.model_config,
            inputs.initial_loss,
        )
        if self._detection_cache is None or self._detection_cache[0] != cache_key:
            detection = self._rules.evaluate_all_rules(merged.history, merged.metadata, inputs)
            self._detection_cache = cache_key, detection
        return self._detection_cache[1]

    def _update_retention(
        self,
        directory: DirectoryInfo,
        timing: RunTiming,
        detection: DetectionResult,
        best_step: int | None,
        now: float,
    ) -> None:
        if self._options.retention_directory is None:
            return
        if self._retention is None:
            self._retention = RetentionPolicy(
                self._storage,
                self._options.retention_directory,
                RunIdentity(directory.run_name, directory.path, directory.inode),
                self._checkpoint_selector,
                is_writable=self._options.is_retention_writable,
            )
        critical = detection.critical_finding
        self._retention.update(
            is_finished=timing.state in (RunState.FINISHED, RunState.STOPPED),
            is_active=timing.state in (RunState.RUNNING, RunState.STALLED),
            best_step=best_step,
            get_last_undamaged_step=lambda: detection.last_undamaged_step,
            is_recent=timing.is_recent,
            critical_last_valid_step=critical.last_valid_step if critical else None,
            get_last_valid_step=lambda: detection.last_valid_step,
            now=now,
        )

    def _assign_checkpoints(
        self, detection: DetectionResult
    ) -> tuple[tuple[Finding, ...], CheckpointInfo | None]:
        """Return the findings, each with its last good checkpoint, and that of the whole run."""
        select_last_good_checkpoint = self._checkpoint_selector.select_last_good_checkpoint
        copies = self._retention.copies if self._retention else {}
        findings = tuple(
            replace(
                finding, checkpoint=select_last_good_checkpoint(finding.last_valid_step, copies)
            )
            for finding in detection.findings
        )
        critical = detection.critical_finding
        max_step = critical.last_valid_step if critical else math.inf
        return findings, select_last_good_checkpoint(max_step, copies)

    def _omit_partial_state(self, checkpoint: CheckpointRef) -> CheckpointRef:
        """Omit a partially written state file, whose completion would look like a second write."""
        if self._file_cache.is_partially_written(checkpoint.state_file):
            return checkpoint._replace(state_file=None)
        return checkpoint

    def _iter_errors(
        self, merged: MergedHistory, run: RunSnapshot, now: float
    ) -> Iterator[ScanError]:
        if (row_index := run.history.overflow_row_index) is not None:
            yield self._build_error(
                run,
                ErrorReason.LIMIT,
                f"exceeds the limit of {MAX_KEY_COUNT:,} keys of {MAX_KEY_LENGTH} characters "
                f"from row {row_index + 1:,}; the excess keys are ignored",
            )
        concurrent_log = merged.concurrent_log
        has_concurrent_log = concurrent_log and now - concurrent_log.end_time < COPY_WINDOW_SECONDS
        if self._state_selector.has_concurrent_writers or has_concurrent_log:
            yield self._build_error(
                run,
                ErrorReason.CONCURRENT_WRITERS,
                "two jobs are writing to this directory and may overwrite each other's "
                "checkpoints: stop one, or give it a different output directory",
            )
        if self._retention and (message := self._retention.error_message):
            yield self._build_error(run, ErrorReason.NOT_RETAINED, message)

    def _build_error(self, run: RunSnapshot, reason: ErrorReason, message: str) -> ScanError:
        """Build an error that keeps the start time of the previous error with the same `reason`."""
        since = next((error.since for error in self.errors if error.reason is reason), None)
        return ScanError(
            self._root, run.name, run.path, reason, message, since or run.timing.last_write_time
        )

    def _get_next_check_time(self, run: RunSnapshot, now: float) -> float:
        may_be_pruned = run.metadata.is_trial and run.timing.state is RunState.STALLED
        return min(
            run.timing.next_check_time,
            self._state_selector.next_check_time,
            self._checkpoint_selector.next_check_time,
            self._retention.next_check_time if self._retention else math.inf,
            now + _RECHECK_INTERVAL_SECONDS if may_be_pruned or self.errors else math.inf,
        )


class OutputDirectoryTracker:
    """Tracks the runs of one output directory, which nearly always has exactly one.

    Only one thread at a time may call `read`. Any thread may call `needs_read` or access `result`,
    which is replaced atomically. `is_new` is as for `RunTracker`.
    """

    def __init__(
        self,
        storage: Storage,
        root: str,
        options: ScanOptions,
        counters: ScanCounters,
        is_new: bool,
    ) -> None:
        self.result = ReadResult()
        self._storage = storage
        self._root = root
        self._options = options
        self._counters = counters
        self._is_new = is_new
        self._trackers_by_path: dict[str, RunTracker] = {}
        self._scan_result: ScanResult | None = None
        self._had_disk_shortage = False
        self._empty_since: float | None = None
        self._retry_time: float | None = None  # Set while an internal error persists.
        self._reset_caches()

    def needs_read(self, scan_result: ScanResult, free_bytes: int | None, now: float) -> bool:
        """Return whether `read` could change `result` if it were called with these arguments."""
        return (
            scan_result is not self._scan_result
            or now >= self.result.next_check_time
            or self._had_disk_shortage != self._has_disk_shortage(free_bytes)
        )

    def read(self, scan_result: ScanResult, free_bytes: int | None, now: float) -> None:
        """Update `result` from `scan_result`. An unexpected exception becomes a `ScanError`.

        `free_bytes` is the free space on the directory's device, and `now` is the time of the scan.
        """
        previous_scan, self._scan_result = self._scan_result, scan_result
        if self._retry_time is None or now >= self._retry_time or scan_result is not previous_scan:
            if previous_scan and not scan_result.files and self._has_existing_file(previous_scan):
                self._trackers_by_path = {}  # Its event files belong to another directory.
            try:
                self.result = self._update_runs(scan_result, free_bytes, now)
                self._retry_time = None
            # BaseException includes a polars panic. A bug that one run triggers must not affect
            # the other runs.
            except BaseException as error:
                logger.exception("%s: unexpected error", scan_result.directories[0].path)
                self._record_internal_error(scan_result.directories[0], error, now)
        if self._retry_time is not None:
            self._refresh_timings(self._retry_time, now)
        self._had_disk_shortage = self._has_disk_shortage(free_bytes)

    def restore_result(
        self, scan_result: ScanResult, result: ReadResult, free_bytes: int | None = None
    ) -> None:
        """Adopt a `result` that another process computed with `read`, in place of reading again."""
        self._scan_result, self.result = scan_result, result
        self._had_disk_shortage = self._has_disk_shortage(free_bytes)

    def _reset_caches(self) -> None:
        self._file_cache = FileCache(self._storage, self._counters)
        self._grouper = RunGrouper(self._file_cache)

    def _has_existing_file(self, scan_result: ScanResult) -> bool:
        return any(path_exists(self._storage, file.path) for file in scan_result.files)

    def _has_disk_shortage(self, free_bytes: int | None) -> bool:
        return any(_get_disk_shortage(run.checkpoint_bytes, free_bytes) for run in self.result.runs)

    def _update_runs(
        self, scan_result: ScanResult, free_bytes: int | None, now: float
    ) -> ReadResult:
        if not scan_result.files:
            return self._expire_runs(now)
        self._empty_since = None
        self._file_cache.begin_update(scan_result)
        # After an internal error, the trackers reference a discarded file cache.
        reusable_trackers = self._trackers_by_path if self._retry_time is None else {}
        trackers: dict[str, RunTracker] = {}
        errors: list[ScanError] = []
        for files in self._grouper.group_runs(scan_result):
            directory = files.output_directory
            tracker = reusable_trackers.get(directory.path) or self._create_tracker(directory)
            tracker.update(files, free_bytes, now)
            trackers[directory.path] = tracker
            errors += [*self._iter_read_errors(files, now), *tracker.errors]
        self._trackers_by_path = trackers
        return self._build_result(errors, now)

    def _create_tracker(self, directory: DirectoryInfo) -> RunTracker:
        return RunTracker(
            self._storage,
            self._root,
            directory.run_name,
            self._options,
            self._file_cache,
            self._counters,
            self._is_new,
        )

    def _build_result(self, errors: list[ScanError], now: float) -> ReadResult:
        partial_writes = tuple(
            error
            for error in errors
            if error.reason is ErrorReason.INCOMPLETE
            and now - error.since < _PARTIAL_WRITE_GRACE_SECONDS
        )
        read_errors = self._file_cache.errors.values()
        needs_retry = partial_writes or any(error.is_transient for error in read_errors)
        check_times = (tracker.next_check_time for tracker in self._trackers_by_path.values())
        return ReadResult(
            self._get_snapshots(),
            tuple(error for error in errors if error not in partial_writes),
            partial_writes,
            now if needs_retry else min(check_times, default=math.inf),
        )

    def _get_snapshots(self) -> tuple[RunSnapshot, ...]:
        trackers = self._trackers_by_path.values()
        return tuple([tracker.snapshot for tracker in trackers if tracker.snapshot])

    def _expire_runs(self, now: float) -> ReadResult:
        """Return the result for a directory without files: its last runs, until they expire."""
        self._empty_since = self._empty_since or now
        is_critical = any(run.critical_finding for run in self.result.runs)
        ttl_seconds = _EMPTY_CRITICAL_RUN_TTL_SECONDS if is_critical else _EMPTY_RUN_TTL_SECONDS
        expiry_time = self._empty_since + ttl_seconds
        if now < expiry_time:
            return ReadResult(self._get_snapshots(), next_check_time=expiry_time)
        self._trackers_by_path = {}
        self._reset_caches()
        return ReadResult(next_check_time=math.inf)

    def _iter_read_errors(self, files: RunFiles, now: float) -> Iterator[ScanError]:
        previous_start_times = {
            (error.path, error.reason): error.since
            for error in self.result.errors + self.result.partial_writes
        }
        run_name = files.output_directory.run_name
        for file, error in self._file_cache.errors.items():
            if error.reason is ErrorReason.MISSING:  # Rotation deleted the file after the scan.
                continue
            if file not in files.state_files and file not in files.log_files:
                continue
            if file.inode and file.write_time <= now:
                since = file.write_time
            else:
                since = previous_start_times.get((file.path, error.reason), now)
            yield ScanError(self._root, run_name, file.path, error.reason, str(error), since)

    def _record_internal_error(
        self, directory: DirectoryInfo, exception: BaseException, now: float
    ) -> None:
        since = now if self._retry_time is None else self.result.errors[0].since
        message = f"unexpected {type(exception).__name__}"
        error = ScanError(
            self._root, directory.run_name, directory.path, ErrorReason.INTERNAL, message, since
        )
        self.result = ReadResult(self.result.runs, (error,))
        self._retry_time = now + _INTERNAL_ERROR_RETRY_SECONDS
        self._reset_caches()

    def _refresh_timings(self, retry_time: float, now: float) -> None:
        """Keep the last valid snapshots but advance their timing, so that a run can still stall."""
        for tracker in self._trackers_by_path.values():
            tracker.refresh_timing(now)
        runs = self._get_snapshots()
        next_check_time = min([retry_time, *(run.timing.next_check_time for run in runs)])
        self.result = ReadResult(runs, self.result.errors, next_check_time=next_check_time)


def _get_attempt_progress(merged: MergedHistory) -> AttemptProgress:
    attempt, state = merged.attempt, merged.attempt.state
    return AttemptProgress(
        global_step=merged.metadata.global_step,
        resumed_from_step=attempt.resume_step,
        log_start_times=tuple([log.start_time for log in attempt.logs]),
        has_log_ended=merged.has_log_ended,
        state_file=state.file if state else None,
        state_step=state.metadata.global_step if state else None,
    )


def _get_initial_loss(merged: MergedHistory) -> InitialLoss | None:
    for log in merged.attempt.logs:
        if (loss := log.job_metadata.initial_loss) is not None:
            return InitialLoss(loss, log.job_metadata.initial_loss_sample_count)
    return None


def _get_disk_shortage(
    checkpoint_bytes: int | None, free_bytes: int | None
) -> tuple[int, int] | None:
    """Return both sizes if another checkpoint would not fit in `free_bytes`, or else None."""
    if checkpoint_bytes is None or free_bytes is None or checkpoint_bytes <= free_bytes:
        return None
    return checkpoint_bytes, free_bytes
