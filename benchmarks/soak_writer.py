"""A simulated job for the soak test, which writes one run after another and injects faults."""

import json
import random
import shutil
import time
from pathlib import Path

from tests.support.checkpoints import MODEL_FILE, make_trainer_files, make_weights, write_files
from tests.support.events import EventWriter
from tests.support.files import (
    CALLBACK_LOG,
    NAN,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_state_json,
    write_file,
)

ROWS_PER_CHECKPOINT = 20
SAVE_TOTAL_LIMIT = 3
FINITE_WEIGHT = 0.5
# No real job saves twice in a second, and one that did would be classified as a copy.
MIN_ACTION_INTERVAL_SECONDS = 1.5


def read_state(checkpoint_path):
    return json.loads(Path(checkpoint_path, STATE_FILE).read_bytes())


class RunWriter:
    """Writes runs under `root`. A run that diverges or crashes stays so until it is notified."""

    def __init__(self, root, writer_index, soak_test):
        self._root = root
        self._writer_index = writer_index
        self._soak_test = soak_test
        self._rng = random.Random(writer_index)
        self._log_format = ["none", "callback", "events"][writer_index % 3]
        self._run_count = 0
        self._event_writer = None
        self._start_run()

    @property
    def output_directory(self):
        return self._root / self.run_name

    @property
    def has_diverged(self):
        return self._onset_step is not None

    def perform_action(self):
        """Perform one random operation, then train and write a checkpoint unless crashed."""
        has_incident = self.has_diverged or self._has_crashed
        if time.time() - self._last_action_time < MIN_ACTION_INTERVAL_SECONDS:
            return
        if has_incident and not self._soak_test.count_notifications()[self._job_name]:
            return
        sample, checkpoint_count = self._rng.random(), len(self._checkpoint_steps)
        if self.rows and (sample < 0.04 or (has_incident and sample < 0.2)):
            self._delete_run()
        elif has_incident and sample < 0.3:
            self._copy_or_rename_run()
        elif sample < 0.12 and checkpoint_count > 1:
            self._resume_from_first_checkpoint()
        elif sample > 0.97 and checkpoint_count > 2 and self._attempt_id and not has_incident:
            self._inject_incident(is_crash=self._log_format == "callback" and sample > 0.985)
        if not self._has_crashed:
            self._log_rows()
            self._write_checkpoint()
        self._last_action_time = time.time()

    def can_resume_from(self, checkpoint_path):
        """Return whether the checkpoint is from before the divergence and has finite weights."""
        if checkpoint_path is None:
            return False
        if read_state(checkpoint_path)["global_step"] >= self._onset_step:
            return False
        return Path(checkpoint_path, MODEL_FILE).read_bytes() == make_weights(FINITE_WEIGHT)

    def count_own_copies(self, retention_directory):
        """Count the retained checkpoints, except those of the steps that a resume abandoned."""
        paths = (retention_directory / self.run_name).glob("checkpoint-*")
        histories = [read_state(path)["log_history"] for path in paths]
        return sum(rows == self.rows[: len(rows)] for rows in histories)

    def _start_run(self):
        self._run_count += 1
        self._job_name = f"job{self._writer_index}-{self._run_count}"
        self.run_name = f"team{self._writer_index % 7}/{self._job_name}"
        self.rows = []
        self._checkpoint_steps = []
        self._has_crashed = False
        self._onset_step = None
        self._attempt_id = None
        self._copy_directory = None
        self._last_action_time = 0

    def _inject_incident(self, is_crash):
        self._soak_test.incident_jobs.append(self._job_name)
        if is_crash:
            self._has_crashed = True
            self._write_event({"event": "end", "outcome": "failed", "failure": "OSError: full"})
            self._soak_test.increment_counter("Crashes")
        else:
            self._onset_step = len(self.rows) + 1

    def _resume_from_first_checkpoint(self):
        del self.rows[self._checkpoint_steps[0] :], self._checkpoint_steps[1:]
        self._attempt_id = None
        self._soak_test.increment_counter("Resumes")

    def _delete_run(self):
        shutil.rmtree(self.output_directory)
        if self._copy_directory:
            shutil.rmtree(self._copy_directory)
        self._soak_test.increment_counter("Runs deleted")
        self._start_run()

    def _copy_or_rename_run(self):
        if self._copy_directory is None and self._rng.random() < 0.5:
            destination = self._root / "copies" / self._job_name
            self._copy_directory = shutil.copytree(self.output_directory, destination)
            self._soak_test.increment_counter("Copies of runs with an incident")
        else:
            self.output_directory.rename(self._root / f"{self.run_name}_")
            self.run_name += "_"
            self._soak_test.increment_counter("Renames of runs with an incident")

    def _begin_attempt(self):
        self._attempt_id = f"{self._rng.getrandbits(48):x}"
        self._write_event(make_begin_line(len(self.rows)) | {"version": 2, "heartbeat": 20})
        if self._log_format == "events":
            self._event_writer = EventWriter(self.output_directory, arguments={"logging_steps": 1})

    def _log_rows(self):
        if self._attempt_id is None:
            self._begin_attempt()
        first_step = len(self.rows) + 1
        for step in range(first_step, first_step + ROWS_PER_CHECKPOINT):
            row = {"step": step, "learning_rate": 1 / step, "epoch": step / 1000}
            if self.has_diverged:
                row |= {"loss": 0.0, "grad_norm": NAN}
            else:
                loss = 1 + 3 / (1 + step / 50) + self._rng.gauss(0, 0.01)
                row |= {"loss": loss, "grad_norm": self._rng.uniform(1, 2)}
            self.rows.append(row)
            self._write_event({"event": "log", "row": row})
        if self._log_format == "events":
            self._event_writer.wall_time = time.time()
            self._event_writer.write_rows(self.rows[first_step - 1 :])

    def _write_event(self, event):
        if self._log_format == "callback":
            line = {"step": len(self.rows), **event, "attempt": self._attempt_id}
            append_lines(self.output_directory / CALLBACK_LOG, [line | {"time": time.time()}])

    def _write_checkpoint(self):
        step = len(self.rows)
        checkpoint = self.output_directory / f"checkpoint-{step}"
        state_json = make_state_json(self.rows, epoch=self.rows[-1]["epoch"])
        write_files(checkpoint, make_trainer_files(NAN if self.has_diverged else FINITE_WEIGHT))
        if self._rng.random() < 0.3:
            write_file(checkpoint / STATE_FILE, state_json[: self._rng.randrange(len(state_json))])
            self._soak_test.increment_counter("Partial writes")
            time.sleep(self._rng.uniform(0, 0.3))
        write_file(checkpoint / STATE_FILE, state_json)
        self._soak_test.increment_counter("Checkpoints written")
        self._checkpoint_steps.append(step)
        if len(self._checkpoint_steps) > SAVE_TOTAL_LIMIT:
            shutil.rmtree(self.output_directory / f"checkpoint-{self._checkpoint_steps.pop(0)}")
