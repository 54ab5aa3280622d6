"""The one error that the library raises, and help with wording it."""

import difflib
import errno
import importlib.util
import json
import os
from collections.abc import Iterable, Sequence

_MOST_NAMED = 5
FILE_SIZE_CURE = "Raise `ulimit -f`, or write to a file system that takes larger files."
_CURES = {
    errno.EMFILE: "Raise `ulimit -n`, or convert to a store with fewer files.",
    errno.ENOSPC: "Make room on that disk, or set hydra.sweep.dir or data_dir to another.",
    errno.EDQUOT: "Make room in your quota, or set hydra.sweep.dir or data_dir to another disk.",
    errno.EFBIG: FILE_SIZE_CURE,
}


class InputError(ValueError):
    """An argument, a setting or a file is wrong. The message gives the cause and the cure."""


def one_line(error: BaseException) -> str:
    """An exception's type and its first line, or its last line if a worker has put a traceback into the message."""
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if "Traceback" in str(error) else lines[0]
    return f"{type(error).__name__}: {line[:300]}".removesuffix(": ")


def cure_for(error: BaseException) -> str:
    """What to do if the system has run out of something. It goes by the words, since libraries drop the number."""
    return next((cure for number, cure in _CURES.items() if os.strerror(number).lower() in str(error).lower()), "")


def with_package(command: str) -> str:
    """A `bench` command to advise, which says what to install if only the library is there."""
    if importlib.util.find_spec("bench.cli"):
        return command
    return f"{command} (this needs the whole package, loaderbench, in this or another environment)"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The nearest valid name if one is near, or else all of them."""
    names = sorted(choices)
    if near := difflib.get_close_matches(word, names, n=1, cutoff=0.6):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names) or '(none)'}."


def setting(section: str, name: str, value: str | Sequence[str]) -> str:
    """As one types it: in Python if there is no `section`, and otherwise on the command line."""
    if not section:
        return f"{name}={json.dumps(value, ensure_ascii=False)}"
    return f"{section}{name}={value}" if isinstance(value, str) else f"'{section}{name}=[{','.join(value)}]'"


def some(names: Iterable[str]) -> str:
    """The first few, and how many more there are."""
    names = list(names)
    rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + rest
