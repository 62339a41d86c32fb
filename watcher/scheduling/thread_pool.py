"""A thread pool for tasks that are fast locally, slow on a network file system, and can hang."""

import logging
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import IntEnum

logger = logging.getLogger(__name__)

type HungTasks = Mapping[Hashable, float]
"""How many seconds each hung task has been running, by serialization key."""

TICK_SECONDS = 0.01

_MAX_CONCURRENCY = 48
_MAX_THREADS = 384
_MAX_THREADS_PER_DEVICE = 128  # A stale mount must leave threads for the other devices.
_SLOW_TASK_SECONDS = 0.2
_MAX_SLOW_CPU_TASKS = 4  # Long parses that can run in addition to the concurrency limit.
_IO_BOUND_CPU_LOAD = 0.5
_CPU_BOUND_CPU_LOAD = 0.9
_MIN_BLOCKED_TICKS = 10  # Distinguishes a hung call from the short reads of a long parse.


class TaskPriority(IntEnum):
    EVENT = 0
    SCAN = 1  # Precedes `READ`, so that a run is read with all of its files.
    READ = 2


@dataclass(eq=False, slots=True)
class Task:
    serialization_key: Hashable  # Tasks with the same key never run concurrently.
    function: Callable[[], None]
    priority: TaskPriority
    device: Hashable  # The file system on which it could hang.
    start_time: float = 0
    thread_id: int = 0
    is_slow: bool = False  # A slow task does not count against the concurrency limit.


class ThreadPool:
    """Runs as many threads as it takes to keep one core busy.

    On a local disk that is one, since more would only contend for the GIL. While tasks wait for a
    file server, the number grows to a limit, and a hung task keeps its thread. The threads are
    daemonic, unlike those of `concurrent.futures`, because exit must not wait for a hung read.

    While `has_backlog`, the owner must be in `wait` or call `adjust_concurrency` at every tick.

    Args:
        hung_timeout: The seconds after which a running task counts as hung.
        on_backlog: Called when `has_backlog` becomes true.
    """

    def __init__(self, hung_timeout: float, on_backlog: Callable[[], None] = lambda: None) -> None:
        self.hung_timeout = hung_timeout
        self._on_backlog = on_backlog
        self._lock = threading.Lock()
        self._task_available = threading.Condition(self._lock)
        self._all_tasks_done = threading.Condition(self._lock)
        self._queues: list[deque[Task]] = [deque() for _ in TaskPriority]
        self._pending_keys: set[tuple[Hashable, TaskPriority]] = set()
        self._running_tasks: dict[Hashable, Task] = {}
        # By the serialization key or the device that blocks them.
        self._blocked_tasks: defaultdict[Hashable, list[Task]] = defaultdict(list)
        self._running_counts_by_device: Counter[Hashable] = Counter()
        self._concurrency_limit = 1
        self._thread_count = 0
        self._slow_task_count = 0
        self._prefers_events = False
        self._keeps_idle_workers = True
        self._is_closed = False
        self._last_tick_time = time.monotonic()
        self._last_tick_cpu_time = time.process_time()

    @property
    def has_backlog(self) -> bool:
        """Whether a task is waiting only for a thread."""
        return any(self._queues)

    @property
    def is_idle(self) -> bool:
        return not (self._running_tasks or self._pending_keys)

    @property
    def _free_slot_count(self) -> int:
        return self._concurrency_limit - (len(self._running_tasks) - self._slow_task_count)

    def submit(self, task: Task) -> bool:
        """Queue `task`. Return False if one with the same key and priority is already pending."""
        with self._lock:
            if (key := (task.serialization_key, task.priority)) in self._pending_keys:
                return False
            self._pending_keys.add(key)
            had_backlog = any(self._queues)
            self._queues[task.priority].append(task)
            self._keeps_idle_workers = True
            if self._free_slot_count > 0:
                self._start_workers(1)
        if not had_backlog:
            self._on_backlog()
        return True

    def get_hung_tasks(self) -> HungTasks:
        """Return the tasks that have been running for longer than `hung_timeout`."""
        with self._lock:
            now = time.monotonic()
            return {
                key: now - task.start_time
                for key, task in self._running_tasks.items()
                if now - task.start_time > self.hung_timeout
            }

    def adjust_concurrency(self) -> None:
        """Raise the concurrency limit if the tasks are I/O-bound, and lower it if CPU-bound."""
        now, cpu_time = time.monotonic(), time.process_time()
        elapsed_seconds = now - self._last_tick_time
        if elapsed_seconds < TICK_SECONDS / 2:
            return
        cpu_load = (cpu_time - self._last_tick_cpu_time) / elapsed_seconds
        self._last_tick_time, self._last_tick_cpu_time = now, cpu_time
        # The load is also low when training occupies every core, so thread states are checked too.
        # A slow parse can hold the GIL that the other tasks wait for. More slow tasks are hung.
        may_be_parsing = self._slow_task_count <= _MAX_SLOW_CPU_TASKS
        is_io_bound = cpu_load < _IO_BOUND_CPU_LOAD and not any(
            _is_runnable(task)
            for task in self._get_running_tasks()
            if may_be_parsing or not task.is_slow
        )
        with self._lock:
            limit = self._concurrency_limit
            if is_io_bound and self.has_backlog and self._free_slot_count <= 0:
                self._concurrency_limit = min(4 * limit, _MAX_CONCURRENCY)
            elif cpu_load > _CPU_BOUND_CPU_LOAD:
                self._concurrency_limit = max(limit - 1 - limit // 8, 1)
            # Parses share the GIL, so starting more of them only delays the first result.
            has_urgent_task = any(self._queues[: TaskPriority.READ])
            max_slow_count = _MAX_SLOW_CPU_TASKS if has_urgent_task else 1
            for task in self._running_tasks.values():
                is_overdue = not task.is_slow and now - task.start_time > _SLOW_TASK_SECONDS
                if is_overdue and (is_io_bound or self._slow_task_count < max_slow_count):
                    task.is_slow = True
                    self._slow_task_count += 1
            self._start_workers(min(self._free_slot_count, sum(map(len, self._queues))))

    def wait(self, timeout: float = math.inf, until: Callable[[], bool] = lambda: False) -> bool:
        """Block until every task is done or `until()` is true, and return True.

        Return False after `timeout` seconds, or once only hung tasks and those that they block
        remain. A task that still uses the CPU is awaited even after `hung_timeout`.
        """
        deadline = time.monotonic() + timeout
        blocked_tick_count = 0
        while not until():
            if time.monotonic() >= deadline or blocked_tick_count >= _MIN_BLOCKED_TICKS:
                return False
            with self._lock:
                if self._all_tasks_done.wait_for(lambda: self.is_idle, TICK_SECONDS):
                    break
            self.adjust_concurrency()
            blocked_tick_count = blocked_tick_count + 1 if self._are_all_tasks_hung() else 0
        return True

    def cancel_pending_tasks(self) -> None:
        """Discard the tasks that have not started."""
        with self._lock:
            self._pending_keys.clear()
            self._blocked_tasks.clear()
            for queue in self._queues:
                queue.clear()

    def stop_idle_workers(self) -> None:
        """Let each thread exit when it has no task. The next `submit` starts new ones."""
        with self._lock:
            self._keeps_idle_workers = False
            self._task_available.notify_all()

    def close(self) -> None:
        """Start no further task. Running tasks are not awaited."""
        with self._lock:
            self._is_closed = True
            self._task_available.notify_all()

    def _get_running_tasks(self) -> list[Task]:
        with self._lock:
            return list(self._running_tasks.values())

    def _are_all_tasks_hung(self) -> bool:
        if self.has_backlog and self._thread_count < _MAX_THREADS:
            return False
        tasks = self._get_running_tasks()
        cutoff_time = time.monotonic() - self.hung_timeout
        is_overdue = all(task.start_time < cutoff_time for task in tasks)
        return is_overdue and not any(map(_is_runnable, tasks))

    def _start_workers(self, worker_count: int) -> None:
        """Provide `worker_count` threads: wake idle ones, and start the rest. Requires `_lock`."""
        self._task_available.notify(max(worker_count, 0))
        idle_count = self._thread_count - len(self._running_tasks)
        for _ in range(min(worker_count - idle_count, _MAX_THREADS - self._thread_count)):
            try:
                threading.Thread(target=self._run_worker, name="pool", daemon=True).start()
            except RuntimeError:  # The system is out of threads. The next tick retries.
                return
            self._thread_count += 1

    def _run_worker(self) -> None:
        task: Task | None = None
        while task := self._get_next_task(task):
            try:
                task.function()
            except BaseException:  # A failed task must not end the thread.
                logger.exception("unexpected error in a scan or read task")

    def _get_next_task(self, completed_task: Task | None) -> Task | None:
        """Complete a task and wait for the next one. Return None if the thread should exit."""
        with self._lock:
            if completed_task:
                self._complete_task(completed_task)
            while not self._is_closed:
                if task := self._dequeue_task():
                    return task
                if self.is_idle:
                    self._concurrency_limit = max(self._concurrency_limit // 2, 1)
                    self._all_tasks_done.notify_all()
                is_surplus = self._thread_count - self._slow_task_count > self._concurrency_limit
                if is_surplus or not self._keeps_idle_workers:
                    break
                self._task_available.wait()
            self._thread_count -= 1
            return None

    def _dequeue_task(self) -> Task | None:
        """Mark the next unblocked task as running, and return it. Requires `_lock`."""
        if self._free_slot_count <= 0:
            return None
        # Events come first only on alternate calls, so that a flood of them cannot starve scans.
        self._prefers_events = not self._prefers_events
        events, scans, reads = self._queues
        for queue in (events, scans, reads) if self._prefers_events else (scans, reads, events):
            while queue:
                task = queue.popleft()
                key = task.serialization_key
                if key in self._running_tasks:
                    self._blocked_tasks[key].append(task)
                elif self._running_counts_by_device[task.device] >= _MAX_THREADS_PER_DEVICE:
                    self._blocked_tasks[task.device].append(task)
                else:
                    self._pending_keys.discard((key, task.priority))
                    self._running_tasks[key] = task
                    self._running_counts_by_device[task.device] += 1
                    task.start_time, task.thread_id = time.monotonic(), threading.get_native_id()
                    return task
        return None

    def _complete_task(self, task: Task) -> None:
        """Requeue the tasks that `task` blocked. Requires `_lock`."""
        del self._running_tasks[task.serialization_key]
        self._running_counts_by_device[task.device] -= 1
        self._slow_task_count -= task.is_slow
        if self._blocked_tasks:
            for key in (task.serialization_key, task.device):
                for blocked_task in reversed(self._blocked_tasks.pop(key, ())):
                    self._queues[blocked_task.priority].appendleft(blocked_task)


def _is_runnable(task: Task) -> bool:
    """Return whether the thread of `task` is on a CPU or waiting for one."""
    try:
        with open(f"/proc/self/task/{task.thread_id}/stat", "rb", buffering=0) as stream:
            return stream.read(256).rpartition(b") ")[2].startswith(b"R")
    except OSError:  # The thread has exited.
        return False
