"""Ordering, deduplication and timeouts of the thread pool."""

import threading
import time
from contextlib import closing

import pytest

from tests.support.daemon import wait_until
from watcher.scheduling import thread_pool
from watcher.scheduling.thread_pool import Task, TaskPriority, ThreadPool


@pytest.fixture
def pool():
    with closing(ThreadPool(hung_timeout=0.05)) as pool:
        yield pool


@pytest.fixture
def unblock(pool):
    """An event on which a running task with the key "blocked" waits."""
    unblock, has_started = threading.Event(), threading.Event()

    def block():
        has_started.set()
        unblock.wait()

    submit_task(pool, "blocked", block)
    has_started.wait()
    yield unblock
    unblock.set()


def submit_task(pool, key, function):
    return pool.submit(Task(key, function, TaskPriority.READ, device=0))


def test_wait_times_out_on_hung_task(pool, unblock):
    assert not pool.wait()
    assert list(pool.get_hung_tasks()) == ["blocked"]


def test_wait_ignores_timeout_for_busy_task(pool):
    def use_cpu():
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            pass

    submit_task(pool, "busy", use_cpu)

    assert pool.wait()


def test_hung_task_blocks_only_same_key(pool, unblock):
    completed_keys = []
    submit_task(pool, "blocked", lambda: completed_keys.append("blocked"))
    submit_task(pool, "other", lambda: completed_keys.append("other"))

    pool.wait()
    assert completed_keys == ["other"]

    unblock.set()
    wait_until(lambda: pool.is_idle)
    assert completed_keys == ["other", "blocked"]


def test_pending_duplicate_is_rejected(pool, unblock):
    assert submit_task(pool, "blocked", lambda: None)
    assert not submit_task(pool, "blocked", lambda: None)


def test_failed_task_is_logged(pool, caplog):
    submit_task(pool, "failing", lambda: 1 / 0)

    assert pool.wait()
    assert "ZeroDivisionError" in caplog.text


def test_long_parses_delay_reads_but_not_events(pool, monkeypatch):
    monkeypatch.setattr(thread_pool, "_is_runnable", lambda _: True)
    unblock, event_has_run = threading.Event(), threading.Event()
    for key in range(4):
        submit_task(pool, key, unblock.wait)

    pool.wait(timeout=30, until=lambda: len(pool.get_hung_tasks()) == 2)
    pool.wait(timeout=0.5)
    assert len(pool.get_hung_tasks()) == 2

    pool.submit(Task("event", event_has_run.set, TaskPriority.EVENT, device=0))
    pool.wait(timeout=30, until=event_has_run.is_set)
    assert event_has_run.is_set()
    unblock.set()
