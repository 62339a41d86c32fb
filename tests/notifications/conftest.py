from tests.support.notifications import log_event, notifier, selective_webhook, write_run

__all__ = ["log_event", "notifier", "selective_webhook", "write_run"]
