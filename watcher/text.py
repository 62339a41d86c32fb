"""Escaping, redaction and truncation of user-supplied text, before it leaves the process."""

from watcher.agent.redaction import redact_secrets, truncate_text

__all__ = ["escape_surrogates", "escape_unprintable", "redact_secrets", "truncate_text"]


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which represent the bytes of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def escape_unprintable(text: str) -> str:
    """Also escape control characters, which could forge a log line or control a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
