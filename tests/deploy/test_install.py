"""Install the package into a clean virtual environment, and run it outside the checkout."""

import json
import re
import shlex
import shutil
import sys

import pytest

from tests.support.daemon import (
    REPOSITORY_ROOT,
    DaemonProcess,
    require_executable,
    run_checked,
    run_process,
    wait_until,
)
from tests.support.files import make_healthy_rows, write_checkpoint

DOCKERFILE = (REPOSITORY_ROOT / "deploy/Dockerfile").read_text()


def get_instructions(name):
    """Return the arguments of each Dockerfile instruction `name`."""
    return re.findall(rf"(?m)^{name} (.*)$", DOCKERFILE)


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    venv_directory = tmp_path_factory.mktemp("venv")
    run_checked(sys.executable, "-m", "venv", venv_directory)
    return venv_directory / "bin"


@pytest.fixture
def source_directory(tmp_path):
    """Exactly the files that the Dockerfile copies."""
    directory = tmp_path / "src"
    directory.mkdir()
    for *names, target in map(str.split, get_instructions("COPY")):
        for name in names:
            copy_path = shutil.copytree if (REPOSITORY_ROOT / name).is_dir() else shutil.copy
            copy_path(REPOSITORY_ROOT / name, directory / target)
    return directory


def reinstall_package(bin_directory, *pip_arguments, cwd=None):
    run_checked(bin_directory / "pip", "uninstall", "--yes", "trainer-watcher")
    run_checked(bin_directory / "pip", *pip_arguments, cwd=cwd)


def assert_demo_runs(bin_directory, working_directory):
    command = [bin_directory / "trainer-watcher"]
    with DaemonProcess(working_directory, "demo", command=command) as demo:
        wait_until(lambda: len(demo.get_json("/api/runs")["runs"]) == 7)
        for route in ("/", "/static/app.js"):
            status, _, _ = demo.get(route)
            assert status == 200, route


def test_image_uses_project_python_version():
    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert get_instructions("FROM") == [f"python:{python_version}-slim"]


def test_image_user_is_numeric_and_unprivileged():
    (user,) = get_instructions("USER")
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", user)


@pytest.mark.integration
def test_dockerfile_instructions(bin_directory, source_directory, root, tmp_path):
    (pip_command,) = get_instructions("RUN")
    reinstall_package(bin_directory, *shlex.split(pip_command)[1:], cwd=source_directory)
    assert "transformers" not in run_checked(bin_directory / "pip", "freeze")

    (entrypoint,) = json.loads(get_instructions("ENTRYPOINT")[0])
    subcommand, _ = json.loads(get_instructions("CMD")[0])
    executable = bin_directory / entrypoint
    environment = dict(line.split("=") for line in get_instructions("ENV"))
    write_checkpoint(root / "a", make_healthy_rows(3))
    with DaemonProcess(tmp_path, subcommand, root, command=[executable], env=environment) as daemon:
        assert daemon.get_metrics()("trainer_global_step", run="a") == 30

    run_checked(executable, "replay", "--into", root / "replay", "--duration", "1", cwd=tmp_path)
    assert "nonfinite" in run_process(executable, "check", root / "replay").stdout


@pytest.mark.integration
def test_install_from_wheel(bin_directory, source_directory, tmp_path):
    run_checked(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source_directory)
    reinstall_package(bin_directory, "install", *tmp_path.glob("dist/*.whl"))
    assert_demo_runs(bin_directory, tmp_path)


@pytest.mark.integration
def test_install_from_git_url(bin_directory, source_directory, tmp_path):
    git = [require_executable("git"), "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the sources"]):
        run_checked(*git, *arguments, cwd=source_directory)
    reinstall_package(bin_directory, "install", f"git+file://{source_directory}")
    assert_demo_runs(bin_directory, tmp_path)
