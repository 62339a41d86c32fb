"""Forward the supervisor's signals to the job, so that it receives each of them once."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

# SIGTTIN and SIGTTOU mean that the supervisor itself accessed the terminal from the background.
_EXCLUDED_SIGNALS = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU}
_FORWARDED_SIGNALS = signal.valid_signals() - _EXCLUDED_SIGNALS
BLOCKED_SIGNALS = _FORWARDED_SIGNALS | {signal.SIGCHLD}
_SIGNAL_WINDOW_SECONDS = 0.05  # Slurm and systemd signal the processes of a job one at a time.


class SignalForwarder:
    """Forwards to `job_pid` each signal that was sent only to the supervisor.

    The job stays in the supervisor's process group, so that it controls the terminal. It therefore
    receives Ctrl-C, `kill -- -PGID` and Slurm's time limit signal directly, and a duplicate could
    interrupt the checkpoint that the first signal started.

    The caller must keep `_FORWARDED_SIGNALS` blocked.
    """

    def __init__(self, job_pid: int) -> None:
        self._job_pid = job_pid
        self._probe = _SignalProbe()

    def forward_signals(self, first_signal: int) -> set[int]:
        """Forward `first_signal` and the signals that arrive with it. Return all of them."""
        time.sleep(_SIGNAL_WINDOW_SECONDS)
        received_signals = [first_signal]
        broadcast_signals: set[int] = set()
        while True:
            # A probe's pending signals cannot be cleared, so it is replaced. The two probes
            # overlap, so that no signal is missed.
            with closing(self._probe) as previous_probe:
                self._probe = _SignalProbe()
                received_signals += drain_pending_signals()
                broadcast_signals |= previous_probe.get_pending_signals()
            if self._probe.get_pending_signals().isdisjoint(received_signals):
                break
        with suppress(OSError):
            is_same_group = os.getpgid(self._job_pid) == os.getpgrp()
            for signal_number in received_signals:
                if not (is_same_group and signal_number in broadcast_signals):
                    os.kill(self._job_pid, signal_number)
        if signal.SIGTSTP in received_signals:  # The shell regains the terminal when `run` stops.
            signal.raise_signal(signal.SIGTSTP)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
        return set(received_signals)

    def close(self) -> None:
        self._probe.close()


class _SignalProbe:
    """An idle process in the supervisor's group, which detects signals sent to every process.

    Linux does not report whether a signal was addressed to a process or to its group. The probe
    inherits the supervisor's signal mask, so its signals stay pending, and /proc lists them.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):  # Without a probe, every signal is forwarded.
            self._process = subprocess.Popen(
                "cat", stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    def get_pending_signals(self) -> set[int]:
        status_text = ""
        with suppress(OSError):
            if self._process:
                status_text = Path(f"/proc/{self._process.pid}/status").read_text()
        pending_mask = sum(int(mask, 16) for mask in re.findall(r"ShdPnd:\s*(\w+)", status_text))
        return {number for number in _FORWARDED_SIGNALS if pending_mask >> (number - 1) & 1}

    def close(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()


def drain_pending_signals() -> Iterator[int]:
    """Consume and yield the pending `_FORWARDED_SIGNALS`, without blocking."""
    while signal_info := signal.sigtimedwait(_FORWARDED_SIGNALS, 0):
        yield signal_info.si_signo
