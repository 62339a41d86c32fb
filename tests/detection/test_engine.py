"""Precedence, custom rules, skipped checks, and properties that hold for any history."""

import math
import pickle
import random
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    evaluate_rows,
    get_only_finding,
    get_onsets,
    make_increasing_rewards,
    make_policy_rows,
    make_step_change,
    make_timestamp_inputs,
)
from tests.support.files import (
    NAN,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
)
from tests.support.strategies import arbitrary_rows
from watcher.detection import (
    BUILTIN_RULES,
    AuxiliaryInputs,
    FindingKind,
    InitialLoss,
    Regression,
    Rule,
    RuleSet,
    Severity,
    SuppressedMatch,
    Sustained,
    evaluate_rules,
)
from watcher.detection.regression import HIGHER_IS_BETTER, get_reward_margins
from watcher.history import History, StateMetadata, keys
from watcher.thresholds import Thresholds

LOSSES = make_decreasing_losses(60)
METRIC_KEYS = [
    *(aliases[0] for name, aliases in vars(keys).items() if name.isupper() and name[0] != "_"),
    *("eval_f1", "rewards/a/mean", "rewards/a/std"),
]
EXTREME_VALUES = [0.0, NAN, math.inf, -math.inf, 1e308, -1e308, 5e-324, 1.0, 2.0, 50.0, -1.0, None]
# The key `wer` is 35 from step 410, and 45 from step 510.
WER_ROWS = make_rows(LOSSES, wer=[10] * 40 + [35] * 10 + [45] * 10)


def make_wer_rule(name="high_wer", limit=30, **rule_fields):
    """Return a custom warning for two rows in which `wer` exceeds `limit`."""
    defaults = {
        "kind": name,
        "severity": Severity.WARNING,
        "detector": Sustained(("wer",), lambda values: values > limit, min_rows=2, min_steps=0),
        "message": "WER has been high {period}, and is {latest_value:g}.",
        "remedy": "Check the transcripts.",
    }
    return Rule(name=name, **(defaults | rule_fields))


def make_random_rows(seed):
    """Return segments of rows in which each key is an extreme value, or noise around one."""
    rng, rows = random.Random(seed), []
    logged_keys = [key for key in METRIC_KEYS if rng.random() < (0.2 if "margin" in key else 0.7)]
    for _ in range(rng.randrange(1, 6)):
        means = {key: rng.choice(EXTREME_VALUES + [0.0, 0.5, 1.0] * 4) for key in logged_keys}
        noisy_keys = [key for key in logged_keys if means[key] and rng.random() < 0.5]
        for _ in range(rng.randrange(1, 40)):
            values = means | {key: means[key] * rng.gauss(1, 0.1) for key in noisy_keys}
            row = {key: value for key, value in values.items() if rng.random() < 0.95}
            rows.append(row | {"step": 5 * (len(rows) + 1)})
    return rows


def test_every_kind_of_one_run_has_rule():
    assert {rule.kind for rule in BUILTIN_RULES} == {*FindingKind} - {FindingKind.DATA_SWITCH}


def test_builtin_priorities_are_unique():
    priorities = [(rule.severity, rule.priority) for rule in BUILTIN_RULES]

    assert len(set(priorities)) == len(priorities)


def test_duplicate_rule_name_is_rejected():
    with pytest.raises(ValueError, match="'high_wer' is used by 2 rules"):
        RuleSet([make_wer_rule(), make_wer_rule()])


def test_custom_sustained_rule_is_reported():
    finding = get_only_finding(WER_ROWS, rules=RuleSet([*BUILTIN_RULES, make_wer_rule()]))

    assert finding.kind == "high_wer"
    assert finding.severity == "warning"
    assert finding.onset_step == 410
    assert finding.last_valid_step == 400
    assert finding.message == "WER has been high since step 410 (20 rows), and is 45."
    assert finding.remedies == ("Check the transcripts.",)


def test_custom_regression_rule_is_reported():
    detector = Regression(("accuracy",), HIGHER_IS_BETTER, get_reward_margins, lambda *_: True)
    rule = make_wer_rule("accuracy_drop", detector=detector, message="{best_value:.1f}")
    rows = make_rows(LOSSES, accuracy=make_step_change(0.9, 0.1))

    finding = get_only_finding(rows, rules=RuleSet([rule]))

    assert finding.onset_step == 410
    assert finding.message == "0.9"


def test_suppression_is_recorded():
    def is_expected(_context, _streak):
        return True

    result = evaluate_rows(WER_ROWS, rules=RuleSet([make_wer_rule(suppressions=(is_expected,))]))

    assert result.findings == ()
    assert result.suppressed_matches == (SuppressedMatch("high_wer", "is_expected"),)


@pytest.mark.parametrize(
    ("severity", "first_rule_fields", "second_rule_fields", "expected"),
    [
        pytest.param(Severity.WARNING, {}, {}, {"first": 510, "second": 410}, id="both warnings"),
        pytest.param(Severity.WARNING, {}, {"kind": "first"}, {"first": 510}, id="same kind"),
        pytest.param(
            Severity.WARNING, {"supersedes": ("second",)}, {}, {"first": 510}, id="supersedes"
        ),
        pytest.param(Severity.CRITICAL, {}, {}, {"second": 410}, id="earliest critical"),
        pytest.param(
            Severity.CRITICAL, {"supersedes_all": True}, {}, {"first": 510}, id="supersedes all"
        ),
        pytest.param(
            Severity.CRITICAL,
            {"exclusive_group": "wer"},
            {"exclusive_group": "wer"},
            {"first": 510},
            id="exclusive group",
        ),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_precedence_is_independent_of_list_order(
    order, severity, first_rule_fields, second_rule_fields, expected
):
    rules = [
        make_wer_rule("first", limit=40, severity=severity, priority=1, **first_rule_fields),
        make_wer_rule("second", limit=30, severity=severity, priority=2, **second_rule_fields),
    ]

    assert get_onsets(WER_ROWS, rules=RuleSet(order(rules))) == expected


def test_critical_finding_hides_custom_warning():
    rows = [row | {"wer": 99} for row in make_nan_rows(60, 5)]

    assert get_onsets(rows, rules=RuleSet([make_wer_rule(), *BUILTIN_RULES])) == {"nonfinite": 610}


def test_reward_is_latest_value():
    assert evaluate_rows(make_policy_rows([0.4, 0.5])).reward == 0.5


def test_null_reward_is_none():
    assert evaluate_rows(make_policy_rows([0.4, 0.5, None])).reward is None


@pytest.mark.parametrize(
    "rows",
    [
        add_eval_rows(make_healthy_rows(9), eval_loss=[1]),
        make_policy_rows(make_increasing_rewards(9)),
    ],
)
def test_complete_log_skips_no_checks(rows):
    assert evaluate_rows(rows, AuxiliaryInputs(initial_loss=InitialLoss(4))).skipped_checks == ()


@pytest.mark.parametrize("expected_text", ["grad_norm", "NaN", "learning rate", "overfitting"])
def test_missing_keys_are_skipped_checks(expected_text):
    result = evaluate_rows(make_rows(LOSSES, grad_norm=None, learning_rate=None))

    assert expected_text in " ".join(result.skipped_checks)


def test_additional_eval_sets_are_skipped_checks():
    rows = add_eval_rows(make_healthy_rows(9), eval_a_loss=[1], eval_b_loss=[1])

    assert "only eval_a_loss" in evaluate_rows(rows).skipped_checks[-1]


@pytest.mark.parametrize(
    ("rows", "expected_step"),
    [
        (make_rows(LOSSES), 600),
        (make_rows([*LOSSES, 0.0]), 600),
        (make_rows(make_decreasing_losses(61), grad_norm=[1.0] * 60 + [NAN]), 600),
        (make_rows([*LOSSES, 9.0]), 600),
        (make_policy_rows(make_increasing_rewards(40) + add_noise([0.0] * 3)), 200),
    ],
)
def test_last_valid_step_precedes_suspicious_rows(rows, expected_step):
    assert evaluate_rows(rows).last_valid_step == expected_step


def test_last_valid_step_evaluates_no_rules():
    contexts = []
    rule = make_wer_rule(detector=lambda context, _is_suppressed: contexts.append(context))
    result = evaluate_rows(make_rows(LOSSES), rules=RuleSet([rule]))

    assert result.last_valid_step == 600
    assert len(contexts) == 1


def test_last_valid_step_survives_pickling():
    result = pickle.loads(pickle.dumps(evaluate_rows(make_nan_rows(60, 5))))

    assert result.last_valid_step == 600


@given(st.integers(), arbitrary_rows, st.sampled_from(EXTREME_VALUES))
def test_precedence_holds_for_any_history(seed, extra_rows, best_metric):
    findings = evaluate_rows(make_random_rows(seed) + extra_rows, best_metric=best_metric).findings

    assert len(findings) == 1 or not any(finding.is_critical for finding in findings)
    assert len({finding.kind for finding in findings}) == len(findings)


@given(st.integers())
def test_rules_accept_any_thresholds(seed):
    rng = random.Random(seed)
    overrides = {
        field.name: rng.choice([1, 2, 1000] if field.type is int else [1e-9, 0.5, 1, 1e9])
        for field in fields(Thresholds)
        if rng.random() < 0.5
    }
    history, thresholds = History().with_rows(make_random_rows(seed)), Thresholds(**overrides)
    inputs = make_timestamp_inputs([1] * 50 + [9] * 50)

    for row_count in (1, 2, 3, 7, 20, len(history)):
        result = evaluate_rules(history.head(row_count), StateMetadata(), thresholds, inputs)
        assert 0 <= result.last_valid_step <= history.last_step


@settings(max_examples=settings().max_examples // 3)
@given(st.integers())
def test_incremental_result_equals_fresh_result(seed):
    rng, rows, history = random.Random(seed), make_random_rows(seed), History()

    while len(history) < len(rows):
        history = history.with_rows(rows[len(history) :][: rng.choice([1, 1, 5, 30])])
        fresh_history = History().with_rows(rows[: len(history)])
        incremental_result = evaluate_rules(history, StateMetadata(), Thresholds())
        fresh_result = evaluate_rules(fresh_history, StateMetadata(), Thresholds())
        assert repr(incremental_result) == repr(fresh_result)  # Unlike `==`, this equates NaNs.
