"""An audited benchmark of data loaders: `watch`, the names that code of your own needs, and `load_results`."""

import importlib.util
from typing import TYPE_CHECKING, Any

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.watch import watch

if TYPE_CHECKING:
    from bench.contracts import Chosen, Footprint, Opened, Request, Stored, Unsupported
    from bench.loaders.base import Loader
    from bench.results.folder import load_results
    from bench.stores.base import Store

__all__ = [
    "Batch",
    "Chosen",
    "Footprint",
    "InputError",
    "Loader",
    "Opened",
    "Request",
    "Store",
    "Stored",
    "Unsupported",
    "load_results",
    "watch",
]

# These belong to the harness, which a training script should not have to load.
_IMPORTED_ON_USE = {
    **dict.fromkeys(["Chosen", "Footprint", "Opened", "Request", "Stored", "Unsupported"], "bench.contracts"),
    "Loader": "bench.loaders.base",
    "Store": "bench.stores.base",
    "load_results": "bench.results.folder",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    if not importlib.util.find_spec("bench.contracts"):
        raise AttributeError(
            f"bench.{name} comes with the whole package. Install loaderbench, and not only its loader."
        )
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
