"""Keep credentials out of everything that is printed or saved."""

import re
from typing import Any

HIDDEN = "***"
_NAME = r"(?:password|passwd|secret|token|signature|credentials?|api_?key|access_?key|secret_?key)(?:_id)?"
# In Azure's abfs://container@account, what stands before the @ is no user's name, unless it has a password with it.
_AZURE = "".join(rf"(?<!\b{scheme}://)" for scheme in ("abfs", "abfss", "az", "wasb", "wasbs"))
USERINFO = re.compile(rf"(?<=://)(?:{_AZURE}|[^/\s]*:)[^/\s]*@")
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
