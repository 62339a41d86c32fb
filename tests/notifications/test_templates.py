"""The bodies of notifications."""

from tests.support.files import make_healthy_rows, make_nan_rows, make_rows, write_checkpoint
from tests.support.notifications import NotifierHarness
from tests.support.scanner import ScanHarness
from watcher.config import Config
from watcher.incidents.messages import format_finding


def test_critical_finding_body(notifier, root, scanner):
    notifier.restart(external_url="https://watch.example/w")
    write_checkpoint(root / "a&b", make_healthy_rows(20), mtime=scanner.now - 60)
    write_checkpoint(root / "a&b", make_nan_rows(20, 5), mtime=scanner.now)

    notifier.dispatch_pending()

    lines = notifier.last_body.splitlines()
    assert lines[0] == format_finding(scanner.scan_run().critical_finding)
    assert f"Resume from {root}/a&b/checkpoint-200" in lines
    assert f"Run: {root}/a&b (owner {root.owner()})" in lines
    assert lines[-1].startswith("https://watch.example/w/?run=a%26b&root=%2F")


def test_failed_job_body(notifier, log_event, root):
    log_event("end", outcome="failed", failure="OutOfMemoryError: CUDA out of memory.")

    notifier.dispatch_pending()

    lines = notifier.last_body.splitlines()
    assert lines[0] == "The job failed at step 200 of 900: OutOfMemoryError: CUDA out of memory."
    assert f"Resume from {root}/a/checkpoint-200" in lines
    assert lines[-1] == "Job: host gpu-07, pid 41, Slurm job 9_3"


def test_finished_run_body(notifier, write_run):
    notifier.restart(notify_on_end=True)
    write_run(make_rows([3, 2, 1.5]), max_steps=30)

    notifier.dispatch_pending()

    assert notifier.last_body.splitlines()[0] == "The run ended at step 30 of 30, with loss 1.5."


def test_body_lists_labels(notifier, root, scanner, tmp_path, write_run):
    config_path = tmp_path / "config.toml"
    config_path.write_text('[runs."*"]\nlabels = { team = "speech", project = "asr" }')
    scanner = ScanHarness(root, now=scanner.now, config=Config.load(config_path))
    notifier = NotifierHarness(scanner, tmp_path, notifier.webhook)
    write_run(make_nan_rows(20, 5))

    notifier.dispatch_pending()

    assert notifier.last_body.splitlines()[-1] == "Labels: project=asr, team=speech"
