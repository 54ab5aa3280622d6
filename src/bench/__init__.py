"""An audited benchmark of data loaders: the names that a loader of your own needs, and `load_results`."""

from typing import TYPE_CHECKING, Any

from bench.contracts import Batch, Footprint, Request, Stored, Unsupported

if TYPE_CHECKING:
    from bench.results.table import load_results

__all__ = ["Batch", "Footprint", "Request", "Stored", "Unsupported", "load_results"]


def __getattr__(name: str) -> Any:
    """`load_results` needs pandas, which a loader's `import bench` should not wait for."""
    if name != "load_results":
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    from bench.results.table import load_results

    return load_results
