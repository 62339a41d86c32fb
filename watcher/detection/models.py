"""Rules, their input (`RuleContext`) and their output (`RuleMatch`, `Finding`)."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol, Self

from watcher.checkpoints.models import CheckpointInfo
from watcher.detection.metric_direction import find_best_model_metric
from watcher.detection.statistics import Streak, get_step_before
from watcher.history import History, MetricSeries, StateMetadata, keys
from watcher.history.series import StepTimestamps
from watcher.sources.model_config import ModelConfig
from watcher.thresholds import Thresholds

type Hyperparameters = Mapping[str, float | int | bool | str]  # By `TrainingArguments` name.
type KeyAliases = tuple[str, ...]  # The names under which one metric is logged; see `keys`.


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"


class FindingKind(StrEnum):
    """The kinds of the built-in rules. A `Rule` accepts any other string as well."""

    NONFINITE = "nonfinite"
    ZERO_LOSS = "zero_loss"
    DIVERGENCE = "divergence"
    LR_ZERO = "lr_zero"
    FROZEN = "frozen"
    REWARD_COLLAPSE = "reward_collapse"
    LIKELIHOOD_DISPLACEMENT = "likelihood_displacement"
    NO_LEARNING = "no_learning"
    LABEL_LEAKAGE = "label_leakage"
    DEGENERATE_COMPLETIONS = "degenerate_completions"
    DATA_SWITCH = "data_switch"
    LOSS_NONFINITE = "loss_nonfinite"
    OVERFIT = "overfit"
    EVAL_NONFINITE = "eval_nonfinite"
    EVAL_COLLAPSE = "eval_collapse"
    SPIKE = "spike"
    GRADIENT_GROWTH = "gradient_growth"
    LR_RESTART = "lr_restart"
    RESTART = "restart"
    SLOWDOWN = "slowdown"
    BAD_CHECKPOINT = "bad_checkpoint"
    DISK_FULL = "disk_full"


class TrainingType(StrEnum):
    """The training method, which selects the applicable rules and the primary metrics."""

    SUPERVISED = "supervised"
    PREFERENCE = "preference"
    POLICY = "policy"


ALL_TRAINING_TYPES = frozenset(TrainingType)
REWARD_BASED_TYPES = frozenset({TrainingType.POLICY})
# A policy's loss fluctuates around 0 by design, so it does not measure progress.
LOSS_BASED_TYPES = ALL_TRAINING_TYPES - REWARD_BASED_TYPES

# A plain `accuracy` is not an indicator, because any classifier can log it.
_INDICATOR_KEYS = {
    TrainingType.PREFERENCE: (*keys.REWARD_MARGIN, "rewards/accuracies", *keys.CHOSEN_REWARD),
    TrainingType.POLICY: (*keys.REWARD, *keys.POLICY_CLIP_RATIO),
}
# A custom policy trainer is recognized by the signs of its initial losses.
_SIGN_TEST_ROW_COUNT = 32
_MIN_SIGN_CHANGE_COUNT = 3
_POLICY_KEY_PATTERN = re.compile("advantage|reward|policy")
_RESUME_LEARNING_RATE_NOTE = (
    "A resume restores the old rate unless you add the callback in "
    "docs/runbooks.md#lowering-the-learning-rate."
)


@dataclass(frozen=True)
class Finding:
    """An anomaly that a rule detected in a run.

    Attributes:
        kind: A `FindingKind`, or the kind of a custom rule.
        severity: The rule's severity.
        onset_step: The step at which the anomaly began.
        last_valid_step: The last step known to be unaffected. A row confirms only the steps up to
            its own.
        message: The indicator and its likely cause.
        remedies: The recommended action, followed by any notes on it.
        checkpoint: The last good checkpoint up to `last_valid_step`. The run's tracker sets it.
        may_be_data_switch: Whether harder data would explain the finding as well as a fault does.

    The remaining attributes are copied from the `Rule`.
    """

    kind: str
    severity: Severity
    onset_step: int
    last_valid_step: int
    message: str
    remedies: tuple[str, ...]
    checkpoint: CheckpointInfo | None = None
    _: KW_ONLY
    may_be_data_switch: bool = False
    recommends_earlier_checkpoint: bool = False
    indicates_corrupt_checkpoint: bool = False
    indicates_schedule_restart: bool = False

    @property
    def is_critical(self) -> bool:
        return self.severity is Severity.CRITICAL

    @property
    def invalidates_checkpoint(self) -> bool:
        """Whether checkpoints after `last_valid_step` must not be used for a resume."""
        return self.is_critical or self.indicates_corrupt_checkpoint


def collect_remedies(findings: Sequence[Finding]) -> list[str]:
    """Return the distinct actions for `findings`, followed by the distinct notes on them."""
    actions = dict.fromkeys(action for finding in findings for action in finding.remedies[:1])
    notes = dict.fromkeys(note for finding in findings for note in finding.remedies[1:])
    return [*actions, *notes]


class InitialLoss(NamedTuple):
    """The train loss before the first update, and the number of samples that it averages."""

    value: float
    sample_count: int | None = None


@dataclass(frozen=True, eq=False)
class AuxiliaryInputs:
    """The optional inputs of the rules, besides a run's history and state metadata.

    Attributes:
        step_timestamps: When the current attempt reached its steps.
        resume_steps: The steps from which the job is known to have resumed.
        hyperparameters: The job's training arguments.
        latest_checkpoint: The validation result of the attempt's latest checkpoint.
        disk_shortage: The latest checkpoint's size and the free space, in bytes. Set only while
            the run has not ended and the size exceeds the free space.
        last_finite_weights_step: The step of the last checkpoint before `latest_checkpoint` whose
            weights are not known to be non-finite, or 0.
        checkpoint_steps: The steps of the run's checkpoint directories.
        initial_loss: As the callback measured it, on the scale of the logged loss.
        model_config: What the model predicts.
        data_switch_steps: The steps at which the user declared that the training data changes.
        restarted_from_step: The step that the process had reached before it began again at step 0.
    """

    step_timestamps: StepTimestamps = field(default_factory=StepTimestamps)
    resume_steps: tuple[int, ...] = ()
    hyperparameters: Hyperparameters = field(default_factory=dict)
    latest_checkpoint: CheckpointInfo | None = None
    disk_shortage: tuple[int, int] | None = None
    last_finite_weights_step: int = 0
    checkpoint_steps: tuple[int, ...] = ()
    initial_loss: InitialLoss | None = None
    model_config: ModelConfig = field(default_factory=ModelConfig)
    data_switch_steps: tuple[int, ...] = ()
    restarted_from_step: int | None = None


class RuleContext:
    """The input of every rule: one run, with the series that several rules read.

    `loss` and `reward` exclude invalid values. The other series are as logged.
    """

    def __init__(
        self,
        history: History,
        metadata: StateMetadata,
        thresholds: Thresholds,
        inputs: AuxiliaryInputs,
    ) -> None:
        self.history = history
        self.metadata = metadata
        self.thresholds = thresholds
        self.inputs = inputs
        self._series_cache: dict[KeyAliases, MetricSeries] = {}
        self.raw_loss = self.get_series(keys.LOSS)
        self.training_type = _classify_training_type(history, self.raw_loss)
        # A loss of 0 is valid in a preference run. In others it means a masked batch, or NaN.
        if self.training_type is TrainingType.PREFERENCE:
            self.loss = self.raw_loss.filter_finite()
        else:
            self.loss = self.raw_loss.filter_finite_nonzero()
        self.gradient_norm = self.get_series(keys.GRADIENT_NORM)
        self.learning_rate = self.get_series(keys.LEARNING_RATE)
        self.reward = self.get_series(keys.REWARD).filter_finite()

        self.eval_keys = sorted(key for key in history.keys if key.startswith("eval_"))
        self.best_model_metric = find_best_model_metric(
            history, metadata, inputs.hyperparameters, self.eval_keys
        )
        loss_keys = chain(keys.EVAL_LOSS, (key for key in self.eval_keys if key.endswith("_loss")))
        self.eval_loss_keys = list(filter(history.count_rows_with_key, loss_keys))
        self.eval_loss_key = self._select_eval_loss_key()
        self.eval_loss = history.get_series(self.eval_loss_key)

    def _select_eval_loss_key(self) -> str:
        """Return the loss of the eval set that has the best model metric, or else of the first."""
        loss_keys, metric = self.eval_loss_keys, self.best_model_metric
        if not loss_keys or loss_keys[0] in keys.EVAL_LOSS:
            return loss_keys[0] if loss_keys else keys.EVAL_LOSS[0]
        tracked_keys = (
            key for key in loss_keys if metric and metric.key.startswith(key.removesuffix("loss"))
        )
        return max(tracked_keys, key=len, default=loss_keys[0])

    @property
    def is_nearly_complete(self) -> bool:
        """Whether at least `completion_fraction` of `max_steps` is done."""
        return (self.metadata.progress or 0) >= self.thresholds.completion_fraction

    @property
    def is_complete(self) -> bool:
        """Whether no further step will run."""
        return self.metadata.has_ended or (self.metadata.progress or 0) >= 1

    @cached_property
    def is_partial_history(self) -> bool:
        """Whether the initial rows are missing, as in a log that a resumed job created."""
        if len(self.raw_loss) < 2:
            return False
        get_step = self.raw_loss.get_step
        log_interval = max(get_step(1) - get_step(0), get_step(-1) - get_step(-2))
        return get_step(0) > max(2 * log_interval, self.thresholds.sustained_min_steps)

    def get_series(self, aliases: KeyAliases) -> MetricSeries:
        """Return the series of the most frequently logged key in `aliases`."""
        series = self._series_cache.get(aliases)
        if series is None:
            series = self.history.get_series(resolve_key(self.history, aliases))
            self._series_cache[aliases] = series
        return series

    def get_valid_series(self, aliases: KeyAliases) -> MetricSeries:
        """Like `get_series`, but without non-finite values and zeros that replace a NaN loss."""
        return self.loss if aliases == keys.LOSS else self.get_series(aliases).filter_finite()

    def has_eval_loss_decreased(self, min_fraction: float) -> bool:
        """Return whether the latest eval loss is over `min_fraction` below the first one."""
        losses = self.eval_loss.filter_finite().values
        return len(losses) > 1 and losses[-1] < losses[0] - min_fraction * abs(losses[0])


def resolve_key(history: History, aliases: KeyAliases) -> str:
    """Return the key in `aliases` that occurs in the most rows of `history`."""
    return max(aliases, key=history.count_rows_with_key) if len(aliases) > 1 else aliases[0]


def _classify_training_type(history: History, loss: MetricSeries) -> TrainingType:
    """Return the training type whose indicator keys occur in most of the train rows."""
    count_rows = history.count_rows_with_key
    train_row_count = count_rows(resolve_key(history, keys.LOSS))
    for training_type, indicator_keys in _INDICATOR_KEYS.items():
        if 2 * max(map(count_rows, indicator_keys)) > train_row_count:
            return training_type
    # Only the steps that generate completions log a reward, so it can be in a minority of rows.
    # A repeated `reward_std` distinguishes that from an unrelated key named `reward`.
    has_reward_std = count_rows(resolve_key(history, keys.REWARD_STD)) > 1
    is_policy = has_reward_std or _is_policy_loss(history, loss)
    return TrainingType.POLICY if is_policy else TrainingType.SUPERVISED


def _is_policy_loss(history: History, loss: MetricSeries) -> bool:
    """Return whether `loss` begins around 0, or is negative next to keys of a policy trainer.

    A negative loss alone is no evidence: a log-likelihood of continuous values can pass 0 once.
    """
    losses = loss.values[:_SIGN_TEST_ROW_COUNT].tolist()
    if not min(losses, default=0) < 0:
        return False
    sign_change_count = sum(left * right < 0 for left, right in pairwise(filter(None, losses)))
    return sign_change_count >= _MIN_SIGN_CHANGE_COUNT or any(
        map(_POLICY_KEY_PATTERN.search, history.keys)
    )


class RuleMatch(NamedTuple):
    """A detector's result, from which its `Rule` builds a `Finding`.

    Attributes:
        onset_step: See `Finding`. Also available to the message template.
        last_valid_step: See `Finding`.
        values: The values of the other fields in the message template.
        variant: The key in `Rule.message_variants`, or None to use `Rule.message`.
        candidate: The argument for `Rule.final_suppressions`.
        may_be_data_switch: See `Finding`.
    """

    onset_step: int
    last_valid_step: int
    values: Mapping[str, object] = frozendict()
    variant: str | None = None
    candidate: Any = None
    may_be_data_switch: bool = False

    @classmethod
    def from_index(cls, series: MetricSeries, onset_index: int, /, **values: object) -> Self:
        """Return a match whose onset is the value at `onset_index` of `series`."""
        return cls(series.get_step(onset_index), get_step_before(series, onset_index), values)

    @classmethod
    def from_streak(cls, streak: Streak, /, **values: object) -> Self:
        """Return a match whose onset is the start of `streak`.

        The template also receives `period`, such as "since step 610 (5 rows)", and `latest_value`.
        """
        return cls.from_index(
            streak.series,
            streak.start_index,
            period=streak.format_period(),
            latest_value=streak.series.values[-1],
            **values,
        )


# Returns whether a candidate for a match is a false positive.
type Suppression[Candidate] = Callable[[RuleContext, Candidate], bool]
# Returns whether any of the current rule's suppressions applies to a candidate.
type SuppressionCheck[Candidate] = Callable[[Candidate], bool]


class Detector[Candidate](Protocol):
    """Searches a run for one anomaly.

    A detector passes each candidate, such as a `Streak`, to `is_suppressed`, and returns a match
    for one that is not suppressed.
    """

    def __call__(
        self, context: RuleContext, is_suppressed: SuppressionCheck[Candidate], /
    ) -> RuleMatch | None: ...


@dataclass(frozen=True, kw_only=True, slots=True)
class Rule[Candidate]:
    """The declaration of one detection rule. `RuleSet` defines the precedence between rules.

    Attributes:
        name: A unique identifier. Several rules can report the same `kind`.
        kind: The kind of the finding.
        severity: The severity of the finding.
        priority: Among rules of equal severity, lower values are evaluated first and win ties.
        training_types: The training types to which the rule applies.
        detector: Searches for the anomaly.
        suppressions: Predicates that reject a candidate as a false positive.
        final_suppressions: Predicates that reject the candidate that the detector selected. The
            detector does not fall back to another candidate.
        message: A `str.format` template, whose fields are `onset_step` and `RuleMatch.values`.
        message_variants: Alternative templates, which `RuleMatch.variant` selects.
        remedy: The recommended action, or a function that selects it for a run.
        supersedes: The kinds that a match explains. Subsequent rules of those kinds are skipped.
        exclusive_group: Of the rules with this group name, only the first match is considered.
        supersedes_all: Whether a match explains every subsequent critical rule.
        is_reported_with_critical: Whether this warning is reported next to a critical finding.
        recommends_lower_learning_rate: Whether `remedy` includes lowering the learning rate.
        recommends_earlier_checkpoint: Whether the model at `last_valid_step` is better than the
            latest one, although later checkpoints remain usable.
        indicates_corrupt_checkpoint: Whether the latest checkpoint cannot be loaded.
        indicates_schedule_restart: Whether a resume restarted the learning rate schedule.
    """

    name: str
    kind: str
    severity: Severity
    priority: int = 1000
    training_types: frozenset[TrainingType] = ALL_TRAINING_TYPES
    detector: Detector[Candidate]
    suppressions: tuple[Suppression[Candidate], ...] = ()
    final_suppressions: tuple[Suppression[Candidate], ...] = ()
    message: str
    message_variants: Mapping[str, str] = frozendict()
    remedy: str | Callable[[RuleContext], str]
    supersedes: tuple[str, ...] = ()
    exclusive_group: str | None = None
    supersedes_all: bool = False
    is_reported_with_critical: bool = False
    recommends_lower_learning_rate: bool = False
    recommends_earlier_checkpoint: bool = False
    indicates_corrupt_checkpoint: bool = False
    indicates_schedule_restart: bool = False

    def create_finding(self, context: RuleContext, match: RuleMatch) -> Finding:
        """Return the finding for `match`, with the message template filled in."""
        template = self.message if match.variant is None else self.message_variants[match.variant]
        notes = (_RESUME_LEARNING_RATE_NOTE,) if self.recommends_lower_learning_rate else ()
        return Finding(
            self.kind,
            self.severity,
            match.onset_step,
            match.last_valid_step,
            template.format(onset_step=match.onset_step, **match.values),
            (self.remedy if isinstance(self.remedy, str) else self.remedy(context), *notes),
            may_be_data_switch=match.may_be_data_switch,
            recommends_earlier_checkpoint=self.recommends_earlier_checkpoint,
            indicates_corrupt_checkpoint=self.indicates_corrupt_checkpoint,
            indicates_schedule_restart=self.indicates_schedule_restart,
        )
