"""Remove secrets from text, and limit its length."""

from __future__ import annotations

import os
import re
from contextlib import suppress

_SECRET_PATTERN = re.compile(
    # The credentials of a URL, also if an earlier release truncated the text before the `@`.
    r"(?<=://)(?:[^\s/:@]+:(?!\d*/)[^\s\"]{1,256}(?=@)"  # A password can contain `/`.
    r"|[^\s/'\"]+(?=@)|[^\s/:@]+:(?!\d*(?:\W|$))[^\s/@]+$)"
    r"|hf_[A-Za-z0-9]{16,}|\b(?:(?:api_org_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-)[\w-]{16,}"
    r"|wandb_v1_\w+|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]+)"
    # A value that its context identifies. The first group is the context, which is kept.
    r"|(?i:(\b(?:bearer|authorization\W{1,4}(?:basic|token)) "
    r"|hooks\.slack\.com/|/api/webhooks/|[?&]key=|\bwandb\W{1,4}login['\", ]{1,4}"
    r"|(?<![\w-])(?:-u|--user)['\", =]{1,4}[\w.@-]{1,64}:"
    r"|--[\w-]{0,32}(?:token|password|secret|key)['\", =]{1,4}"
    r"|(?:token|password|passwd|secret|credential|signature|\bsig|\bpwd"
    r"|(?:api|access|account|private|secret)[_-]?key)"
    r"(?:=['\"]?|['\"]: ?['\"])|(?:password|secret|api[_-]?key): )[^\s'\"&]+)"
)
_SECRET_VARIABLE_PATTERN = re.compile(r"(?:TOKEN|SECRET|PASSWORD|PASSWD|_KEY)$")
_MIN_SECRET_LENGTH = 8
_MAX_REDACTION_LENGTH = 4096
_MAX_FAILURE_LENGTH = 300


def redact_secrets(text: str) -> str:
    """Replace the tokens, passwords and URL credentials in `text` with `***`."""
    return _SECRET_PATTERN.sub(r"\1***", text)


def redact_job_secrets(text: str) -> str:
    """Also replace the values of this process's secret environment variables."""
    for name, value in list(os.environ.items()):
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_VARIABLE_PATTERN.search(name):
            text = text.replace(value, "***")
    return redact_secrets(text[:_MAX_REDACTION_LENGTH])


def truncate_text(text: str, max_length: int) -> str:
    """Limit `text` to `max_length` characters, at a word boundary if it has one."""
    if len(text) <= max_length:
        return text
    return text[:max_length].rsplit(" ", 1)[0][: max_length - 1] + "…"


def format_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, redacted and truncated."""
    lines = []
    with suppress(Exception):
        lines = str(error).strip().splitlines()
    text = redact_job_secrets(": ".join([type(error).__name__, *lines[:1]]))
    return truncate_text(text, _MAX_FAILURE_LENGTH)
