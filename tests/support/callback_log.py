"""Write the callback's log as a job with a heartbeat does, on the clock of a `ScanHarness`."""

from tests.support.files import CALLBACK_LOG, append_lines, make_begin_line


class AttemptWriter:
    """Appends the events of one attempt. `begin_fields` override those of its `begin` event."""

    def __init__(self, output_directory, scanner, attempt_id="first", **begin_fields):
        self.path = output_directory / CALLBACK_LOG
        self._scanner = scanner
        self._attempt_id = attempt_id
        self._step = 0
        defaults = {"version": 2, "heartbeat": 10, "host": "remote-node", "pid": 7}
        self.write_event(**make_begin_line(0) | defaults | begin_fields)

    def write_event(self, event, **fields):
        """Advance the clock by a second, and append `event`."""
        self._scanner.now += 1
        line = {"event": event, "step": self._step, **fields}
        line |= {"attempt": self._attempt_id, "time": self._scanner.now}
        append_lines(self.path, [line], mtime=self._scanner.now)
        return self

    def write_rows(self, rows):
        for row in rows:
            self._step = row["step"]
            self.write_event("log", row=row)
        return self
