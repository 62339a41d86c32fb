"""Run many reads once, in several processes if there is enough to parse."""

import logging
import math
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from operator import attrgetter
from typing import IO, NoReturn
lazy import mmap
lazy import pickle
lazy import tempfile

from watcher.errors import ErrorReason
from watcher.runs.models import ReadResult
from watcher.scheduling.read_task import ReadTask
from watcher.scheduling.root import ScanExecutor
from watcher.scheduling.thread_pool import TaskPriority

logger = logging.getLogger(__name__)

type ProgressWrapper = Callable[[list[ReadTask]], Iterable[ReadTask]]
"""Yields the tasks of a list in order, as a progress bar does."""

_MIN_BYTES_PER_PROCESS = 16 << 20  # Less is parsed faster than a process starts.
_MAX_PROCESSES = 4  # The other cores may be needed for training.
_WORD_BYTES = 8
_WRITE_BUFFER_BYTES = 1 << 20


def read_batch(
    executor: ScanExecutor,
    tasks: list[ReadTask],
    track_progress: ProgressWrapper,
    allow_fork: bool,
) -> None:
    """Run `tasks` until all are done or hung. See `RunRegistry.scan_roots` for the arguments."""
    process_count = _choose_process_count(tasks) if allow_fork else 1
    local_tasks = tasks[::process_count]
    with ExitStack() as stack:
        workers = []
        for index in range(1, process_count):
            partition = tasks[index::process_count]
            try:
                worker = _WorkerProcess(partition, executor.pool.hung_timeout)
            except OSError:  # No writable temporary directory, or the process limit is reached.
                local_tasks += partition
            else:
                workers.append(stack.enter_context(closing(worker)))
        _read_in_threads(executor, local_tasks, track_progress)
        for worker in workers:
            if not worker.collect_results():
                _read_in_threads(executor, worker.tasks)


def _choose_process_count(tasks: list[ReadTask]) -> int:
    total_bytes = sum(
        max((file.size for file in task.scan_result.files), default=0) for task in tasks
    )
    core_count = len(os.sched_getaffinity(0))
    return max(
        min(core_count, _MAX_PROCESSES, len(tasks), total_bytes // _MIN_BYTES_PER_PROCESS), 1
    )


def _read_in_threads(
    executor: ScanExecutor, tasks: list[ReadTask], track_progress: ProgressWrapper = iter
) -> None:
    for task in tasks:
        executor.submit_read(task, TaskPriority.READ)
    for task in track_progress(tasks):
        if not executor.pool.wait(until=partial(attrgetter("has_result"), task)):
            return
    executor.pool.wait()


class _WorkerProcess:
    """A forked child that runs `tasks`, which it inherits without pickling.

    The results return in an unnamed temporary file, which is far faster than a pipe. A pipe signals
    their completion, because a process with a hung thread may be unable to exit.
    """

    def __init__(self, tasks: list[ReadTask], hung_timeout: float) -> None:
        self.tasks = tasks
        self._can_exit = False
        with ExitStack() as stack:
            self._result_file = stack.enter_context(
                tempfile.TemporaryFile(buffering=_WRITE_BUFFER_BYTES)
            )
            self._read_descriptor, write_descriptor = os.pipe()
            stack.callback(os.close, self._read_descriptor)
            try:
                self._pid = os.fork()
                if self._pid == 0:
                    self._run_child(hung_timeout, write_descriptor)
            finally:
                os.close(write_descriptor)
            self._resources = stack.pop_all()

    def collect_results(self) -> bool:
        """Wait for the child and store its results in `tasks`. Return False if it failed."""
        if not os.read(self._read_descriptor, 1):
            self._can_exit = True
            return False
        results = _load_results(self._result_file)
        for task, result in zip(self.tasks, results, strict=True):
            task.restore_result(result)
        self._can_exit = not any(
            error.reason is ErrorReason.HUNG for result in results for error in result.errors
        )
        return True

    def close(self) -> None:
        """Reap the child. If it is hung or unfinished, kill it and do not wait."""
        with self._resources, suppress(ChildProcessError, ProcessLookupError):
            if not self._can_exit:
                os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0 if self._can_exit else os.WNOHANG)

    def _run_child(self, hung_timeout: float, write_descriptor: int) -> NoReturn:
        try:
            _read_in_threads(ScanExecutor(hung_timeout), self.tasks)
            _dump_results([_get_final_result(task) for task in self.tasks], self._result_file)
            os.write(write_descriptor, b"\0")
        except Exception:  # For example, the temporary directory is full.
            logger.debug("a worker process failed; its parent repeats the reads", exc_info=True)
        finally:
            os._exit(0)


def _get_final_result(task: ReadTask) -> ReadResult:
    """Return the result of `task`, or a hung error that is never retried if it has none."""
    if task.has_result:
        return task.tracker.result
    return ReadResult(errors=(task.create_hung_error(task.scan_time),), next_check_time=math.inf)


def _dump_results(results: list[ReadResult], file: IO[bytes]) -> None:
    """Write each array's aligned bytes, a pickle of everything else, and that pickle's offset."""
    buffers: list[pickle.PickleBuffer] = []
    payload = pickle.dumps(results, protocol=5, buffer_callback=buffers.append)
    byte_ranges = []
    offset = 0
    for buffer in buffers:
        length = file.write(buffer.raw())
        byte_ranges.append((offset, offset + length))
        offset += length + file.write(bytes(-length % _WORD_BYTES))
    pickle.dump((payload, byte_ranges), file)
    file.write(offset.to_bytes(_WORD_BYTES))
    file.flush()


def _load_results(file: IO[bytes]) -> list[ReadResult]:
    """Read what `_dump_results` wrote. The arrays are read-only views of `file`, not copies."""
    memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    payload, byte_ranges = pickle.loads(memory[int.from_bytes(memory[-_WORD_BYTES:]) :])
    buffers = [memory[start:end] for start, end in byte_ranges]
    results: list[ReadResult] = pickle.loads(payload, buffers=buffers)
    return results
