"""Custom rules and disabled kinds."""

import json
import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.daemon import EXECUTABLE_PATH, REPOSITORY_ROOT, run_process, wait_until
from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint, write_file
from tests.support.servers import WebhookServer
from watcher.config import CustomRule, RunConfig
from watcher.detection.custom import ConfiguredRules
from watcher.detection.expression import RowExpression
from watcher.history import History, StateMetadata

WER_RULE = CustomRule("high_wer", "eval_wer > 30 AND step > 100", min_rows=2)


def create_rules(*custom_rules):
    return ConfiguredRules(RunConfig(custom_rules=custom_rules))


def evaluate(rules, history):
    return rules.evaluate_all_rules(history, StateMetadata(history.last_step))


def make_wer_rows(values, interval=100):
    rows = []
    for index, value in enumerate(values, start=1):
        rows += [
            {"step": index * interval, "epoch": 1},
            {"step": index * interval, "eval_wer": value},
        ]
    return rows


@pytest.mark.parametrize(
    ("values", "onset_steps"),
    [([50, 40], []), ([50, 40, 35], [200]), ([29, 29, 40, 35, 31], [300]), ([9, 40, 40, 9], [])],
)
def test_onset_is_start_of_streak(values, onset_steps):
    result = evaluate(create_rules(WER_RULE), History().with_rows(make_wer_rows(values)))
    assert [finding.onset_step for finding in result.findings] == onset_steps


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("eval_cer > 1", "needs eval_cer, which the run has not logged"),
        ("eval_wer > epoch", "needs a row with all of eval_wer, epoch"),
        ("CAST(eval_wer / 0 AS INT) > 1", "is not valid"),
    ],
)
def test_inapplicable_rule_is_listed_as_skipped(condition, message):
    history = History().with_rows(make_wer_rows([50]))
    result = evaluate(create_rules(CustomRule("mine", condition)), history)
    assert f"The rule mine is skipped: it {message}" in result.skipped_checks[-1]


def test_unquoted_key_is_named():
    history = History().with_rows([{"step": 1, "rewards/margins": -1}])
    result = evaluate(create_rules(CustomRule("mine", "rewards/margins < 0")), history)
    assert result.skipped_checks[-1].endswith('write "rewards/margins" in double quotes.')


def test_custom_finding_does_not_hide_builtin_finding():
    rules = create_rules(CustomRule("late", "step > 50", severity="critical"))
    result = evaluate(rules, History().with_rows(make_nan_rows(20, 5)))
    assert [finding.kind for finding in result.findings] == ["late", "nonfinite"]


def test_only_new_rows_are_evaluated():
    rules, rows = create_rules(WER_RULE), make_wer_rows([50] * 200)
    history = History().with_rows(rows[:200])
    evaluate(rules, history)
    with mock.patch.object(
        RowExpression, "evaluate", autospec=True, side_effect=RowExpression.evaluate
    ) as evaluate_expression:
        for row in rows[200:]:
            evaluate(rules, history := history.with_rows([row]))
    assert sum(len(call.args[1]["step"]) for call in evaluate_expression.call_args_list) == 100


@given(
    st.lists(st.tuples(st.integers(0, 12), st.lists(st.sampled_from([9, 50, None]))), max_size=5)
)
def test_incremental_equals_fresh(updates):
    rules, history = create_rules(WER_RULE), History()
    for kept_row_count, values in updates:
        history = history.head(kept_row_count)
        steps = range(history.last_step + 50, 10**6, 50)
        history = history.with_rows(
            [{"step": step, "eval_wer": value} for step, value in zip(steps, values, strict=False)]
        )
        assert evaluate(rules, history) == evaluate(create_rules(WER_RULE), history)


@pytest.fixture
def documented_config(tmp_path, root):
    """The documented file, and two runs with a high word error rate, of which it covers one."""
    rows = [*make_healthy_rows(30), *make_wer_rows([28, 28, 45, 50], interval=1000)]
    for name in ("speech/a", "vision/a"):
        write_checkpoint(root / name, rows[:-4])
        write_checkpoint(root / name, rows)
    page = (REPOSITORY_ROOT / "docs/configuration.md").read_text()
    return write_file(tmp_path / "config.toml", re.findall(r"(?s)```toml\n(.*?)```", page)[0])


def test_check_reports_custom_finding(root, documented_config):
    process = run_process(EXECUTABLE_PATH, "check", "--json", root, "--config", documented_config)
    speech_run, vision_run = json.loads(process.stdout)["runs"]
    assert process.returncode == 1
    assert speech_run["findings"][0]["kind"] == "wer_too_high"
    assert speech_run["last_good_checkpoint"].endswith("checkpoint-2000")
    assert vision_run["findings"] == []


@pytest.mark.slow
def test_serve_reports_custom_finding(root, documented_config, serve, stack):
    webhook = stack.enter_context(WebhookServer())
    daemon = serve(root, "--config", documented_config, "--notify", f"json://{webhook.address}")
    assert wait_until(lambda: webhook.titles) == ["speech/a is broken: wer_too_high"]
    daemon.wait_for_metric("trainer_finding_onset_step", 3000, kind="wer_too_high")


def test_disabled_kind_is_not_reported():
    rules = ConfiguredRules(RunConfig(disabled_kinds=frozenset({"nonfinite", "zero_loss"})))
    assert evaluate(rules, History().with_rows(make_nan_rows(20, 5))).findings == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[rules]]\nname = 'mine'\nwhen = 'loss >'", "rule mine: `when` is not valid"),
        ("[[rules]]\nname = 'failed'\nwhen = 'loss > 1'", "rule failed: the name is reserved"),
        ("[runs.'*']\ndisable = ['overfitt']", "overfitt; did you mean overfit?"),
    ],
)
def test_invalid_rule_is_rejected_at_load(root, tmp_path, text, message):
    config_path = write_file(tmp_path / "config.toml", text)
    process = run_process(EXECUTABLE_PATH, "check", root, "--config", config_path)
    assert process.returncode == 2
    assert message in process.stderr
