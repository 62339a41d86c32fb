from tests.support.notifications import log_event, notifier, write_run

__all__ = ["log_event", "notifier", "write_run"]
