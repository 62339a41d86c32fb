"""The monitor of a job with several attempts. The job writes the callback's files itself."""

import re
import signal

import pytest

from tests.support.daemon import http_get, wait_until
from tests.support.files import (
    STATE_FILE,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_file,
)
from tests.support.jobs import build_python_command, run_job, start_job

pytestmark = pytest.mark.slow

PRELUDE = """
import json, os, pathlib, socket, sys, time

def append_line(path, line):
    with open(path, "a") as file:
        print(line, file=file)

def report(line):
    append_line(os.environ["TRAINER_WATCHER_REPORT_FILE"], line)

def register(name, attempt, step=0):
    os.makedirs(f"{sys.argv[1]}/{name}", exist_ok=True)
    log = f"{sys.argv[1]}/{name}/trainer_watcher.jsonl"
    process = dict(attempt=attempt, host=socket.gethostname(), pid=os.getpid(), step=step)
    report(json.dumps(dict(log=log, slurm_step=None, **process)))
    return log, process

def train(name, attempt, nan_step=99, first_step=0, outcome="finished"):
    log, process = register(name, attempt, first_step)
    def append_event(event, **fields):
        record = {"event": event, "attempt": attempt, **fields, "time": time.time()}
        append_line(log, json.dumps(record))
    append_event("begin", version=2, max_steps=40 if outcome == "finished" else 80, **process)
    for step in range(first_step + 1, 41):
        loss = float("nan") if step >= nan_step else 3 / step**0.5
        append_event("log", row={"step": step, "loss": loss})
    if outcome:
        append_event("end", step=40, outcome=outcome, failure="OSError: disk")

def wait_for_file(name):
    while not os.path.exists(f"{sys.argv[1]}/{name}"):
        time.sleep(0.05)
"""


def build_command(root, script):
    return build_python_command(PRELUDE + script, root)


def test_ended_trial_does_not_stop_job(root, tmp_path):
    script = "train('a', 'a1', 10, outcome='stopped'); train('b', 'b1', outcome=None)"
    command = build_command(root, f"{script}; wait_for_file('exit')")
    with start_job(tmp_path, command, "--stop-on-critical") as supervisor:
        supervisor.wait_for_log("a: nonfinite")
        (root / "exit").touch()
        assert supervisor.process.wait(60) == 1
        assert "stopping the job" not in supervisor.log


def test_current_trial_stops_job(root):
    script = "train('a', 'a1'); train('a', 'a2', 10, outcome=None); time.sleep(600)"
    result = run_job(build_command(root, script), "--stop-on-critical")
    assert result.returncode == 128 + signal.SIGTERM


def test_broken_fold_is_in_final_report(root, webhook):
    command = build_command(root, "train('a', 'a1', 10); train('a', 'a2')")
    result = run_job(command, "--notify", f"json://{webhook.address}")
    assert result.returncode == 1
    assert (
        "attempt 1 of this job is broken: nonfinite" in result.stderr.partition("the verdict:")[2]
    )
    assert len(webhook.bodies) == 1


def test_resumed_attempt_replaces_result(root):
    command = build_command(root, "train('a', 'a1', 30); train('a', 'a2', first_step=20)")
    assert run_job(command).returncode == 0


def test_failure_is_printed_with_critical_finding(root, tmp_path):
    command = build_command(root, "train('a', 'a1', 10, outcome='failed'); time.sleep(600)")
    with start_job(tmp_path, command) as supervisor:
        supervisor.wait_for_log("(?s)a: nonfinite.*a: failed: .*OSError: disk")


def test_unwritable_log_falls_back_to_checkpoints(root, tmp_path):
    script = "register('a', 'a1'); report('log_error a1 Disk quota exceeded'); time.sleep(600)"
    with start_job(tmp_path, build_command(root, script), "--stop-on-critical") as supervisor:
        supervisor.wait_for_log("cannot write .*trainer_watcher.jsonl: Disk quota exceeded")
        write_file(root / "a/checkpoint-250" / STATE_FILE, make_state_json(make_nan_rows(20, 5)))
        assert supervisor.process.wait(60) == 128 + signal.SIGTERM


def test_metrics_exclude_other_jobs(root, tmp_path):
    write_file(root / "other" / STATE_FILE, make_state_json(make_healthy_rows(20)))
    write_file(root / "corrupt" / STATE_FILE, "[]", mtime=1e9)
    command = build_command(root, "train('own', 'a1', outcome=None); time.sleep(600)")
    options = ["--output-dir", root, "--listen", "127.0.0.1:0"]
    with start_job(tmp_path, command, *options) as supervisor:
        url = supervisor.wait_for_log(r"http://127\.0\.0\.1:\d+").group()

        def get_run_names():
            return set(re.findall(r'\brun="([^"]+)"', str(http_get(f"{url}/metrics")[1])))

        wait_until(lambda: "own" in get_run_names())
        assert get_run_names() == {"own"}


def test_resize_after_ctrl_c_is_no_failure(root, tmp_path, webhook):
    script = """
import signal
signals = [signal.SIGINT, signal.SIGWINCH]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
for signal_number in signals:
    print("expecting", signal_number.name, flush=True)
    signal.sigwait([signal_number])
sys.exit(1)
"""
    options = ["--notify", f"json://{webhook.address}"]
    with start_job(tmp_path, build_command(root, script), *options) as supervisor:
        for signal_number in (signal.SIGINT, signal.SIGWINCH):
            supervisor.wait_for_log(f"expecting {signal_number.name}")
            supervisor.process.send_signal(signal_number)
        assert supervisor.process.wait(60) == 1
    assert not webhook.bodies
