"""The examples in the documentation of release 0.2.0 still work."""

import re
import shlex

import pytest

from tests.support.daemon import (
    EXECUTABLE_PATH,
    DaemonProcess,
    require_executable,
    run_checked,
    run_process,
    wait_until,
)
from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint, write_file
from tests.support.release import extract_release
from tests.support.servers import WebhookServer


@pytest.fixture(scope="module")
def release_tree(tmp_path_factory):
    return extract_release(tmp_path_factory.mktemp("release") / "tree")


@pytest.fixture
def runs(root):
    write_checkpoint(root / "nan", make_nan_rows(20, 5))
    write_checkpoint(root / "healthy", make_healthy_rows(30))
    return root


def read_code_blocks(tree, language):
    text = "\n".join(page.read_text() for page in [tree / "README.md", *tree.glob("docs/*.md")])
    return [
        block.replace("\\\n", "") for block in re.findall(rf"(?s)```{language}\n(.*?)```", text)
    ]


def read_command_arguments(tree, command_name):
    text = "\n".join(read_code_blocks(tree, "sh"))
    lines = set(re.findall(rf"(?m)trainer-watcher ({command_name} .*?)(?: +#.*| &&.*)?$", text))
    assert lines
    return [shlex.split(line) for line in sorted(lines)]


@pytest.mark.slow
def test_serve_examples(release_tree, runs, tmp_path, stack):
    webhook = stack.enter_context(WebhookServer())
    write_file(tmp_path / "token", "s3cret")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    outputs = ["-out", "cert.pem", "-keyout", "key.pem"]
    run_checked(require_executable("openssl"), *request, *outputs, cwd=tmp_path)
    replacements = {
        "/data/runs": str(runs),
        "~/experiments": str(runs / "healthy"),
        "slack://TOKEN_A/TOKEN_B/TOKEN_C": f"json://{webhook.address}",
        "0.0.0.0:10722": "127.0.0.1:0",
    }
    for documented_arguments in read_command_arguments(release_tree, "serve"):
        arguments = [replacements.get(argument, argument) for argument in documented_arguments]
        with DaemonProcess(tmp_path, *arguments) as daemon:
            assert "runs found: 2" in daemon.log
            if "--notify" in arguments:
                assert wait_until(lambda: webhook.titles) == ["nan is broken: nonfinite"]


@pytest.mark.slow
def test_replay_examples(release_tree, root):
    for documented_arguments in read_command_arguments(release_tree, "replay"):
        arguments = [argument.replace("/data/runs", str(root)) for argument in documented_arguments]
        run_checked(EXECUTABLE_PATH, *arguments, "--duration", "1")
        assert run_process(EXECUTABLE_PATH, "check", root / "drill").returncode == 1


def test_load_history_example(release_tree, runs):
    blocks = read_code_blocks(release_tree, "python")
    (example,) = [block for block in blocks if "load_history" in block]
    namespace = {}
    exec(example.replace("/data/runs", str(runs)), namespace)
    assert namespace["losses"].height == 55
    assert "grad_norm" in namespace["wide"].columns


def test_every_released_threshold_is_accepted(release_tree, runs, tmp_path):
    source = (release_tree / "watcher/thresholds.py").read_text()
    keys = re.findall(r"(?m)^    (\w+): (?:int|float) = ", source)
    assert len(keys) == 74
    every_key = "[thresholds]\n" + "".join(f"{key} = 1\n" for key in keys)
    for text in [*read_code_blocks(release_tree, "toml"), every_key]:
        config_path = write_file(tmp_path / "config.toml", text)
        process = run_process(EXECUTABLE_PATH, "check", runs, "--config", config_path)
        assert process.returncode == 1, process.stderr
