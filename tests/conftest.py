import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.daemon import DaemonProcess
from tests.support.release import SHALLOW_CLONE_REASON
from tests.support.scanner import ScanHarness

CORPUS = Path(os.environ.get("CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
MARKERS_BY_FIXTURE = {"corpus": pytest.mark.corpus, "tiny_job": pytest.mark.integration}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("EXAMPLES", 150)),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture_name in MARKERS_BY_FIXTURE.keys() & item.fixturenames:
            item.add_marker(MARKERS_BY_FIXTURE[fixture_name])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With NO_SKIPS set, fail a test that skips for lack of something that CI can install."""
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS"):
        reason = report.longrepr[-1]
        lacks_corpus = item.get_closest_marker("corpus") and not CORPUS.is_dir()
        if not (lacks_corpus or SHALLOW_CLONE_REASON in reason):
            report.outcome, report.longrepr = "failed", f"NO_SKIPS is set: {reason}"
    return report


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the corpus of real runs is absent: set CORPUS to its directory")
    return CORPUS


@pytest.fixture
def root(tmp_path):
    """An empty directory to watch."""
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def scanner(root):
    return ScanHarness(root)


@pytest.fixture
def stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def serve(stack, tmp_path):
    """A function that starts `trainer-watcher serve`, which is stopped when the test ends."""
    return lambda *arguments, **options: stack.enter_context(
        DaemonProcess(tmp_path, "serve", *arguments, **options)
    )


@pytest.fixture
def tiny_job(monkeypatch):
    # As in an interactive session, an attempt in this process ends when `train()` returns.
    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    for module_name in ("torch", "transformers", "accelerate"):
        pytest.importorskip(module_name, reason="the `trainer` dependency group is not installed")
    from examples import tiny_job

    return tiny_job
