"""The job's metadata in the callback's log, and in the files that are saved with a model."""

import json

from tests.support.files import CALLBACK_LOG, write_file
from watcher.sources.segmentation import AttemptAccumulator, LogEntry
from watcher.sources.training_args import read_training_args
from watcher.storage.local import LocalStorage


def test_failure_in_older_log_is_redacted(root, scanner):
    events = [
        {"event": "begin", "step": 0, "max_steps": 9},
        {"event": "log", "row": {"step": 1, "loss": 1}},
        {"event": "end", "step": 1, "outcome": "failed", "failure": "s3://kim:pw@host"},
    ]
    write_file(root / CALLBACK_LOG, "".join(f"{json.dumps(event)}\n" for event in events))
    assert scanner.scan_run().timing.failure_message == "s3://***@host"


def test_only_resumed_attempt_inherits_initial_loss():
    entry = LogEntry(0, is_attempt_start=True, metadata_update={"initial_loss": 2.5})
    predecessor = AttemptAccumulator(entry, None)
    predecessor.add_entry(entry)
    resumed = AttemptAccumulator(LogEntry(5, is_attempt_start=True), predecessor)
    restarted = AttemptAccumulator(LogEntry(0, is_attempt_start=True), predecessor)
    assert resumed.job_metadata.initial_loss == 2.5
    assert restarted.job_metadata.initial_loss is None


def test_adapter_config_provides_model_name_and_rank(root):
    write_file(root / "adapter_config.json", '{"base_model_name_or_path": "org/base", "r": 16}')
    write_file(root / "config.json", "[]")
    hyperparameters = read_training_args(LocalStorage(), str(root / "training_args.bin"))
    assert hyperparameters == {"model_name": "org/base", "lora_rank": 16}
