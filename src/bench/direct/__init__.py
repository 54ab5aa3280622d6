"""This project's own loader, for use in any training script. docs/direct.md is its manual."""

import importlib
from typing import TYPE_CHECKING, Any

from bench.cells.errors import InputError

if TYPE_CHECKING:
    from bench.direct.loader import DirectLoader

__all__ = ["DirectLoader", "InputError"]


def __getattr__(name: str) -> Any:
    """The loader is imported on use, so that planning a campaign can ask `sizes` without waiting for torch."""
    if name != "DirectLoader":
        raise AttributeError(f"module 'bench.direct' has no attribute {name!r}")
    return importlib.import_module("bench.direct.loader").DirectLoader
