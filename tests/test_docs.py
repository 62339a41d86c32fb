"""Run the examples in README.md and docs/, and check the links between the pages.

Only paths, addresses and sizes are replaced. Every notification goes to a webhook on loopback.
"""

import json
import os
import re
import ssl

import pytest

from tests.support.daemon import (
    EXECUTABLE_PATH,
    REPOSITORY_ROOT,
    ChildProcess,
    http_get,
    require_executable,
    run_checked,
    run_process,
    wait_until,
)
from tests.support.files import (
    CALLBACK_LOG,
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
    write_file,
)
from tests.support.servers import WebhookServer
from tests.support.slurm import start_slurm_cluster

PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
TRAINING_SCRIPT = """
import os
from examples import tiny_job

injector = tiny_job.FaultInjector(nan_at=int(os.environ.get("NAN_AT", 0)), step_seconds=0.02)
arguments = {"max_steps": int(os.environ.get("STEPS", 20)), "save_steps": 10, "eval_strategy": "no"}
tiny_job.create_trainer("out", [injector], 200, **arguments).train()
"""
NAN_JOB_ENVIRONMENT = {"NAN_AT": "18", "STEPS": "5000"}
NAN_TITLES = ["out is broken: nonfinite"]

# A command belongs to the first category that matches.
CATEGORY_PATTERNS = {
    "serve_tls": r"trainer-watcher serve .*--tls-cert",
    "serve": r"trainer-watcher serve ",
    "replay": r"trainer-watcher replay ",
    "demo": r"^make demo$",
    "check_exclude": r"^trainer-watcher check .*--exclude",
    "check": r"^trainer-watcher check ",
    "gate": r"publish\.sh",
    "run_stop": r"trainer-watcher run .*--stop-on-critical",
    "run": r"trainer-watcher run ",
    "copy_callback": r"^trainer-watcher copy-callback ",
    "sbatch": r"sbatch ",
    # These install software, change the machine, or start this test suite again.
    "excluded": r"pip install |docker compose |/etc/|^systemctl |^make |^\.venv/|^\.ci/run",
}


def read_code_blocks(language):
    # The examples of these two pages are run in tests/checkpoints.
    pages = [page for page in PAGES if page.name not in ("checkpoints.md", "runbooks.md")]
    text = "\n".join(page.read_text() for page in pages)
    return [
        block.replace("\\\n", "") for block in re.findall(rf"(?s)```{language}\n(.*?)```", text)
    ]


def read_commands():
    """Return each distinct shell command, prefixed with the `export` lines of its block."""
    commands = set()
    for block in read_code_blocks("sh"):
        exports = ""
        for line in block.splitlines():
            line = re.sub(r" +# .*", "", line).strip()
            if line.startswith("export "):
                exports += f"{line}; "
            elif line:
                commands.add(exports + line)
    return sorted(commands)


def classify_command(command):
    names = (name for name, pattern in CATEGORY_PATTERNS.items() if re.search(pattern, command))
    return next(names, None)


def parametrize_commands(category):
    commands = [command for command in read_commands() if classify_command(command) == category]
    assert commands, f"no documented command is in the category {category}"
    return pytest.mark.parametrize("command", commands)


class Shell:
    """Runs documented commands in a directory that contains the files which they name."""

    def __init__(self, directory, root, webhook):
        self.directory, self.webhook = directory, webhook
        bin_directory = EXECUTABLE_PATH.parent
        self._replacements = {
            r"\b(?!https?:)\w+://\S+(?<!;)|\"\$URL\"": f"json://{webhook.address}",
            "/data/runs": str(root),
            r"0\.0\.0\.0:10722": "127.0.0.1:0",
            "--nproc-per-node 8": "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0",
            "--gpus=8": f"--parsable --output={directory}/slurm.log",
            "^make ": f"make -C {REPOSITORY_ROOT} -o .venv/.package-installed BIN={bin_directory} ",
        }
        self._environment = os.environ | {
            "HOME": str(directory),
            "XDG_STATE_HOME": str(directory / "state"),
            "PATH": f"{bin_directory}:{os.environ['PATH']}",
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }
        write_file(directory / "train.py", TRAINING_SCRIPT)

    def run_command(self, command, **variables):
        script, environment = self._apply_replacements(command), self._environment | variables
        return run_process("bash", "-c", script, cwd=self.directory, env=environment)

    def start_server(self, command):
        """Start `command` on a free port, with `exec` so that signals reach the server."""
        exports, _, server_command = self._apply_replacements(command).rpartition("; ")
        environment = self._environment | {"TRAINER_WATCHER_LISTEN": "127.0.0.1:0"}
        arguments = ["bash", "-c", f"{exports}\nexec {server_command}"]
        return ChildProcess(self.directory, arguments, cwd=self.directory, env=environment)

    def _apply_replacements(self, command):
        for pattern, replacement in self._replacements.items():
            command = re.sub(pattern, replacement, command)
        return command


@pytest.fixture
def shell(tmp_path, root, stack):
    return Shell(tmp_path, root, stack.enter_context(WebhookServer()))


def wait_for_url(server):
    return server.wait_for_log(r"https?://127\.0\.0\.1:\d+").group()


def parse_run_names(document):
    return sorted(run["run"] for run in json.loads(document)["runs"])


def test_every_command_has_a_category():
    assert [command for command in read_commands() if not classify_command(command)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, target


@parametrize_commands("serve_tls")
def test_serve_with_tls_and_token(command, shell):
    write_file(shell.directory / "token", "s3cret")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    outputs = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", "cert.pem", "-keyout", "key.pem"]
    run_checked(require_executable("openssl"), *request, *outputs, cwd=shell.directory)
    context = ssl.create_default_context(cafile=shell.directory / "cert.pem")
    with shell.start_server(command) as server:
        url = f"{wait_for_url(server)}/metrics"
        assert url.startswith("https:")
        assert http_get(url, context=context)[0] == 401
        assert http_get(url, {"Authorization": "Bearer s3cret"}, context)[0] == 200


@parametrize_commands("serve")
def test_serve(command, shell, root):
    write_checkpoint(root / "out", make_nan_rows(20, 5))
    write_checkpoint(shell.directory / "experiments/healthy", make_healthy_rows(30))
    with shell.start_server(command) as server:
        server.wait_for_log("INFO ready")
        expected = ["healthy", "out"] if "~/experiments" in command else ["out"]
        assert parse_run_names(http_get(f"{wait_for_url(server)}/api/runs")[1]) == expected
        if "notify" in command.lower():
            assert wait_until(lambda: shell.webhook.titles) == NAN_TITLES


@pytest.mark.slow
@parametrize_commands("replay")
def test_replay_sends_notification(command, shell, root, serve):
    serve(root, "--notify", f"json://{shell.webhook.address}")
    assert shell.run_command(command, TRAINER_WATCHER_DURATION="1").returncode == 0
    assert wait_until(lambda: shell.webhook.titles) == ["drill is broken: nonfinite"]


@pytest.mark.slow
@parametrize_commands("demo")
def test_demo_serves_seven_runs(command, shell):
    require_executable("make")
    with shell.start_server(command) as server:
        url = f"{wait_for_url(server)}/api/runs"
        assert wait_until(lambda: len(parse_run_names(http_get(url)[1])) == 7)


@parametrize_commands("check_exclude")
def test_check_with_exclude(command, shell, root):
    for name in ("a/datasets/b", "team/a/b/cache/c", "team/healthy"):
        write_checkpoint(root / name, make_healthy_rows(30))
    assert parse_run_names(shell.run_command(f"{command} --json").stdout) == ["team/healthy"]


@parametrize_commands("check")
def test_check_exit_status(command, shell, root):
    write_checkpoint(root / "healthy", make_healthy_rows(30))
    assert shell.run_command(command).returncode == 0
    write_checkpoint(root / "out", make_nan_rows(20, 5))
    assert shell.run_command(command).returncode == 1


@parametrize_commands("gate")
@pytest.mark.parametrize("has_nan", [False, True])
def test_gate_publishes_only_healthy_run(command, has_nan, shell):
    write_file(shell.directory / "train.py", "")
    rows = make_nan_rows(20, 5) if has_nan else make_healthy_rows(30)
    write_checkpoint(shell.directory / "out", rows, max_steps=rows[-1]["step"])
    write_file(shell.directory / "publish.sh", "#!/bin/sh\ntouch $1.published\n").chmod(0o755)
    assert shell.run_command(command).returncode == has_nan
    assert (shell.directory / "out.published").exists() != has_nan


@parametrize_commands("run_stop")
def test_run_stops_nan_job(command, shell, tiny_job):
    process = shell.run_command(command, **NAN_JOB_ENVIRONMENT)
    assert process.returncode != 0
    assert "stopping the job" in process.stderr
    assert (shell.directory / "kept/out/checkpoint-10").is_dir() == ("--keep-good" in command)
    assert shell.webhook.titles == (NAN_TITLES if "--notify" in command else [])


@parametrize_commands("run")
def test_run_healthy_job(command, shell, tiny_job):
    process = shell.run_command(command)
    assert process.returncode == 0, process.stderr
    assert re.search(r"(?m)^out +finished", process.stderr)


@parametrize_commands("copy_callback")
def test_copy_callback(command, shell):
    assert shell.run_command(command).returncode == 0
    assert (shell.directory / "my-project/watcher/callback.py").is_file()


@parametrize_commands("sbatch")
def test_slurm_script_stops_nan_job(command, shell, stack, tmp_path_factory, tiny_job):
    slurm = stack.enter_context(start_slurm_cluster(tmp_path_factory.mktemp("slurm")))
    (shell.directory / "deploy").symlink_to(REPOSITORY_ROOT / "deploy")
    job_id = shell.run_command(command, **slurm.environment, **NAN_JOB_ENVIRONMENT).stdout.strip()
    assert slurm.wait_for_job(job_id)[0] == "FAILED"
    assert "stopping the job" in (shell.directory / "slurm.log").read_text()
    assert shell.webhook.titles == NAN_TITLES


def test_python_examples(root, tiny_job):
    load_example, callback_example = read_code_blocks("python")
    trainer = tiny_job.create_trainer(
        root / "out", sample_count=200, max_steps=10, save_strategy="no"
    )
    exec(callback_example, {"trainer": trainer})
    trainer.train()
    assert (root / "out" / CALLBACK_LOG).exists()
    namespace = {}
    exec(load_example.replace("/data/runs", str(root)), namespace)
    losses = namespace["losses"]
    assert losses["step"].to_list() == [5, 10]
    assert namespace["wide"]["loss"].drop_nulls().to_list() == losses["value"].to_list()
