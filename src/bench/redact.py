"""Keep credentials out of everything that is printed or saved."""

import re
from typing import Any

from bench.cells.remote import USERINFO

HIDDEN = "***"
_NAME = r"(?:password|passwd|secret|token|signature|credentials?|api_?key|access_?key|secret_?key)(?:_id)?"
_ASSIGNMENT = re.compile(rf"""({_NAME}=)(?!None\b|null\b)("[^"]*"|'[^']*'|[^\s&'"]+)""", re.IGNORECASE)
_SECRET_KEY = re.compile(rf"{_NAME}$", re.IGNORECASE)


def redact(value: Any) -> Any:
    """A copy of a string, or of nested lists and dicts, without passwords in URLs or values under a secret's name."""
    if isinstance(value, str):
        return _ASSIGNMENT.sub(rf"\1{HIDDEN}", USERINFO.sub(f"{HIDDEN}@", value))
    if isinstance(value, dict):
        return {key: HIDDEN if item and _SECRET_KEY.search(str(key)) else redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return value
