"""Recognize the training summary: the row that the Trainer logs at the end of `train()`."""

from watcher.history.history import TRAIN_SUMMARY_KEYS, History


def ends_with_summary(history: History) -> bool:
    """Return whether the last step of `history` has the Trainer's training summary."""
    row = _get_summary_candidate(history)
    # Some jobs log `train_loss` themselves, repeatedly or beside `loss`.
    is_only_row = history.count_rows_with_key("train_loss") == 1 and "loss" not in row
    return _has_summary_measurements(row) or ("train_loss" in row and is_only_row)


def has_measured_summary(history: History) -> bool:
    """Return whether `history` ends with a row that only the Trainer's summary can be."""
    return _has_summary_measurements(_get_summary_candidate(history))


def _get_summary_candidate(history: History) -> dict[str, float]:
    """Return the last row with a key of the summary if it is at the last step, or else {}."""
    key = next((key for key in TRAIN_SUMMARY_KEYS if key in history.keys), None)
    if key is None or (step := history.get_series(key).get_step(-1)) < history.last_step:
        return {}
    *_, last_row = (row for row in history.get_rows_at_step(step).values() if key in row)
    return last_row


def _has_summary_measurements(row: dict[str, float]) -> bool:
    if "num_input_tokens_seen" in row:  # Every row of such a job has `train_runtime`.
        return "train_samples_per_second" in row or "total_flos" in row
    return "train_runtime" in row or "total_flos" in row
