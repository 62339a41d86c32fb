"""The `Sustained` detector: a condition that holds for the latest rows of a metric."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from watcher.detection.models import KeyAliases, RuleContext, RuleMatch, SuppressionCheck
from watcher.detection.statistics import Predicate, Streak, get_streak


@dataclass(frozen=True, slots=True)
class Sustained:
    """Matches if the latest values of a metric all satisfy `predicate`.

    The candidate is the `Streak`. The message fields are those of `RuleMatch.from_streak`.

    Attributes:
        key: The names under which the metric is logged.
        predicate: An elementwise test that accepts both an array and a single float.
        min_rows: The minimum length of the streak. Defaults to `sustained_min_rows`.
        min_steps: The minimum number of steps that it covers. Defaults to `sustained_min_steps`.
        confirm: An additional condition. Returns further message fields, or None to reject.
    """

    key: KeyAliases
    predicate: Predicate
    min_rows: int | None = None
    min_steps: int | None = None
    confirm: Callable[[RuleContext, Streak], Mapping[str, object] | None] | None = None

    def __call__(
        self, context: RuleContext, is_suppressed: SuppressionCheck[Streak], /
    ) -> RuleMatch | None:
        series = context.get_series(self.key)
        if not len(series.values) or not self.predicate(series.values.item(-1)):
            return None
        thresholds = context.thresholds
        min_rows = thresholds.sustained_min_rows if self.min_rows is None else self.min_rows
        min_steps = thresholds.sustained_min_steps if self.min_steps is None else self.min_steps
        streak = get_streak(series, self.predicate)
        if streak.row_count < min_rows or streak.step_count < min_steps:
            return None
        values = self.confirm(context, streak) if self.confirm else {}
        if values is None or is_suppressed(streak):
            return None
        return RuleMatch.from_streak(streak, **values)
