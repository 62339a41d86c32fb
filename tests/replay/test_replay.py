"""Resolution of the source of a replay."""

from pathlib import Path

import pytest

from watcher.errors import UserError
from watcher.replay.replay import EXAMPLES_DIRECTORY, resolve_replay_source


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("source", ["nan-weights", "nan-weights.json"])
def test_example_name_resolves_to_bundled_file(source):
    assert resolve_replay_source(Path(source)) == EXAMPLES_DIRECTORY / "nan-weights.json"


def test_existing_file_overrides_example():
    source = Path("nan-weights.json")
    source.touch()
    assert resolve_replay_source(source) == source


@pytest.mark.parametrize("source", ["unknown", "missing-directory/nan-weights.json"])
def test_unknown_source_lists_examples(source):
    with pytest.raises(UserError, match="neither a file nor an example: baseline, "):
        resolve_replay_source(Path(source))
