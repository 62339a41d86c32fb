"""A real single-node Slurm cluster on loopback."""

import getpass
import os
import re
from contextlib import ExitStack, contextmanager

from tests.support.daemon import (
    EXECUTABLE_PATH,
    REPOSITORY_ROOT,
    ChildProcess,
    require_executable,
    run_checked,
    run_process,
    wait_until,
)
from tests.support.servers import get_free_port

BATCH_SCRIPT = REPOSITORY_ROOT / "deploy/slurm/watched-job.sh"

_CONFIG_TEMPLATE = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser={user}
SlurmdUser={user}
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
StateSaveLocation={directory}/controller
SlurmdSpoolDir={directory}/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES State=UP
"""
_FINAL_STATE_PATTERN = r"(?s)JobState=(COMPLETED|FAILED|CANCELLED|TIMEOUT).*?ExitCode=(\d+)"


class SlurmCluster:
    """A client of the cluster whose configuration, state and job logs are in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        config_path = directory / "slurm.conf"
        config_path.write_text(
            _CONFIG_TEMPLATE.format(
                directory=directory,
                controller_port=get_free_port(),
                node_port=get_free_port(),
                user=getpass.getuser(),
            )
        )
        self.environment = {
            "SLURM_CONF": str(config_path),
            "PATH": f"{EXECUTABLE_PATH.parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(directory / "state"),
            "OMP_NUM_THREADS": "1",
        }

    def run_command(self, *command):
        """Run a Slurm client command, and return its stripped standard output."""
        return run_process(*command, env=self.environment).stdout.strip()

    def submit_job(self, sbatch_options, *script_arguments, **variables):
        """Submit `BATCH_SCRIPT` with the environment `variables`, and return the job ID."""
        sbatch = ["sbatch", "--parsable", f"--output={self.directory}/%j.log", *sbatch_options]
        environment = self.environment | variables
        command = [*sbatch, BATCH_SCRIPT, *script_arguments]
        return run_checked(*command, env=environment, cwd=self.directory).strip()

    def read_log(self, job_id):
        path = self.directory / f"{job_id}.log"
        return path.read_text() if path.exists() else ""

    def wait_for_job(self, job_id):
        """Wait until the job has ended, and return its state and exit status."""

        def match_final_state():
            job_details = self.run_command("scontrol", "show", "job", job_id)
            return re.search(_FINAL_STATE_PATTERN, job_details)

        match = wait_until(match_final_state, timeout=120)
        return match[1], int(match[2])


@contextmanager
def start_slurm_cluster(directory):
    """Run slurmctld and slurmd, and yield a `SlurmCluster`. Skips the test without Slurm."""
    cluster = SlurmCluster(directory)
    daemon_commands = [
        [require_executable("slurmctld"), "-D"],
        [require_executable("slurmd"), "-D", "-N", "localhost"],
    ]
    with ExitStack() as stack:
        for command in daemon_commands:
            stack.enter_context(ChildProcess(directory, command, env=cluster.environment))
        wait_until(lambda: cluster.run_command("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield cluster
        finally:
            cluster.run_command("scancel", "--partition=all")
            wait_until(lambda: not cluster.run_command("squeue", "--noheader"))
