"""A job that is being stopped neither saves nor continues."""

import pytest

from tests.support.daemon import run_process
from tests.support.files import write_file
from tests.support.jobs import build_python_command
from watcher.agent.stop_guard import STOP_LINE

# The first argument is the method to call. `train` appends the second one to the status file.
SCRIPT = """
import os, sys, types
from watcher.agent.stop_guard import add_stop_guard

class Trainer:
    def train(self):
        with open(os.environ["TRAINER_WATCHER_REPORT_FILE"], "a") as file:
            file.write(sys.argv[2])
    def _save_checkpoint(self):
        print("saved")
    def push_to_hub(self):
        print("pushed")

sys.modules["transformers"] = None
add_stop_guard(types.SimpleNamespace(Trainer=Trainer))
try:
    getattr(Trainer(), sys.argv[1])()
finally:
    print("continued")
"""


@pytest.fixture
def call_method(tmp_path, monkeypatch):
    def call_method(method_name, status_content=b"", appended_content=b""):
        status_path = write_file(tmp_path / "status", status_content)
        monkeypatch.setenv("TRAINER_WATCHER_REPORT_FILE", str(status_path))
        return run_process(*build_python_command(SCRIPT, method_name, appended_content.decode()))

    return call_method


@pytest.mark.parametrize("method_name", ["train", "_save_checkpoint", "push_to_hub"])
def test_method_is_not_called_after_stop(call_method, method_name):
    result = call_method(method_name, STOP_LINE)
    assert result.returncode == 143
    assert result.stdout == ""


def test_train_does_not_return_after_stop(call_method):
    assert call_method("train", appended_content=STOP_LINE).stdout == ""


def test_checkpoint_is_saved_without_stop(call_method):
    assert call_method("_save_checkpoint", b"loaded\n").stdout == "saved\ncontinued\n"
