"""The rules of one run as the configuration file defines them: its own, and the disabled ones."""

import math
from dataclasses import replace
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watcher.config import CustomRule, RunConfig
from watcher.detection.engine import BUILTIN_RULES, DetectionResult, RuleSet, evaluate_rules
from watcher.detection.models import AuxiliaryInputs, Finding, Severity
from watcher.history import History, StateMetadata
lazy from watcher.detection.expression import ExpressionError, RowExpression

_REMEDY = "See the rule in the configuration file."


class ConfiguredRules:
    """Evaluates the enabled built-in rules and the custom rules of one run.

    A custom finding neither supersedes a built-in one nor is superseded, since the engine cannot
    know whether they have one cause.
    """

    def __init__(self, run_config: RunConfig) -> None:
        self._thresholds = run_config.thresholds
        self._builtin_rules = _select_builtin_rules(run_config.disabled_kinds)
        self._evaluators = [_CustomRuleEvaluator(rule) for rule in run_config.custom_rules]

    def evaluate_builtin_rules(
        self, history: History, metadata: StateMetadata, inputs: AuxiliaryInputs | None = None
    ) -> DetectionResult:
        return evaluate_rules(history, metadata, self._thresholds, inputs, self._builtin_rules)

    def evaluate_all_rules(
        self, history: History, metadata: StateMetadata, inputs: AuxiliaryInputs | None = None
    ) -> DetectionResult:
        """Evaluate every rule. Of several critical findings, the earliest comes first."""
        result = self.evaluate_builtin_rules(history, metadata, inputs)
        if not self._evaluators:
            return result
        findings, skipped_checks = list(result.findings), list[str]()
        last_valid_step = math.inf
        for evaluator in self._evaluators:
            try:
                findings += filter(None, [evaluator.evaluate(history)])
            except ExpressionError as error:
                skipped_checks.append(f"The rule {evaluator.rule.name} is skipped: it {error}.")
            else:
                last_valid_step = min(last_valid_step, evaluator.step_before_critical_streak)
        findings.sort(
            key=lambda finding: finding.last_valid_step if finding.is_critical else math.inf
        )
        return replace(
            result,
            findings=tuple(findings),
            skipped_checks=(*result.skipped_checks, *skipped_checks),
            skipped_custom_checks=tuple(skipped_checks),
            custom_last_valid_step=last_valid_step,
        )


@cache
def _select_builtin_rules(disabled_kinds: frozenset[str]) -> RuleSet:
    return RuleSet(rule for rule in BUILTIN_RULES if rule.kind not in disabled_kinds)


class _Progress(NamedTuple):
    """The outcome of a rule on `history`, over the rows that have all of its keys."""

    history: History = History()
    has_eligible_rows: bool = False
    streak_length: int = 0  # The number of latest rows for which the condition holds.
    onset_step: int = 0
    last_valid_step: int = 0  # The step of the last row for which it does not.
    latest_values: str = ""

    @property
    def step_before_streak(self) -> int:
        return max(min(self.last_valid_step, self.onset_step - 1), 0)


class _CustomRuleEvaluator:
    """Evaluates one rule on the rows that were appended since the previous call."""

    def __init__(self, rule: CustomRule) -> None:
        self.rule = rule
        self._expression = RowExpression(rule.when)
        self._log_keys = [key for key in self._expression.keys if key != "step"]
        self._progress = _Progress()

    @property
    def step_before_critical_streak(self) -> float:
        """The last valid step if the streak, however short, would be a critical finding."""
        is_critical = self.rule.severity == "critical" and self._progress.streak_length
        return self._progress.step_before_streak if is_critical else math.inf

    def evaluate(self, history: History) -> Finding | None:
        """Return the active finding, if any. Raise `ExpressionError` if no row can be evaluated."""
        if missing_keys := [key for key in self._log_keys if key not in history.keys]:
            raise ExpressionError(self._describe_missing_keys(missing_keys, history))
        is_append = self._is_extended_by(history)
        self._progress = progress = self._evaluate_new_rows(
            self._progress if is_append else _Progress(), history
        )
        if not progress.has_eligible_rows:
            raise ExpressionError(f"needs a row with all of {', '.join(self._expression.keys)}")
        if progress.streak_length < self.rule.min_rows:
            return None
        row_count = "1 row" if progress.streak_length == 1 else f"{progress.streak_length:,} rows"
        return Finding(
            kind=self.rule.name,
            severity=Severity(self.rule.severity),
            onset_step=progress.onset_step,
            last_valid_step=progress.step_before_streak,
            message=f"{' '.join(self.rule.when.split())} has been true since step "
            f"{progress.onset_step:,} ({row_count}), last with {progress.latest_values}.",
            remedies=(_REMEDY,),
        )

    def _describe_missing_keys(self, missing_keys: list[str], history: History) -> str:
        message = f"needs {', '.join(missing_keys)}, which the run has not logged"
        for key in history.keys:
            # Without quotes, `rewards/margins` is a division.
            is_split = missing_keys[0] in key and not key.isidentifier() and key in self.rule.when
            if is_split and key not in self._log_keys:
                return f'{message}; write "{key}" in double quotes'
        return message

    def _is_extended_by(self, history: History) -> bool:
        previous = self._progress.history
        if not _is_prefix(previous.steps, history.steps):
            return False
        pairs = ((previous.get_series(key), history.get_series(key)) for key in self._log_keys)
        return all(
            new.count_before_row(len(previous)) == len(old)
            and _is_prefix(old.row_indices, new.row_indices)
            and _is_prefix(old.values, new.values)
            for old, new in pairs
        )

    def _evaluate_new_rows(self, progress: _Progress, history: History) -> _Progress:
        columns = self._get_new_columns(history, start_index=len(progress.history))
        steps = columns["step"]
        if not len(steps):
            return progress._replace(history=history)
        false_indices = (~self._expression.evaluate(columns)).nonzero()[0]
        streak_length, last_valid_step = progress.streak_length, progress.last_valid_step
        streak_start = 0
        if len(false_indices):
            streak_start = false_indices.item(-1) + 1
            streak_length, last_valid_step = 0, steps.item(streak_start - 1)
        is_new_streak = streak_length == 0 and streak_start < len(steps)
        return _Progress(
            history=history,
            has_eligible_rows=True,
            streak_length=streak_length + len(steps) - streak_start,
            onset_step=steps.item(streak_start) if is_new_streak else progress.onset_step,
            last_valid_step=last_valid_step,
            latest_values=", ".join(
                f"{key} = {columns[key].item(-1):,{'d' if key == 'step' else 'g'}}"
                for key in self._expression.keys
            ),
        )

    def _get_new_columns(self, history: History, start_index: int) -> dict[str, NDArray[Any]]:
        """Return the steps and values of the rows from `start_index` that have all the keys."""
        tails = {}
        for key in self._log_keys:
            series = history.get_series(key)
            offset = series.count_before_row(start_index)
            tails[key] = series.row_indices[offset:], series.values[offset:]
        row_indices = reduce(
            lambda left, right: left[np.isin(left, right, assume_unique=True)],
            (indices for indices, _ in tails.values()),
            np.arange(start_index, len(history)),
        )
        return {"step": history.steps[row_indices]} | {
            key: values[indices.searchsorted(row_indices)]
            for key, (indices, values) in tails.items()
        }


def _is_prefix(prefix: NDArray[Any], array: NDArray[Any]) -> bool:
    """Return whether `array` starts with `prefix`, in constant time if they share a buffer."""
    if len(prefix) > len(array):
        return False
    # A history's buffers are append-only, so equal addresses imply equal contents.
    return prefix.ctypes.data == array.ctypes.data or (
        prefix.tobytes() == array[: len(prefix)].tobytes()
    )
