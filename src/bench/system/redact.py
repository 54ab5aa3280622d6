"""Keep credentials out of everything that is printed or saved."""

import re
from typing import Any

from bench.cells.remote import USERINFO

HIDDEN = "***"
_NAME = r"(?:password|passwd|secret|token|signature|credentials?|api_?key|access_?key|secret_?key)(?:_id)?"
_COLUMN = r"(?<![\w./?&-])where\.[\w.-]+="  # The keys of `where` are the user's columns, such as gene_signature.
_ASSIGNMENT = re.compile(rf"""{_COLUMN}|({_NAME}=)(?!None\b|null\b)("[^"]*"|'[^']*'|[^\s&'"]+)""", re.IGNORECASE)
_SECRET_KEY = re.compile(rf"{_NAME}$", re.IGNORECASE)


def redact(value: Any) -> Any:
    """A copy of a string, or of nested lists and dicts, without passwords in URLs or values under a secret's name."""
    if isinstance(value, str):
        text = USERINFO.sub(f"{HIDDEN}@", value)
        return _ASSIGNMENT.sub(lambda found: found[1] + HIDDEN if found[1] else found[0], text)
    if isinstance(value, dict):
        return {key: _redact_under(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return value


def _redact_under(key: str, value: Any) -> Any:
    if key.partition(".")[0] == "where":
        return value
    return HIDDEN if value and _SECRET_KEY.search(key) else redact(value)
