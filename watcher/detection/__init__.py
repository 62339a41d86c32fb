"""Detection of training anomalies.

Rules are pure functions of their inputs: equal rows give equal findings, however they were read.
"""

from watcher.detection.engine import (
    BUILTIN_RULES,
    BestMetric,
    DetectionResult,
    RuleSet,
    SuppressedMatch,
    evaluate_rules,
)
from watcher.detection.metric_direction import BestModelMetric
from watcher.detection.models import (
    AuxiliaryInputs,
    Finding,
    FindingKind,
    Hyperparameters,
    InitialLoss,
    Rule,
    Severity,
    TrainingType,
    collect_remedies,
)
from watcher.detection.regression import Regression
from watcher.detection.sustained import Sustained

__all__ = [
    "BUILTIN_RULES",
    "AuxiliaryInputs",
    "BestMetric",
    "BestModelMetric",
    "DetectionResult",
    "Finding",
    "FindingKind",
    "Hyperparameters",
    "InitialLoss",
    "Regression",
    "Rule",
    "RuleSet",
    "Severity",
    "SuppressedMatch",
    "Sustained",
    "TrainingType",
    "collect_remedies",
    "evaluate_rules",
]
