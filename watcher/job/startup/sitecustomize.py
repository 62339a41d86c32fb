"""Load the callback into every Trainer of a job that `run` started.

`run` prepends this directory to PYTHONPATH, and Python imports a module named `sitecustomize` at
startup. Every Python 3 process of the job does so, whatever its version, so this file imports
almost nothing and prints no errors.
"""

import os
import sys

_STARTUP_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(_STARTUP_DIRECTORY))
_PACKAGE_NAME = "_trainer_watcher"  # The job may have its own `watcher` package.
_TRAINER_MODULE_NAME = "transformers.trainer"
_STATUS_FILE_PATH = os.environ.get("TRAINER_WATCHER_REPORT_FILE", "")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _record_stage(stage: str) -> None:
    """Append `stage` to the status file once per job, so that `run` can diagnose a failed load."""
    line = stage.encode(errors="replace") + b"\n"
    try:
        with open(_STATUS_FILE_PATH, "rb") as status_file:
            if line in status_file.read(4096):
                return
        with open(_STATUS_FILE_PATH, "ab") as status_file:
            status_file.write(line)
    except OSError:
        pass


def _add_callback(trainer_module: "Any") -> None:
    from importlib import import_module

    package = sys.modules[_PACKAGE_NAME] = type(sys)(_PACKAGE_NAME)
    package.__path__ = [_PACKAGE_DIRECTORY]
    try:
        callback_module = import_module(".callback", _PACKAGE_NAME)
        import_module(".agent.stop_guard", _PACKAGE_NAME).add_stop_guard(trainer_module)
    finally:
        # Otherwise cloudpickle would refer to these modules by name, which other hosts lack.
        for name in list(sys.modules):
            if name.partition(".")[0] == _PACKAGE_NAME:
                del sys.modules[name]
    callback_module.add_to_every_trainer(trainer_module)


class _TrainerImportHook:
    """A meta path finder that delegates to the other finders, and wraps the Trainer's loader."""

    _is_delegating = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != _TRAINER_MODULE_NAME or self._is_delegating:
            return None
        self._is_delegating = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            specs = (finder.find_spec(name, path) for finder in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._is_delegating = False
        if hasattr(getattr(spec, "loader", None), "exec_module"):
            spec.loader.exec_module = _wrap_exec_module(spec.loader.exec_module)
        return spec


def _wrap_exec_module(exec_module: "Any") -> "Any":
    def exec_module_and_add_callback(module: "Any") -> None:
        exec_module(module)
        if module.__name__ == _TRAINER_MODULE_NAME:  # A loader can serve several modules.
            try:
                _add_callback(module)
                _record_stage("loaded")
            except Exception as error:
                _record_stage("error " + repr(error)[:200])

    return exec_module_and_add_callback


def _import_shadowed_sitecustomize() -> None:
    """Restore `sys.path`, and import the job's own `sitecustomize` if it has one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _STARTUP_DIRECTORY]
    current_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", current_module)


_record_stage("python")
sys.meta_path.insert(0, _TrainerImportHook())
_import_shadowed_sitecustomize()
