"""Only the Trainer's summary makes a numbered directory an output directory."""

import pytest

from tests.support.files import STATE_FILE, make_rows, make_state_json, write_file


@pytest.mark.parametrize(
    "rows",
    [
        make_rows([3, 2, 1], train_loss=1.0),
        make_rows([3], train_loss=1.0),
        make_rows([3, 2], train_loss=1.0, train_runtime=5.0, num_input_tokens_seen=64),
        [*make_rows([3]), {"step": 10, "train_loss": 3.0}],
    ],
    ids=["every_row", "only_row", "token_count", "separate_row"],
)
def test_logged_train_loss_keeps_checkpoint_in_run(root, scanner, rows):
    write_file(root / "job" / f"global_step{rows[-1]['step']}" / STATE_FILE, make_state_json(rows))

    assert scanner.scan_run_names() == ["job"]


def test_summary_makes_numbered_directory_a_run(root, scanner):
    rows = [*make_rows([3]), {"step": 10, "train_loss": 3.0, "train_runtime": 9.0}]
    write_file(root / "job" / "global_step10" / STATE_FILE, make_state_json(rows))

    assert scanner.scan_run_names() == ["job/global_step10"]
