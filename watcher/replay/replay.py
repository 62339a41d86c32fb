"""Write the history of a state file as a sequence of checkpoints, as a running Trainer does."""

import json
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import xxhash

from watcher.errors import ReadError, UserError
from watcher.runs.timestamps import get_min_training_seconds
from watcher.sources.jsonl import CALLBACK_LOG_FILE_NAME
from watcher.sources.trainer_state import STATE_FILE_NAME, read_state
from watcher.storage.base import FileVersion
from watcher.storage.decoding import open_run_file
from watcher.storage.local import LocalStorage

EXAMPLES_DIRECTORY = Path(__file__).with_name("examples")

# Contains the hash of the adjacent state file, which proves that a replay wrote the checkpoint.
_CHECKSUM_FILE_NAME = "replayed"
_DEFAULT_CHECKPOINT_COUNT = 20
_DEMO_SAVE_STEPS = 10
# Disables rotation, so that each run with a critical finding has a checkpoint to resume from.
_DEMO_MAX_CHECKPOINTS = 1000


def resolve_replay_source(source: Path) -> Path:
    """Return `source` if it exists, or else the state file of the bundled example of that name."""
    if source.exists():
        return source
    example_paths = {path.stem: path for path in EXAMPLES_DIRECTORY.glob("*.json")}
    if source.parent == Path() and source.stem in example_paths:
        return example_paths[source.stem]
    example_names = ", ".join(sorted(example_paths))
    raise UserError(f"{source} is neither a file nor an example: {example_names}")


class CheckpointReplayer:
    """Writes the history of the state file `source` as checkpoints in `output_directory`.

    `save_steps` is the number of steps between checkpoints, or None for about 20 checkpoints.
    Only the latest `max_checkpoints` stay on disk. Raises `UserError` if `source` is unreadable,
    or is inside `output_directory`.
    """

    def __init__(
        self, source: Path, output_directory: Path, save_steps: int | None, max_checkpoints: int
    ) -> None:
        storage = LocalStorage()
        source_path = storage.resolve_path(str(source.absolute()), strict=False)
        try:
            state = read_state(storage, FileVersion(source_path))
            with open_run_file(storage, source_path) as stream:
                self._final_document = json.loads(stream.read().decode(errors="replace"))
        except ReadError as error:
            raise UserError(f"{source}: {error}") from None
        if Path(source_path).is_relative_to(output_directory.resolve()):
            raise UserError(
                f"{source} is inside {output_directory}, which a replay would overwrite"
            )
        self._history = state.history
        self._best_step = state.metadata.best_step
        self._last_step = max(state.metadata.global_step, state.history.last_step, 1)
        self._save_steps = save_steps or max(self._last_step // _DEFAULT_CHECKPOINT_COUNT, 1)
        self._output_directory = output_directory
        self._max_checkpoints = max_checkpoints

    def write_checkpoints(
        self, duration_seconds: float, sleep: Callable[[float], object] = time.sleep
    ) -> Iterator[Path]:
        """Write the checkpoints over about `duration_seconds`, and yield each one's directory.

        The checkpoints of a previous replay are removed first. Raises `UserError` if the output
        directory contains anything else.
        """
        self._output_directory.mkdir(parents=True, exist_ok=True)
        _remove_checkpoints(list(self._output_directory.iterdir()))
        steps = [*range(self._save_steps, self._last_step, self._save_steps), self._last_step]
        checkpoint_directories: deque[Path] = deque()
        # The first step is repeated, so that the first checkpoint is written without a delay.
        for previous_step, step in pairwise([steps[0], *steps]):
            step_count = step - previous_step
            # A faster replay would be classified as a copied run, which suppresses notifications.
            min_delay = 2 * get_min_training_seconds(step_count)
            sleep(max(duration_seconds * step_count / self._last_step, min_delay))
            checkpoint_directories.append(self._write_checkpoint(step))
            if len(checkpoint_directories) > self._max_checkpoints:
                _remove_checkpoints([checkpoint_directories.popleft()])
            yield checkpoint_directories[-1]

    def _write_checkpoint(self, step: int) -> Path:
        directory = self._output_directory / f"checkpoint-{step}"
        directory.mkdir()
        content = (json.dumps(self._build_document(step), indent=2, sort_keys=True) + "\n").encode()
        (directory / _CHECKSUM_FILE_NAME).write_text(xxhash.xxh3_128_hexdigest(content))
        (directory / STATE_FILE_NAME).write_bytes(content)
        return directory

    def _build_document(self, step: int) -> dict[str, Any]:
        """Return the content of the state file that the Trainer would have written at `step`."""
        document = dict(self._final_document)
        if step == self._last_step:
            return document
        rows = [row for row in document["log_history"] if isinstance(row, dict)]
        history = self._history.head(self._history.count_rows_through(step))
        document.update(
            global_step=step,
            log_history=rows[: len(history)],
            epoch=history.latest_values.get("epoch", 0),
        )
        if "stateful_callbacks" in document:  # Their state records how the run ended.
            document["stateful_callbacks"] = {}
        if step < (self._best_step or self._last_step):
            document.update(best_metric=None, best_model_checkpoint=None, best_global_step=None)
        return document


def _remove_checkpoints(directories: list[Path]) -> None:
    """Remove all `directories`. If a replay did not write one, remove none and raise."""
    for directory in directories:
        if not _is_replayed_checkpoint(directory):
            raise UserError(
                f"{directory} was not written by a replay; pass an empty directory to --into"
            )
    for directory in directories:
        for file_path in list(directory.iterdir()):
            file_path.unlink()
        directory.rmdir()


def _is_replayed_checkpoint(path: Path) -> bool:
    """Return whether `path` contains exactly a state file and its matching checksum."""
    try:
        if path.is_symlink() or set(os.listdir(path)) != {_CHECKSUM_FILE_NAME, STATE_FILE_NAME}:
            return False
        checksum = xxhash.xxh3_128_hexdigest((path / STATE_FILE_NAME).read_bytes())
        return (path / _CHECKSUM_FILE_NAME).read_bytes() == checksum.encode()
    except OSError:
        return False


@contextmanager
def replay_examples(duration_seconds: float) -> Iterator[Path]:
    """Replay all example runs concurrently into a temporary directory, and yield its path.

    A complete run takes about `duration_seconds`. The directory is removed when the context exits.
    """
    stop_event = threading.Event()
    with tempfile.TemporaryDirectory(prefix="trainer-watcher-demo-") as root:
        threads = [
            threading.Thread(
                target=_replay_example,
                args=(source, Path(root, source.stem), duration_seconds, stop_event),
            )
            for source in sorted(EXAMPLES_DIRECTORY.glob("*.json"))
        ]
        for thread in threads:
            thread.start()
        try:
            yield Path(root)
        finally:
            stop_event.set()
            for thread in threads:
                thread.join()


def _replay_example(
    source: Path, output_directory: Path, duration_seconds: float, stop_event: threading.Event
) -> None:
    """Write an example's checkpoints, and after each the callback's records up to its step."""
    document = json.loads(source.read_text())
    pending_records = _build_callback_records(document, source.with_suffix(".jsonl"))
    # Based on `max_steps`, so that a failed job ends before the complete ones.
    seconds_per_step = duration_seconds / document["max_steps"]
    replayer = CheckpointReplayer(source, output_directory, _DEMO_SAVE_STEPS, _DEMO_MAX_CHECKPOINTS)
    checkpoints = replayer.write_checkpoints(
        seconds_per_step * document["global_step"], stop_event.wait
    )
    for checkpoint_count, _ in enumerate(checkpoints, start=1):
        if stop_event.is_set():
            return
        checkpoint_step = checkpoint_count * _DEMO_SAVE_STEPS
        now = time.time()
        with (output_directory / CALLBACK_LOG_FILE_NAME).open("a") as log_file:
            while pending_records and pending_records[0][0] <= checkpoint_step:
                step, record = pending_records.popleft()
                timestamp = now - (checkpoint_step - step) * seconds_per_step
                print(json.dumps({**record, "time": timestamp}), file=log_file)


def _build_callback_records(
    document: dict[str, Any], log_path: Path
) -> deque[tuple[int, dict[str, Any]]]:
    """Return the (step, record) pairs of the callback log that belongs to the state `document`.

    The file at `log_path` contains only the "begin" and "end" records.
    """
    begin_record, end_record = map(json.loads, log_path.read_text().splitlines())
    log_records = [
        (row["step"], {"event": "log", "attempt": begin_record["attempt"], "row": row})
        for row in document["log_history"]
    ]
    return deque([(0, begin_record), *log_records, (document["global_step"], end_record)])
