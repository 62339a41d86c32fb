"""Track and terminate the processes of a job."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from watcher.job.ipc import AttemptRegistration

_POLL_INTERVAL_SECONDS = 0.1
_HOOK_TIMEOUT_SECONDS = 15


class ProcessTree:
    """The process `root_pid` and its descendants, including those orphaned since they were seen."""

    def __init__(self, root_pid: int) -> None:
        # A `psutil.Process` does not send a signal if its PID has been reused.
        self._processes: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._processes.append(psutil.Process(root_pid))

    def terminate(self, registrations: Sequence[AttemptRegistration], grace_seconds: float) -> None:
        """Send SIGTERM to every process, and SIGKILL to those that remain after `grace_seconds`."""
        deadline = time.monotonic() + grace_seconds
        slurm_step_ids = _get_child_step_ids(registrations)
        # A Trainer raises as soon as a data loader worker exits, even in its SIGTERM handler, so
        # its children are signaled last. torchrun and `scancel` signal them regardless.
        trainer_children = _get_trainer_children(registrations)
        for process in self.get_running_processes():
            # On SIGTERM, `srun` kills its tasks immediately, so they are signaled through Slurm.
            if not (process in trainer_children or (slurm_step_ids and _is_srun(process))):
                _send_signal(process, signal.SIGTERM)
        for step_id in slurm_step_ids:
            with suppress(OSError, subprocess.TimeoutExpired):
                command = ["scancel", "--quiet", "--signal=TERM", step_id]
                subprocess.run(command, timeout=grace_seconds)
        _wait_while(
            lambda: self.get_running_processes() and any(map(is_running_locally, registrations)),
            deadline,
        )
        for process in trainer_children:
            _send_signal(process, signal.SIGTERM)
        _wait_while(self.get_running_processes, deadline)
        for process in self.get_running_processes():
            # SIGKILL to `srun` could leave its tasks running.
            _send_signal(process, signal.SIGTERM if _is_srun(process) else signal.SIGKILL)

    def get_running_processes(self) -> list[psutil.Process]:
        """Return parents first, so that a script is signaled before it can start a next command."""
        self._processes = list(filter(_is_running, self._processes))
        pids = {process.pid for process in self._processes}
        for process in self._processes.copy():
            with suppress(psutil.Error):
                if process.ppid() not in pids:
                    descendants = process.children(recursive=True)
                    self._processes += [child for child in descendants if child.pid not in pids]
        return self._processes


def wait_for_hooks() -> None:
    """Wait for `--on-critical` commands, which Slurm or a container kills when `run` exits."""
    psutil.wait_procs(psutil.Process().children(), _HOOK_TIMEOUT_SECONDS)


def is_running_locally(registration: AttemptRegistration) -> bool:
    """Return whether the Trainer of `registration` is running on this host."""
    if registration.host != socket.gethostname():
        return False
    try:
        return _is_running(psutil.Process(registration.pid))
    except psutil.Error:
        return False


def is_unrelated_process(pid: int, job_pid: int) -> bool:
    """Return whether `pid` is running, and is neither `job_pid` nor one of its descendants."""
    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(pid)
        # PID 1 is probably the main process of a container, which has its own PID namespace.
        return pid != 1 and job_pid not in (each.pid for each in (process, *process.parents()))
    return False


def _get_child_step_ids(registrations: Sequence[AttemptRegistration]) -> set[str]:
    """Return the Slurm steps of `registrations`, except the step in which this process runs."""
    current_step_id = f"{os.getenv('SLURM_JOB_ID')}.{os.getenv('SLURM_STEP_ID')}"
    step_ids = (registration.slurm_step_id for registration in registrations)
    return {step_id for step_id in step_ids if step_id and step_id != current_step_id}


def _get_trainer_children(registrations: Sequence[AttemptRegistration]) -> set[psutil.Process]:
    children: set[psutil.Process] = set()
    for pid in {registration.pid for registration in filter(is_running_locally, registrations)}:
        with suppress(psutil.Error):
            children.update(psutil.Process(pid).children(recursive=True))
    return children


def _wait_while(predicate: Callable[[], object], deadline: float) -> None:
    while predicate() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)


def _send_signal(process: psutil.Process, signal_number: int) -> None:
    with suppress(psutil.Error):
        process.send_signal(signal_number)


def _is_srun(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "srun"
    return False


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
