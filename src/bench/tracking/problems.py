"""Why MLflow refused something, and what to do about it."""

import re

from bench.cells.errors import InputError
from bench.console import explained

# By the words of the error. The first that matches is given.
_CURES = {
    r"out-of-date database schema": "Back it up and run `mlflow db upgrade` on it, or choose another database.",
    r"not a database|disk image is malformed": (
        "The file is damaged. Move it aside, and `bench sync multirun` makes a new one from the results."
    ),
    r"\b401\b|UNAUTHENTICATED": "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
    r"\b403\b|PERMISSION_DENIED": "Ask the server's owner for that permission, or set mlflow.experiment to your own.",
}


def cause(error: BaseException) -> str:
    """The innermost error's message, since MLflow wraps a refused connection in three others."""
    while not isinstance(error, InputError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return explained(error)


def cure(error: BaseException) -> str:
    """A sentence, or nothing if waiting may be enough."""
    words = f"{error} {cause(error)} {getattr(error, 'error_code', '')}"
    return next((cure for pattern, cure in _CURES.items() if re.search(pattern, words)), "")
