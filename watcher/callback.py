"""A Trainer callback that records every row as it is logged, and how training ends.

    Trainer(..., callbacks=[WatcherCallback()])

It never raises into training. Like the `agent` package, which is all that it imports from
trainer-watcher, it runs on Python 3.9.

One process can contain copies from several releases. They recognize each other by these names,
which must not change: `WatcherCallback`, `on_train_error`, `is_observed` and `_watcher_callback`.
"""

from __future__ import annotations

import functools
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import transformers
from transformers import TrainerCallback, TrainerState, TrainingArguments

from .agent.exit_monitor import exit_monitor, is_deliberate_exit, is_script
from .agent.heartbeat import INTERRUPT_TIME, STEP
from .agent.initial_loss import InitialLossRecorder, can_record_initial_loss
from .agent.patches import exclude_log_from_hub_uploads, wrap_train_method
from .agent.redaction import format_error
from .agent.writer import FILE_NAME, AttemptWriter, read_latest_attempt_id

_SECONDARY_RANK_DELAY_SECONDS = 1


def _suppress_errors(method: Callable[..., None]) -> Callable[..., None]:
    """Turn the errors of `method` into one warning, because the Trainer does not catch them."""

    @functools.wraps(method)
    def wrapper(self: WatcherCallback, *args: Any, **kwargs: Any) -> None:
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                with suppress(Exception):  # The job may have turned warnings into errors.
                    message = f"cannot write {FILE_NAME}; training continues: {error}"
                    warnings.warn(message, stacklevel=1)

    return wrapper


class WatcherCallback(TrainerCallback):
    """Appends log rows, heartbeats and the outcome to a log in the output directory."""

    _writer: AttemptWriter | None = None  # Only the main process has one.
    _training_start_time: float | None = None
    _trainer_reference: Callable[[], Any] | None = None
    _loss_recorder: InitialLossRecorder | None = None
    _eval_batch_count = 0
    _completed_batch_counts: frozenset[int] = frozenset()  # Of earlier evaluations.
    _has_warned = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Not in `__init__`, which a subclass may never call.
        with suppress(Exception):
            wrap_train_method(transformers.Trainer)
        with suppress(Exception):
            exclude_log_from_hub_uploads()
        return super().__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the current attempt, so that a copy of the Trainer (as in Ray) cannot log to it."""
        names = ("_writer", "_training_start_time", "_trainer_reference", "_loss_recorder")
        return {**vars(self), **dict.fromkeys(names)}

    @_suppress_errors
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        exit_monitor.end_attempt()
        self._remove_loss_recorder()
        if self._writer:  # `auto_find_batch_size` restarts training without `on_train_end`.
            self._writer.stop_heartbeat()
        self._writer = self._training_start_time = None
        if state.is_hyper_param_search:
            return  # Trials share one output directory, so their rows would be interleaved.
        self._training_start_time = time.time()
        if state.is_world_process_zero:
            self._writer = AttemptWriter(_get_log_path(args), state.global_step)
            self._writer.begin_attempt(args, state, kwargs.get("model"))
            trainer = self._trainer_reference() if self._trainer_reference else None
            if hasattr(trainer, "training_step") and can_record_initial_loss(args, state):
                self._loss_recorder = InitialLossRecorder(trainer)

    @_suppress_errors
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        # The `logs` argument has no step, and earlier callbacks may have modified it.
        if self._writer and state.log_history:
            self._writer.append_row(state.log_history[-1])
            self._writer.restart_heartbeat_if_killed()

    @_suppress_errors
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        if self._writer:  # Models are compiled during the first step.
            step, self._eval_batch_count = state.global_step, 0
            self._writer.record_activity(step, "start" if step == self._writer.first_step else None)

    on_substep_end = on_step_begin

    @_suppress_errors
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        if not self._writer:
            return
        operation = None
        if control.should_evaluate:
            operation = "evaluation_start"
        elif control.should_save:
            operation = "save"
        elif control.should_training_stop:
            operation = "stop"
        self._writer.record_activity(state.global_step, operation)
        if self._loss_recorder and (fields := self._remove_loss_recorder()):
            self._writer.append_event("initial_loss", step=0, **fields)

    on_epoch_end = on_step_end

    @_suppress_errors
    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        if self._writer:
            self._eval_batch_count += 1
            # The Trainer computes metrics after the last batch. It passes the loader of the latest
            # evaluation, which has no length if it streams, so earlier batch counts apply too.
            is_last_batch = (
                self._eval_batch_count == _count_batches(kwargs.get("eval_dataloader"))
                or self._eval_batch_count in self._completed_batch_counts
            )
            self._writer.record_activity(state.global_step, "metrics" if is_last_batch else None)

    @_suppress_errors
    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        self._completed_batch_counts |= {self._eval_batch_count}
        self._eval_batch_count = 0
        if self._writer:
            may_save = control.should_save or args.save_strategy == "best"
            self._writer.record_activity(
                state.global_step, "save" if may_save else "evaluation_end"
            )

    @_suppress_errors
    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        self._eval_batch_count = 0
        if self._writer:
            operation = "stop" if control.should_training_stop else None
            self._writer.record_activity(state.global_step, operation)

    on_predict = on_save

    @_suppress_errors
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        self._end_training(state, "finished" if state.global_step >= state.max_steps else "stopped")

    @_suppress_errors
    def on_train_error(
        self, args: TrainingArguments, state: TrainerState, error: BaseException
    ) -> None:
        """Record that `Trainer.train` raised `error`.

        The Trainer has no such event; the wrapper that `wrap_train_method` installs calls this.
        """
        if self._training_start_time is None:
            return
        if is_deliberate_exit(error):
            if self._writer:
                self._writer.progress[INTERRUPT_TIME] = time.monotonic()
            self._end_training(state, "stopped")
        elif self._writer:
            self._end_training(state, "failed", format_error(error))
        else:
            # The main process sees only a lost peer, so this rank must record the cause. But if the
            # main process died first, `error` is a consequence: let its heartbeat write first.
            time.sleep(_SECONDARY_RANK_DELAY_SECONDS)
            log_path = _get_log_path(args)
            failure = f"{format_error(error)} (rank {args.process_index})"
            if attempt_id := read_latest_attempt_id(log_path, self._training_start_time):
                self._writer = AttemptWriter(log_path, state.global_step, attempt_id)
                self._end_training(state, "failed", failure)
                self._writer = None

    def _end_training(self, state: TrainerState, outcome: str, failure: str | None = None) -> None:
        was_training = self._training_start_time is not None
        self._training_start_time = None
        self._remove_loss_recorder()
        # `_writer` remains set, because an evaluation after training logs to the same attempt.
        if not self._writer or not was_training:
            return
        self._writer.progress[STEP] = float(state.global_step)
        if failure or not self._writer.has_heartbeat() or not is_script():
            self._writer.end_attempt(outcome, failure)
        else:
            exit_monitor.start_monitoring(self._writer, outcome)

    def _remove_loss_recorder(self) -> dict[str, Any] | None:
        recorder, self._loss_recorder = self._loss_recorder, None
        return recorder.finish_recording() if recorder else None


def add_to_every_trainer(trainer_module: Any) -> None:
    """Make the callback a default of `trainer_module`, the imported `transformers.trainer`."""
    # A pickled Trainer may be loaded where this class cannot be imported, so pickle a no-op.
    WatcherCallback.__reduce__ = lambda self: (TrainerCallback, ())  # type: ignore[method-assign]
    trainer_module.DEFAULT_CALLBACKS.append(WatcherCallback)
    # `train` adds the callback to an unpickled Trainer, and to ms-swift's, which replaces the list.
    trainer_module.Trainer._watcher_callback = WatcherCallback
    wrap_train_method(trainer_module.Trainer)


def _get_log_path(args: TrainingArguments) -> str:
    return os.path.join(os.getcwd(), str(args.output_dir), FILE_NAME)


def _count_batches(dataloader: Any) -> int:
    try:
        return len(dataloader)
    except Exception:  # An iterable dataset has no length.
        return 0
