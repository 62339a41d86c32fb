"""The comparison of runs by `check --sort`."""

import pytest

from tests.support.cli import invoke_cli
from tests.support.files import NAN, make_rows, write_checkpoint
from tests.support.reporting import list_run_names, write_job


@pytest.mark.parametrize(
    ("key", "expected_order"),
    [("eval_loss", "bacd"), ("eval_accuracy", "cbad"), ("loss", "dcba"), ("custom", "bacd")],
)
def test_sort_puts_best_run_first(root, key, expected_order):
    """A key of unknown direction is ranked by its last value. An invalid loss of 0 is ignored."""
    for name, losses, scores in [
        ("a", [3, 2.5, 0], [0.5, 0.6, 0.55]),
        ("b", [3, 2.5, 2], [0.7, 0.2, 0.65]),
        ("c", [3, 2, 1.5], [0.9, 0.8, NAN]),
    ]:
        rows = make_rows(losses, eval_loss=scores, eval_accuracy=scores, custom=scores)
        write_checkpoint(root / name, rows)
    write_checkpoint(root / "d", make_rows([3, 2, 1]))

    lines = invoke_cli("check", root, "--sort", key).stdout.splitlines()

    assert key in lines[0]
    assert [line[0] for line in lines[2:6]] == list(expected_order)
    assert list_run_names(root, "--sort", key) == list(expected_order)


def test_sort_shows_differing_hyperparameters(root):
    for name, learning_rate in [("a", 1e-4), ("bb", 3e-5)]:
        write_job(root / name, {"learning_rate": learning_rate, "seed": 1, "run_name": name})

    output = invoke_cli("check", root, "--sort", "loss").stdout

    assert "3e-05" in output
    assert "seed" not in output
    assert "run_name" not in output
