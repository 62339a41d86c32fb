"""A command behaves the same under `run` as it does alone."""

import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.daemon import run_checked, run_process, wait_until
from tests.support.jobs import build_python_command, build_run_command, run_job, start_job

# Prints each signal. After SIGTERM it waits for a duplicate, and then exits with 5.
SIGNAL_PRINTER = """
import os, signal, sys
signals = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", os.getpid(), flush=True)
while (signal_number := signal.sigwait(signals)) != signal.SIGTERM:
    print("received", signal_number, flush=True)
print("duplicate", signal.sigtimedwait(signals, 0.5), flush=True)
sys.exit(5)
"""


def wait_for_signal_probe(supervisor_pid):
    """Wait until the supervisor has started its probe, and is therefore ready for signals."""

    def has_probe():
        with suppress(psutil.Error):
            return any(child.name() == "cat" for child in psutil.Process(supervisor_pid).children())
        return False

    wait_until(has_probe)


def read_until(terminal, expected):
    output = b""
    while expected not in output:
        output += terminal.read(1)
    return output


@pytest.fixture
def supervisor(stack, tmp_path):
    """A `run` process whose job is `SIGNAL_PRINTER`."""
    supervisor = stack.enter_context(start_job(tmp_path, build_python_command(SIGNAL_PRINTER)))
    supervisor.wait_for_log("ready")
    wait_for_signal_probe(supervisor.process.pid)
    return supervisor


@pytest.fixture
def job_process(supervisor):
    return psutil.Process(int(supervisor.wait_for_log(r"ready (\d+)\n")[1]))


def test_streams_arguments_and_status_pass_through():
    command = ["sh", "-c", 'cat; echo "$@"; exit 7', "sh", "--help", "--", "a b"]
    result = run_job(command, input="in\n")
    assert result.returncode == 7
    assert result.stdout == "in\n--help -- a b\n"
    assert "exited with status 7" in result.stderr


def test_status_file_is_removed(state_home):
    result = run_job(["sh", "-c", 'ls "$TRAINER_WATCHER_REPORT_FILE"'])
    assert result.stdout.startswith(str(state_home / "trainer-watcher"))
    assert not list((state_home / "trainer-watcher").iterdir())


def test_environment_gains_only_callback_variables(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.delenv("POLARS_MAX_THREADS", raising=False)
    original_entries = set(run_process("env", "-0").stdout.split("\0"))
    job_entries = set(run_job(["env", "-0"]).stdout.split("\0"))
    added_names = {entry.partition("=")[0] for entry in job_entries - original_entries}
    assert added_names == {"PYTHONPATH", "TRAINER_WATCHER_REPORT_FILE"}


def test_descriptors_and_ignored_signals_are_inherited():
    script = "grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -c 18-; ls /proc/self/fd"
    command = ["sh", "-c", script]
    wrapper = ["bash", "-c", 'trap "" HUP; exec "$@" 7</dev/null', "bash"]
    expected = run_checked(*wrapper, *command)
    assert "7" in expected.split()
    assert run_checked(*wrapper, *build_run_command(command)) == expected


def test_closed_stdin_stays_closed():
    command = build_run_command(["sh", "-c", "test -e /dev/stdin || exit 3"])
    result = run_process("sh", "-c", '"$@" <&-', "sh", *command)
    assert result.returncode == 3
    assert "exited with status 3" in result.stderr


def test_missing_command_exits_with_127(tmp_path):
    assert run_job([tmp_path / "missing"]).returncode == 127


def test_non_executable_command_exits_with_126(tmp_path):
    (tmp_path / "script").touch()
    assert run_job([tmp_path / "script"]).returncode == 126


def test_script_without_shebang_runs(tmp_path):
    script = tmp_path / "script"
    script.write_text("exit $1")
    script.chmod(0o755)
    assert run_job([script, 9]).returncode == 9


@pytest.mark.parametrize("option", [("--notify", "invalid"), ("--on-critical", "no-such-program")])
def test_invalid_receiver_prevents_job_start(option):
    result = run_job(["echo", "started"], *option)
    assert result.returncode == 2
    assert result.stdout == ""


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
def test_each_signal_is_delivered_once(supervisor, send_signal):
    signal_numbers = [signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGRTMIN]
    for signal_number in signal_numbers:
        send_signal(supervisor.process.pid, signal_number)
    for signal_number in signal_numbers:
        supervisor.wait_for_log(f"received {signal_number}\n")
    send_signal(supervisor.process.pid, signal.SIGTERM)
    assert supervisor.process.wait(30) == 5
    assert supervisor.log.count("received") == len(signal_numbers)
    assert "duplicate None" in supervisor.log


def test_job_reads_terminal_and_receives_ctrl_c_once(stack):
    master_descriptor, slave_descriptor = pty.openpty()
    terminal = stack.enter_context(os.fdopen(master_descriptor, "r+b", buffering=0))
    script = 'print("read", open("/dev/tty").readline().strip(), flush=True)' + SIGNAL_PRINTER
    process = subprocess.Popen(
        ["setsid", "--ctty", *build_run_command(build_python_command(script))],
        stdin=slave_descriptor,
        stdout=slave_descriptor,
        stderr=slave_descriptor,
    )
    stack.callback(process.kill)
    os.close(slave_descriptor)

    terminal.write(b"input\n")
    assert b"read input" in read_until(terminal, b"ready")
    wait_for_signal_probe(process.pid)
    terminal.write(b"\x03")
    read_until(terminal, b"received 2")
    process.terminate()
    assert b"received" not in read_until(terminal, b"duplicate None")
    assert process.wait(30) == 5


def test_sigtstp_suspends_supervisor_and_job(stack):
    command = build_run_command(build_python_command(SIGNAL_PRINTER))
    process = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0)
    )
    stack.callback(process.terminate)
    pids = [process.pid, int(process.stdout.readline().split()[1])]

    def count_stopped():
        return sum(psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids)

    process.send_signal(signal.SIGTSTP)
    wait_until(lambda: count_stopped() == 2)
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: count_stopped() == 0)


def test_job_survives_monitor_crash(supervisor, job_process):
    for child in psutil.Process(supervisor.process.pid).children():
        if child != job_process:
            child.kill()
    supervisor.wait_for_log("monitoring failed")
    assert supervisor.stop() == 5


def test_job_and_monitor_survive_supervisor_crash(supervisor, job_process):
    supervisor.process.kill()
    supervisor.process.wait()
    job_process.terminate()
    wait_until(lambda: "duplicate None" in supervisor.log)
    wait_until(lambda: "no Trainer reported" in supervisor.log)


def test_unusable_port_and_directories_do_not_stop_job(stack, tmp_path):
    server_socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    (tmp_path / "file").touch()
    result = run_job(
        ["echo", "started"],
        f"--listen=127.0.0.1:{server_socket.getsockname()[1]}",
        f"--state-dir={tmp_path}/file/state",
        f"--keep-good={tmp_path}/file/retained",
    )
    assert result.returncode == 0
    assert result.stdout == "started\n"
    assert "monitoring without the HTTP server" in result.stderr
    assert "monitoring without checkpoint retention" in result.stderr


@pytest.mark.parametrize("module_name", ["watcher.job.supervisor", "watcher.job.monitor"])
def test_import_loads_no_large_dependency(module_name):
    script = f"import sys, {module_name}; print(*sys.modules)"
    imported_names = set(run_checked(sys.executable, "-c", script).split())
    assert not imported_names & {"aiohttp", "apprise", "numpy", "polars", "rich"}
