"""Branching checkpoints are not compared pairwise."""

from unittest import mock

import pytest

from tests.support.files import STATE_FILE, make_healthy_rows, make_state_json, write_file
from watcher.history import diff

BRANCH_COUNT = 100


def make_branch_rows(seed, row_count):
    """Return rows that differ from those of any other `seed` from the second row on."""
    return make_healthy_rows(1) + make_healthy_rows(row_count, seed + 1)[1:]


@pytest.mark.parametrize("name_prefix", ["global_step", "checkpoint-", "model_", "best_"])
def test_comparison_count_is_linear(root, scanner, name_prefix):
    for number in range(2, BRANCH_COUNT + 2):
        state = make_state_json(make_branch_rows(number, number))
        write_file(root / f"{name_prefix}{10 * number}" / STATE_FILE, state, scanner.now - number)

    with mock.patch.object(diff, "diff_histories", wraps=diff.diff_histories) as diff_histories:
        assert scanner.scan().runs

    assert diff_histories.call_count < 10 * BRANCH_COUNT


def test_prefix_is_found_among_many_branches(root, scanner):
    for seed in range(30):
        for row_count in (2 + seed, 40 + seed):
            state = make_state_json(make_branch_rows(seed, row_count))
            # The shorter state is written last, as in a copy.
            mtime = scanner.now - 10 * seed - row_count / 100
            write_file(root / f"checkpoint-{10 * row_count}" / STATE_FILE, state, mtime)

    assert scanner.scan_run().metadata.global_step == 400
