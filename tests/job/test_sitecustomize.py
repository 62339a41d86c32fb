"""The startup hook that loads the callback, and the diagnosis when it does not."""

import os
import sys

import pytest

from tests.support.daemon import run_checked
from tests.support.files import write_file
from tests.support.jobs import build_python_command, run_job


def test_shadowed_sitecustomize_runs_with_original_path(tmp_path):
    write_file(tmp_path / "sitecustomize.py", "import sys; sys.marker = value = 3")
    script = "import sys; print(sys.marker, sys.modules['sitecustomize'].value, sys.path)"
    command = build_python_command(script)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    expected = run_checked(*command, env=environment)
    assert expected.startswith("3 3 ")
    assert run_job(command, env=environment).stdout == expected


@pytest.mark.parametrize(
    ("command", "expected_diagnosis"),
    [
        (["true"], "No Python process used the PYTHONPATH"),
        ([sys.executable, "-I", "-c", ""], "No Python process used the PYTHONPATH"),
        (build_python_command(""), "never imported transformers.Trainer"),
        (build_python_command("import transformers.trainer"), "could not be loaded: ImportError"),
    ],
    ids=["no-python", "isolated-python", "no-import", "incompatible-transformers"],
)
def test_missing_registration_is_diagnosed(tmp_path, command, expected_diagnosis):
    write_file(tmp_path / "transformers/__init__.py", "")
    write_file(tmp_path / "transformers/trainer.py", "")
    result = run_job(command, cwd=tmp_path)
    assert result.returncode == 0
    assert expected_diagnosis in result.stderr
