"""Findings that sibling runs share, and that therefore come from their data."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from watcher.detection import Finding, FindingKind, Severity
from watcher.history import keys
from watcher.runs.models import RunSnapshot

_ONSET_TOLERANCE_ROWS = 2
_REMEDY = "If the data changes at that step, declare it in data_switch_steps."

# Outputs cache their work by the identity of a snapshot, so each is replaced only once.
_replacements: WeakKeyDictionary[RunSnapshot, RunSnapshot] = WeakKeyDictionary()


def reclassify_data_switches(runs: Iterable[RunSnapshot]) -> tuple[RunSnapshot, ...]:
    """Return `runs`, with a warning for each moderate divergence that a sibling shares.

    Siblings have one parent directory. The last good checkpoint stays the one before the onset.
    """
    runs = tuple(runs)
    candidates_by_parent = defaultdict(list)
    for run in runs:
        if run.findings and any(finding.may_be_data_switch for finding in run.findings):
            candidates_by_parent[os.path.dirname(run.path)].append(run)
    replacements = {
        run: _replace_finding(run)
        for candidates in candidates_by_parent.values()
        for run in candidates
        if any(_has_shared_onset(run, other) for other in candidates)
    }
    return tuple([replacements.get(run, run) for run in runs]) if replacements else runs


def _get_onset_step(run: RunSnapshot) -> int:
    return next(finding.onset_step for finding in run.findings if finding.may_be_data_switch)


def _has_shared_onset(run: RunSnapshot, other: RunSnapshot) -> bool:
    """Return whether the onsets coincide in independent runs, which a copy or a fork is not."""
    loss, other_loss = run.history.get_series(keys.LOSS[0]), other.history.get_series(keys.LOSS[0])
    if not loss or not other_loss:
        return False
    onset_step, steps_per_row = _get_onset_step(run), loss.get_step(-1) / len(loss)
    if abs(onset_step - _get_onset_step(other)) > _ONSET_TOLERANCE_ROWS * steps_per_row:
        return False
    index = loss.count_before_row(run.history.count_rows_through(onset_step - 1)) - 1
    return index >= len(other_loss) or loss.values.item(index) != other_loss.values.item(index)


def _replace_finding(run: RunSnapshot) -> RunSnapshot:
    if (replacement := _replacements.get(run)) is None:
        findings = [finding for finding in run.findings if not finding.may_be_data_switch]
        warnings = [
            _create_warning(finding) for finding in run.findings if finding.may_be_data_switch
        ]
        replacement = _replacements[run] = replace(run, findings=(*findings, *warnings))
    return replacement


def _create_warning(finding: Finding) -> Finding:
    return replace(
        finding,
        kind=FindingKind.DATA_SWITCH,
        severity=Severity.WARNING,
        message=(
            f"Loss increased at step {finding.onset_step:,}, and so did that of a sibling run: "
            "likely a change in the data that they share."
        ),
        remedies=(_REMEDY,),
        may_be_data_switch=False,
    )
