"""Evaluation of the rules on a run: precedence, suppressions and skipped checks."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from watcher.detection.metric_direction import BestModelMetric, infer_direction
from watcher.detection.models import (
    AuxiliaryInputs,
    Finding,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    Suppression,
    TrainingType,
    resolve_key,
)
from watcher.detection.regression import find_primary_regressions
from watcher.detection.rules import (
    completions,
    divergence,
    evaluation,
    frozen,
    initial_loss,
    learning_rate,
    lost_progress,
    no_learning,
    nonfinite,
    preference,
    reward_collapse,
    reward_functions,
    spikes,
    system,
    trivial_model,
)
from watcher.detection.statistics import (
    FLOAT32_TOLERANCE,
    get_extrema,
    get_step_before,
    get_streak,
    is_at_most,
    is_nonfinite,
    is_zero,
)
from watcher.history import History, StateMetadata, keys
from watcher.thresholds import Thresholds

_NO_INPUTS = AuxiliaryInputs()
_PRIMARY_METRICS = {
    TrainingType.SUPERVISED: (keys.LOSS,),
    TrainingType.PREFERENCE: (keys.REWARD_MARGIN, keys.PREFERENCE_ACCURACY, keys.LOSS),
    TrainingType.POLICY: (keys.REWARD,),
}


class BestMetric(NamedTuple):
    key: str
    value: float


class SuppressedMatch(NamedTuple):
    """The record that a suppression rejected a candidate of a rule."""

    rule_name: str
    suppression_name: str


@dataclass(frozen=True)
class DetectionResult:
    """The result of `evaluate_rules`. The defaults describe a run that was not evaluated.

    Attributes:
        findings: The critical finding, if any, followed by the warnings.
        spike_count: The number of steps with a spike in the loss or the gradient norm.
        last_spike_step: The latest of those steps.
        best_metric: The best value of `best_model_metric`, or else of the eval loss.
        training_type: The training type, inferred from the logged keys.
        reward: The latest total reward of a policy run.
        primary_metric_keys: The logged keys that measure progress, the most important first.
        skipped_checks: One sentence for each anomaly that the inputs cannot reveal.
        best_model_metric: The metric by which the Trainer selects its best checkpoint.
        suppressed_matches: The suppressions that applied, in order of evaluation.
        custom_last_valid_step: The last step before the streak of any critical custom rule,
            including a streak that is still shorter than its `min_rows`.
        skipped_custom_checks: Those of `skipped_checks` that are about custom rules.
    """

    findings: tuple[Finding, ...] = ()
    spike_count: int = 0
    last_spike_step: int | None = None
    best_metric: BestMetric | None = None
    training_type: TrainingType = TrainingType.SUPERVISED
    reward: float | None = None
    primary_metric_keys: tuple[str, ...] = ("loss",)
    skipped_checks: tuple[str, ...] = ()
    best_model_metric: BestModelMetric | None = None
    suppressed_matches: tuple[SuppressedMatch, ...] = ()
    custom_last_valid_step: float = math.inf
    skipped_custom_checks: tuple[str, ...] = ()
    # The arguments are stored instead of the `RuleContext`, because the run's snapshot references
    # them anyway. They take no additional memory, and no additional space in a pickle.
    _context_arguments: tuple[History, StateMetadata, Thresholds, AuxiliaryInputs] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def critical_finding(self) -> Finding | None:
        return _get_critical_finding(self.findings)

    @cached_property
    def last_valid_step(self) -> int:
        """The last step that stays valid if the latest rows develop into a critical finding.

        The result is conservative: a single suspicious row limits it. It is computed on first use.
        """
        if self._context_arguments is None:
            return 0
        with np.errstate(all="ignore"):
            step = _compute_last_valid_step(RuleContext(*self._context_arguments), self)
        return int(min(step, self.custom_last_valid_step))

    @cached_property
    def last_undamaged_step(self) -> float:
        """Like `last_valid_step`, but if no row follows: only NaN or a regression limits it."""
        if self._context_arguments is None:
            return 0
        with np.errstate(all="ignore"):
            context = RuleContext(*self._context_arguments)
            return min(_get_steps_before_damage(context), default=math.inf)

    def is_higher_better(self, key: str) -> bool | None:
        """Return the direction of `key`, or None if neither its name nor the Trainer defines it."""
        return infer_direction(key, self.best_model_metric)


class RuleSet:
    """Rules in order of evaluation: critical rules first, then by `Rule.priority`.

    The precedence between matches is:

    1. A match skips the subsequent rules in its `exclusive_group`, and those that it `supersedes`.
    2. Of the critical matches, only the one with the lowest `last_valid_step` is reported.
    3. A critical match skips all warnings, except those that set `is_reported_with_critical`.
    4. Of the warnings of one kind, only the first match is reported.
    """

    def __init__(self, rules: Iterable[Rule[Any]]) -> None:
        """Raise ValueError if two of `rules` have the same name."""
        self._rules = sorted(
            rules, key=lambda rule: (rule.severity is not Severity.CRITICAL, rule.priority)
        )
        for name, count in Counter(rule.name for rule in self._rules).items():
            if count > 1:
                raise ValueError(f"rule name {name!r} is used by {count} rules")
        self._rules_by_type = {
            (training_type, severity): [
                rule
                for rule in self._rules
                if training_type in rule.training_types and rule.severity is severity
            ]
            for training_type in TrainingType
            for severity in Severity
        }

    def __iter__(self) -> Iterator[Rule[Any]]:
        return iter(self._rules)

    def evaluate(
        self, context: RuleContext
    ) -> tuple[tuple[Finding, ...], tuple[SuppressedMatch, ...]]:
        """Return the findings for `context`, and the suppressions that applied."""
        evaluator = _RuleEvaluator(context)
        critical_rules = self._rules_by_type[context.training_type, Severity.CRITICAL]
        warning_rules = self._rules_by_type[context.training_type, Severity.WARNING]
        matches = evaluator.find_matches(critical_rules)
        if matches:
            matches = [min(matches, key=lambda item: item[1].last_valid_step)]
            warning_rules = [rule for rule in warning_rules if rule.is_reported_with_critical]
        matches += evaluator.find_matches(warning_rules)
        findings = tuple(rule.create_finding(context, match) for rule, match in matches)
        return findings, tuple(evaluator.suppressed_matches)


class _RuleEvaluator:
    """The state of one evaluation: the superseded rules and the suppressions that applied."""

    def __init__(self, context: RuleContext) -> None:
        self.suppressed_matches: dict[SuppressedMatch, None] = {}  # An ordered set.
        self._context = context
        self._superseded_kinds: set[str] = set()
        self._matched_groups: set[str] = set()

    def find_matches(self, rules: list[Rule[Any]]) -> list[tuple[Rule[Any], RuleMatch]]:
        """Evaluate `rules` in order, skipping those that an earlier match excludes."""
        matches = []
        for rule in rules:
            if rule.kind in self._superseded_kinds or rule.exclusive_group in self._matched_groups:
                continue
            is_suppressed = partial(self._apply_suppressions, rule.name, rule.suppressions)
            match = rule.detector(self._context, is_suppressed)
            if match is None:
                continue
            if self._apply_suppressions(rule.name, rule.final_suppressions, match.candidate):
                continue
            matches.append((rule, match))
            self._superseded_kinds.update(rule.supersedes)
            if rule.severity is Severity.WARNING:
                self._superseded_kinds.add(rule.kind)
            if rule.exclusive_group is not None:
                self._matched_groups.add(rule.exclusive_group)
            if rule.supersedes_all:
                break
        return matches

    def _apply_suppressions(
        self, rule_name: str, suppressions: tuple[Suppression[Any], ...], candidate: object
    ) -> bool:
        """Return whether any of `suppressions` applies to `candidate`, and record the first."""
        for suppression in suppressions:
            if suppression(self._context, candidate):
                self.suppressed_matches[SuppressedMatch(rule_name, suppression.__name__)] = None
                return True
        return False


BUILTIN_RULES = RuleSet(
    [
        # Critical findings.
        nonfinite.NONFINITE,
        nonfinite.ZERO_LOSS,
        divergence.DIVERGENCE,
        initial_loss.ABOVE_INITIAL_LOSS,
        lost_progress.CONFIRMED_INCREASE,
        lost_progress.CONFIRMED_EXPLOSION,
        lost_progress.REPEATED_EXPLOSIONS,
        lost_progress.LOST_PROGRESS,
        preference.SEVERE_DISPLACEMENT,
        reward_collapse.EMPTY_COMPLETIONS,
        reward_collapse.SHORT_COMPLETIONS,
        reward_collapse.ENTROPY_COLLAPSE,
        reward_collapse.ENTROPY_EXPLOSION,
        reward_collapse.TRUNCATED_COMPLETIONS,
        learning_rate.LR_ZERO,
        frozen.ZERO_GRADIENT,
        frozen.MOSTLY_ZERO_GRADIENT,
        frozen.CONSTANT_LOSS,
        frozen.CONSTANT_EVAL_LOSS,
        reward_functions.MISSING_REWARD,
        reward_functions.CONSTANT_REWARD_AFTER_DROP,
        reward_functions.CONSTANT_REWARD,
        frozen.ZERO_POLICY_GRADIENT,
        reward_collapse.REWARD_DROP,
        # Warnings.
        completions.LENGTH_LIMIT,
        completions.SHRUNKEN_COMPLETIONS,
        nonfinite.LOSS_NONFINITE,
        trivial_model.INCOMPLETE_RECOVERY,
        initial_loss.ABOVE_FIRST_ROW,
        no_learning.FLAT_LOSS,
        no_learning.CONSTANT_SCORES,
        trivial_model.PRIOR_PLATEAU,
        no_learning.ZERO_STD_GROUPS,
        no_learning.FLAT_REWARD,
        trivial_model.LABEL_LEAKAGE,
        preference.DISPLACEMENT,
        evaluation.OVERFIT,
        evaluation.EVAL_NONFINITE,
        evaluation.EVAL_COLLAPSE,
        spikes.GRADIENT_GROWTH,
        learning_rate.LR_RESTART,
        system.RESTART,
        spikes.SPIKE,
        system.SLOWDOWN,
        system.BAD_CHECKPOINT,
        system.DISK_FULL,
    ]
)


@np.errstate(all="ignore")  # Sums over an exploded loss can overflow.
def evaluate_rules(
    history: History,
    metadata: StateMetadata,
    thresholds: Thresholds,
    inputs: AuxiliaryInputs | None = None,
    rules: RuleSet = BUILTIN_RULES,
) -> DetectionResult:
    """Evaluate `rules` on a run, so that each anomaly produces one finding."""
    arguments = history, metadata, thresholds, inputs or _NO_INPUTS
    context = RuleContext(*arguments)
    findings, suppressed_matches = rules.evaluate(context)
    is_policy = context.training_type is TrainingType.POLICY
    spike_count, last_spike_step = (0, None) if is_policy else spikes.count_spikes(context)
    return DetectionResult(
        findings=findings,
        spike_count=spike_count,
        last_spike_step=last_spike_step,
        best_metric=_get_best_metric(context),
        training_type=context.training_type,
        reward=history.latest_values.get(resolve_key(history, keys.REWARD)) if is_policy else None,
        primary_metric_keys=_get_primary_metric_keys(context),
        skipped_checks=tuple(_describe_skipped_checks(context, findings)),
        best_model_metric=context.best_model_metric,
        suppressed_matches=suppressed_matches,
        _context_arguments=arguments,
    )


def _get_critical_finding(findings: tuple[Finding, ...]) -> Finding | None:
    return findings[0] if findings and findings[0].is_critical else None


def _get_primary_metric_keys(context: RuleContext) -> tuple[str, ...]:
    history = context.history
    names = [resolve_key(history, aliases) for aliases in _PRIMARY_METRICS[context.training_type]]
    return tuple(filter(history.count_rows_with_key, names)) or (keys.LOSS[0],)


def _get_best_metric(context: RuleContext) -> BestMetric | None:
    """Return the best logged value. The state's `best_metric` covers only checkpointed steps."""
    metric = context.best_model_metric
    key = metric.key if metric else context.eval_loss_key
    series = context.history.get_series(key).filter_finite()
    if not len(series):
        return None
    higher_is_better = infer_direction(key, metric)
    if higher_is_better is None:
        value = context.metadata.best_metric
        return None if value is None else BestMetric(key, value)
    extrema = get_extrema(series)
    return BestMetric(key, extrema.maximum if higher_is_better else extrema.minimum)


def _compute_last_valid_step(context: RuleContext, result: DetectionResult) -> int:
    steps = list(_get_steps_before_suspicious_rows(context))
    if critical_finding := result.critical_finding:
        steps.append(critical_finding.last_valid_step)
    if steps:
        return min(steps)
    # A drift is detectable only after several rows, so those after the recent best are unconfirmed.
    key = result.primary_metric_keys[0]
    series = context.history.get_series(key)
    sign = 1 if key in keys.LOSS else -1
    recent_values = series.values[-context.thresholds.baseline_rows :] * sign
    if len(recent_values) and (best_index := int(recent_values.argmin()) - len(recent_values)) < -1:
        return series.get_step(best_index)
    return max(context.metadata.global_step, context.history.last_step)


def _get_steps_before_suspicious_rows(context: RuleContext) -> Iterator[int]:
    """Yield the step before each trailing indicator of a critical anomaly, however short it is."""
    for streak in (
        get_streak(context.gradient_norm, is_zero),
        get_streak(context.learning_rate, is_zero),
        get_streak(context.get_series(keys.REWARD_STD), is_at_most, FLOAT32_TOLERANCE),
    ):
        if streak.row_count:
            yield get_step_before(streak.series, streak.start_index)
    yield from _get_steps_before_damage(context)


def _get_steps_before_damage(context: RuleContext) -> Iterator[int]:
    """Yield the step before each trailing indicator that the weights themselves are damaged."""
    if (streak := get_streak(context.gradient_norm, is_nonfinite)).row_count:
        yield get_step_before(streak.series, streak.start_index)
    invalid_losses = nonfinite.get_invalid_loss_streak(context)
    if invalid_losses.row_count and not nonfinite.is_only_loss_invalid(context, invalid_losses):
        index = invalid_losses.start_index
        if not len(context.gradient_norm):  # The previous row can already include invalid steps.
            index = max(index - 1, 0)
        yield get_step_before(invalid_losses.series, index)
    for episode in find_primary_regressions(context):
        yield get_step_before(episode.series, episode.onset_index)
    if (step := _find_step_before_eval_explosion(context)) is not None:
        yield step


def _find_step_before_eval_explosion(context: RuleContext) -> int | None:
    """Return the step of the previous evaluation, if the eval loss is NaN or has multiplied since.

    Only an evaluation sees the last update. An eval loss that was never finite is no evidence.
    """
    series = context.eval_loss
    if not len(series) or not math.isfinite(first_loss := series.values.item(0)):
        return None
    # An evaluation after training repeats the last step.
    for index in reversed(range(len(series) - 1)):
        if (step := series.get_step(index)) < series.get_step(-1):
            limit = abs(series.values.item(index)) * context.thresholds.eval_collapse_factor
            return None if series.values.item(-1) <= max(first_loss, limit) else step
    return None


def _describe_skipped_checks(context: RuleContext, findings: tuple[Finding, ...]) -> Iterator[str]:
    """Yield a sentence for each impossible check, so that no findings do not imply a valid run."""
    is_policy = context.training_type is TrainingType.POLICY
    has_train_metric = is_policy or len(context.raw_loss) > 0
    if not has_train_metric:
        yield "No training loss has been logged, so only the evaluations are checked."
    checkpoint = context.inputs.latest_checkpoint
    if checkpoint and checkpoint.has_weights and checkpoint.weights_are_finite is None:
        yield (
            "The latest weights could not be sampled, because they are not readable or not "
            "safetensors, so only the log can show NaN."
        )
    if has_train_metric:
        yield from _describe_skipped_log_checks(context, findings)


def _describe_skipped_log_checks(
    context: RuleContext, findings: tuple[Finding, ...]
) -> Iterator[str]:
    is_policy = context.training_type is TrainingType.POLICY
    if not len(context.gradient_norm):
        yield (
            "No grad_norm is logged, so NaN weights and frozen weights are detected only if they "
            "affect the loss."
        )
    elif not (
        math.isfinite(context.gradient_norm.values[-1])
        or _get_critical_finding(findings)
        or nonfinite.has_finite_weights_after_last_gradient(context)
    ):
        yield (
            "The latest gradient norm is not finite. That can be one skipped fp16 step, or the "
            "start of NaN weights: the weights could not be checked, so a checkpoint from that "
            "step on may be invalid."
        )
    if context.is_partial_history:
        yield "The log begins midway through the run, so an earlier anomaly may not be detected."
    elif not is_policy and not initial_loss.has_loss_before_training(context):
        yield (
            "The loss before the first update is unknown, so damage before the first row cannot "
            "be seen. The callback, logging_first_step or eval_on_start would record it."
        )
    if not len(context.learning_rate):
        yield "No learning rate is logged, so a rate of 0 and a restarted schedule cannot be seen."
    if not is_policy and not len(context.eval_loss):
        yield "No eval loss has been logged, so overfitting cannot be seen."
    if len(context.eval_loss_keys) > 1 and context.eval_loss_key not in keys.EVAL_LOSS:
        yield f"Of several eval losses, only {context.eval_loss_key} is checked for overfitting."
    if is_policy and not len(context.reward):
        yield "No reward is logged under a known key, and a policy's loss does not show progress."
    elif is_policy and not len(context.get_series(keys.REWARD_STD)):
        yield (
            "No reward_std is logged, so a constant reward function is detected only if the "
            "reward decreases."
        )
    if is_policy and not len(context.get_series(keys.ENTROPY)):
        yield (
            "No entropy is logged, so a degenerate policy shows only in its reward and its "
            "completions."
        )
