"""This project's own loader, for use in any training script. docs/direct.md is its manual."""

import importlib
from typing import TYPE_CHECKING, Any

from bench.cells.errors import InputError

if TYPE_CHECKING:
    from bench.cells.atlas import Atlas
    from bench.direct.loader import DirectLoader

__all__ = ["Atlas", "DirectLoader", "InputError"]
_MODULES = {"Atlas": "bench.cells.atlas", "DirectLoader": "bench.direct.loader"}


def __getattr__(name: str) -> Any:
    """They are imported on use, so that planning a campaign can ask `sizes` without waiting for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'bench.direct' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
