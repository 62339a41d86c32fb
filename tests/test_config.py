"""Loading a configuration file."""

import re

import pytest

from tests.support.daemon import REPOSITORY_ROOT
from tests.support.files import make_decreasing_losses, make_rows, write_checkpoint, write_file
from tests.support.scanner import ScanHarness
from watcher.config import Config
from watcher.errors import UserError
from watcher.thresholds import THRESHOLD_FIELDS, Thresholds


def test_patterns_override_only_matching_runs(root, tmp_path):
    text = '[thresholds]\ndivergence_rows = 3\n[runs."rl/*"]\ndivergence_rise = 5\n'
    config = Config.load(write_file(tmp_path / "config.toml", text.encode("utf-8-sig")))
    for name in ("sft/a", "rl/deep/b"):
        write_checkpoint(root / name, make_rows(make_decreasing_losses(60) + [2.5] * 4))

    runs = {run.name: run for run in ScanHarness(root, config=config).scan().runs}

    assert runs["sft/a"].critical_finding is not None
    assert runs["rl/deep/b"].critical_finding is None


def test_later_patterns_take_precedence(tmp_path):
    text = '[runs."*"]\nlevel_rows = 7\ndead_rows = 4\n[runs."a*"]\nlevel_rows = 9\n'

    thresholds = (
        Config.load(write_file(tmp_path / "config.toml", text)).get_run_config("ab").thresholds
    )

    assert thresholds == Thresholds(baseline_rows=9, invalid_loss_min_rows=4)


@pytest.mark.parametrize(
    ("run_name", "expected"),
    [
        ("vision/a", {"team": "vision"}),
        ("speech/a", {"team": "audio", "project": "asr"}),
        ("unmatched", {}),
    ],
)
def test_labels_come_from_patterns_and_tables(tmp_path, run_name, expected):
    text = """
        label_patterns = ['^(?P<team>[^/]+)/(?P<sweep>sweep-)?']
        [runs."speech/*"]
        labels = { project = "asr", team = "audio" }
    """
    config = Config.load(write_file(tmp_path / "config.toml", text))

    assert config.get_run_config(run_name).labels == expected


def test_every_key_sets_one_threshold(tmp_path):
    expected = {key: value for value, key in enumerate(THRESHOLD_FIELDS, start=1)}
    text = "[thresholds]\n" + "".join(f"{key} = {value}\n" for key, value in expected.items())

    thresholds = Config.load(write_file(tmp_path / "config.toml", text)).default_thresholds

    actual = {key: getattr(thresholds, field.name) for key, field in THRESHOLD_FIELDS.items()}
    assert actual == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[thresholds]\ndead_row = 2", "thresholds.dead_row; did you mean dead_rows"),
        ("[thresholds]\nbaseline_rows = 2", "unknown key thresholds.baseline_rows"),
        ("[thresholds]\ndead_rows = 2.5", "thresholds.dead_rows must be an integer"),
        ("[thresholds]\ndead_rows = 2.0", "thresholds.dead_rows must be an integer"),
        ("[thresholds]\ndead_rows = 0", "thresholds.dead_rows must be an integer above 0"),
        ("[thresholds]\ndead_rows = true", "thresholds.dead_rows must be an integer"),
        ('[runs."a*"]\nspike_factor = "big"', r'runs."a\*".spike_factor must be a finite number'),
        ("[thresholds]\nstall_factor = -1", "stall_factor must be a finite number above 0"),
        ("[thresholds]\nstall_factor = true", "stall_factor must be a finite number"),
        ("[thresholds]\nstall_factor = inf", "stall_factor must be a finite number"),
        ("[thresholds]\nstall_factor = nan", "stall_factor must be a finite number"),
        ("dead_rows = 2", "unknown key dead_rows; valid keys: thresholds, runs"),
        ("label_patterns = ['(?P<run>.*)']", "label name 'run' is reserved"),
        ("label_patterns = ['(?P<équipe>.*)']", "must consist of ASCII letters"),
        ("label_patterns = ['^[^/]+']", "has no named group"),
        ("label_patterns = ['(']", "is not a regular expression"),
        ("label_patterns = 'a'", "label_patterns: Expected `array`"),
        ('[runs."*"]\nlabels = { __name__ = "a" }', "label name '__name__' is reserved"),
        ('[runs."*"]\nlabels = { my-team = "a" }', "label name 'my-team' must consist"),
        ('[runs."*"]\nlabel = {}', "did you mean labels"),
        ("[[rules]]\nname = 'a'", "rule a: .*missing required field `when`"),
        ("[[rules]]\nwhen = 'a > 1'", "rule 1: .*missing required field `name`"),
        ("[[rules]]\nname = 'a b'\nwhen = 'a > 1'", "rule a b: the name must start"),
        ("[[rules]]\nname = 'a'\nwhen = 'a > 1'\nmin_rows = 0", "rule a: min_rows must be"),
        ("[[rules]]\nname = 'a'\nwhen = 'a > 1'\nseverity = 'fatal'", "rule a: .*severity"),
        ("[[rules]]\nname = 'a'\nwhen = 'a > 1'\n" * 2, "rule a: another rule has the same name"),
        ("[rules]\nname = 'a'", "rules must be an array of tables"),
        ("runs = 3", "runs must be a table"),
        ("[thresholds", "config.toml: .*end of document"),
    ],
)
def test_invalid_config_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        Config.load(write_file(tmp_path / "config.toml", text))


def test_docs_list_every_threshold_default():
    section = (REPOSITORY_ROOT / "docs/findings.md").read_text().partition("## Thresholds")[2]

    documented = dict(re.findall(r"(?m)^\| `(\w+)` \| ([\d.]+) \|", section))

    assert documented == {key: str(field.default) for key, field in THRESHOLD_FIELDS.items()}
