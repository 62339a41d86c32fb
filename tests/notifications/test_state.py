"""The state files: their released formats, corruption, pruning and locking."""

import fcntl
import hashlib
import json
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
    write_file,
)
from tests.support.notifications import DAY, HOUR, NONFINITE_TITLE, RECOVERED_TITLE, NotifierHarness
from tests.support.scanner import ScanHarness
from watcher.incidents.fingerprint import Fingerprint
from watcher.notifications import state
from watcher.notifications.state import NotificationStateStore, SentNotification

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"
GOLDEN_TIME = 1_700_000_000
IDENTITY = "abc"
RECEIVER_DIRECTORY = "sent/ba7816bf8f01cfea414140de"  # For IDENTITY.


def read_golden_files(release, root):
    """Return the text of each state file that `release` wrote, by run, with `root` substituted."""
    lines = (GOLDEN_DIRECTORY / f"record-{release}.jsonl").read_text().splitlines()
    return {json.loads(line)["run"]: line.replace("/runs", str(root)) for line in lines}


def get_state_path(state_directory, root, run_name):
    digest = hashlib.sha256(json.dumps([str(root), run_name]).encode()).hexdigest()
    return state_directory / RECEIVER_DIRECTORY / f"{digest[:24]}.json"


def install_golden_files(release, state_directory, root):
    for run_name, text in read_golden_files(release, root).items():
        write_file(get_state_path(state_directory, root, run_name), text)


def write_common_runs(root):
    """Write the runs that both golden files describe."""
    write_checkpoint(root / "broken", make_healthy_rows(20), mtime=GOLDEN_TIME - 600)
    write_checkpoint(root / "broken", make_nan_rows(20, 5), mtime=GOLDEN_TIME)
    write_checkpoint(root / "stalled", make_healthy_rows(20, 1), mtime=GOLDEN_TIME - 13 * HOUR)
    write_checkpoint(root / "finished", make_healthy_rows(20, 2), mtime=GOLDEN_TIME, max_steps=200)


def write_version_2_runs(root):
    """Write the runs that record-0.2.0.jsonl describes, as they were at its first scan."""
    write_common_runs(root)
    write_checkpoint(root / "recovered", make_nan_rows(20, 5, 3), mtime=GOLDEN_TIME)
    write_checkpoint(root / "deleted", make_nan_rows(20, 5, 4), mtime=GOLDEN_TIME - 1)
    write_file(root / "unreadable" / STATE_FILE, "<html>", mtime=GOLDEN_TIME)
    write_checkpoint(root / "failed", make_healthy_rows(20, 5), mtime=GOLDEN_TIME - 600)
    lines = [
        make_begin_line(200, GOLDEN_TIME) | {"version": 2},
        *make_callback_lines(make_healthy_rows(25, 5)[20:], GOLDEN_TIME),
        {
            "event": "end",
            "step": 250,
            "time": GOLDEN_TIME,
            "outcome": "failed",
            "failure": "OSError",
        },
    ]
    lines = [line | {"attempt": "a1"} for line in lines]
    append_lines(root / "failed" / CALLBACK_LOG, lines, mtime=GOLDEN_TIME)


def update_version_2_runs(root):
    """Apply the changes that preceded the second scan of record-0.2.0.jsonl."""
    write_checkpoint(root / "recovered", make_healthy_rows(30, 3), mtime=GOLDEN_TIME + 91)
    shutil.rmtree(root / "deleted")


def parse_normalized(text):
    """Parse a state file into ordered pairs, masking the values that depend on the machine."""
    masked_text = re.sub(r'"(time|inode)": [\d.]+', r'"\1": 0', text)
    return json.loads(masked_text, object_pairs_hook=list)


def test_version_1_is_read_completely(tmp_path, root):
    install_golden_files("0.1.0", tmp_path, root)

    store = NotificationStateStore(tmp_path, IDENTITY)

    expected_fingerprint = Fingerprint(
        timestamp=GOLDEN_TIME + 60.5,
        step=250,
        last_write_time=GOLDEN_TIME,
        metric_samples=(("loss", 200, 1.771360899845412), ("learning_rate", 250, 1e-4)),
    )
    expected = {"broken": SentNotification(expected_fingerprint, (GOLDEN_TIME + 60.5,))}
    assert store.get_notifications((str(root), "broken")) == expected
    assert store.get_notifications((str(root), "recovered")) == {}


def test_version_1_prevents_repeats(notifier, root, caplog):
    write_common_runs(root)
    write_checkpoint(root / "recovered", make_healthy_rows(30, 3), mtime=GOLDEN_TIME)
    install_golden_files("0.1.0", notifier.state_directory, root)
    notifier.scanner = ScanHarness(root, now=GOLDEN_TIME + 90)

    for _ in range(2):  # The second iteration reads the files that the first one migrated.
        notifier.restart(identity=IDENTITY, notify_on_end=True)
        assert notifier.dispatch_pending() == []
    assert "corrupt" not in caplog.text

    write_checkpoint(root / "broken", make_healthy_rows(30), mtime=GOLDEN_TIME + 91)
    write_checkpoint(root / "recovered", make_nan_rows(30, 5, 3), mtime=GOLDEN_TIME + 91)
    expected_titles = ["recovered is broken: nonfinite", "broken has recovered"]
    assert notifier.dispatch_pending(9) == expected_titles


def test_version_2_is_read_completely(tmp_path, root):
    """Each golden file, once loaded and rewritten, has its original content."""
    install_golden_files("0.2.0", tmp_path, root)
    store = NotificationStateStore(tmp_path, IDENTITY)
    golden_files = read_golden_files("0.2.0", root)
    del golden_files["deleted"]

    for run_name, text in golden_files.items():
        path = get_state_path(tmp_path, root, run_name)
        path.unlink()
        store.update_notifications((str(root), run_name), {})
        assert json.loads(path.read_text()) == json.loads(text) | {"time": mock.ANY}


def test_version_2_deleted_run_is_searchable(tmp_path, root):
    install_golden_files("0.2.0", tmp_path, root)
    store = NotificationStateStore(tmp_path, IDENTITY)

    query = Fingerprint(timestamp=0, last_write_time=GOLDEN_TIME - 1)
    ((notification, is_deleted),) = store.find_similar_notifications("broken", query)

    assert is_deleted
    assert notification.fingerprint.step == 250
    assert store.get_notifications((str(root), "deleted")) == {}


def test_version_2_prevents_repeats(notifier, root, caplog):
    write_version_2_runs(root)
    update_version_2_runs(root)
    install_golden_files("0.2.0", notifier.state_directory, root)
    notifier.scanner = ScanHarness(root, now=GOLDEN_TIME + 100)
    notifier.restart(identity=IDENTITY, notify_on_end=True)

    assert notifier.dispatch_pending() == []
    assert notifier.dispatch_pending(60) == []
    assert "corrupt" not in caplog.text

    write_checkpoint(root / "broken", make_healthy_rows(30), mtime=notifier.scanner.now)
    assert notifier.dispatch_pending() == ["broken has recovered"]


def test_written_files_match_version_2(notifier, root):
    write_version_2_runs(root)
    notifier.scanner = ScanHarness(root, now=GOLDEN_TIME + 89)
    notifier.restart(identity=IDENTITY, notify_on_end=True)
    notifier.dispatch_pending()
    update_version_2_runs(root)
    notifier.dispatch_pending(10)

    actual = {
        path: parse_normalized(path.read_text())
        for path in notifier.state_directory.rglob("*.json")
    }
    expected = {
        get_state_path(notifier.state_directory, root, run_name): parse_normalized(text)
        for run_name, text in read_golden_files("0.2.0", root).items()
    }
    assert actual == expected


def test_non_utf8_key_round_trips(tmp_path):
    key = ("/runs", "\udcff")
    notifications = {"broken": SentNotification(Fingerprint(1.0, attempt_id="\udcfe"), (1.0,))}

    NotificationStateStore(tmp_path, IDENTITY).update_notifications(key, notifications)

    assert NotificationStateStore(tmp_path, IDENTITY).get_notifications(key) == notifications


@pytest.mark.parametrize("content", [None, "", "[]", '{"version": 2}', '{"version": 3}'])
def test_lost_state_repeats_once(notifier, write_run, content):
    write_run(make_nan_rows(20, 5))
    notifier.dispatch_pending()
    (path,) = notifier.state_directory.rglob("*.json")

    if content is None:
        shutil.rmtree(notifier.state_directory)
    else:
        write_file(path, content)
    notifier.restart()

    assert notifier.dispatch_pending() == [NONFINITE_TITLE]
    assert notifier.dispatch_pending() == []


@pytest.mark.parametrize(("root_name", "expected_count"), [("/runs", 0), ("/other", 1)])
def test_pruning_is_limited_to_watched_roots(tmp_path, monkeypatch, root_name, expected_count):
    store = NotificationStateStore(tmp_path, IDENTITY)
    store.update_notifications(("/runs", "a"), {"broken": SentNotification(Fingerprint(1.0))})
    expiry_time = time.time() + 31 * DAY
    monkeypatch.setattr(time, "time", lambda: expiry_time)

    store.prune_entries([root_name], active_keys=[])

    assert len(list(tmp_path.rglob("*.json"))) == expected_count


def test_lock_is_exclusive_flock(tmp_path):
    """Daemons of release 0.2.0 use `flock`, and can share the state directory."""
    store = NotificationStateStore(tmp_path, IDENTITY)

    with (
        store.acquire_lock(),
        (tmp_path / RECEIVER_DIRECTORY / "lock").open() as lock_file,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_lock_timeout_continues_unlocked(notifier, write_run, monkeypatch):
    monkeypatch.setattr(state, "_LOCK_TIMEOUT_SECONDS", 0.01)
    notifier.restart(identity=IDENTITY)
    write_run(make_nan_rows(20, 5))

    with (notifier.state_directory / RECEIVER_DIRECTORY / "lock").open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        assert notifier.dispatch_pending() == [NONFINITE_TITLE]


def test_locking_preserves_creation_time(tmp_path):
    write_file(tmp_path / RECEIVER_DIRECTORY / "lock", "", mtime=GOLDEN_TIME)

    with NotificationStateStore(tmp_path, IDENTITY).acquire_lock():
        pass

    assert NotificationStateStore(tmp_path, IDENTITY).created_at == GOLDEN_TIME


def test_shared_state_deduplicates_daemons(notifier, write_run, root, scanner, tmp_path):
    second_notifier = NotifierHarness(
        ScanHarness(root, now=scanner.now), tmp_path, notifier.webhook
    )
    write_run(make_nan_rows(20, 5))
    assert notifier.dispatch_pending() == [NONFINITE_TITLE]
    assert second_notifier.dispatch_pending() == []

    stale_snapshot = second_notifier.scanner.scan(9)
    write_run(make_healthy_rows(30))
    assert notifier.dispatch_pending() == [RECOVERED_TITLE]

    second_notifier.scanner.scan = lambda: stale_snapshot
    second_notifier.restart()
    assert second_notifier.dispatch_pending() == []


def test_shared_state_deduplicates_run_aliases(notifier, write_run, root, scanner, tmp_path):
    (root / "a").mkdir()
    alias_scanner = ScanHarness(root / "a", now=scanner.now)
    alias_notifier = NotifierHarness(alias_scanner, tmp_path, notifier.webhook)

    for rows, expected_title in [
        (make_nan_rows(20, 5), NONFINITE_TITLE),
        (make_healthy_rows(30), RECOVERED_TITLE),
        (make_nan_rows(40, 5), NONFINITE_TITLE),
    ]:
        write_run(rows)
        assert notifier.dispatch_pending() == [expected_title]
        assert alias_notifier.dispatch_pending() == []
