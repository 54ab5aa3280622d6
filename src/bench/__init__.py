"""An audited benchmark of data loaders. The names here are all that a loader of your own needs."""

from bench.contracts import Batch, Footprint, Request, Stored, Unsupported

__all__ = ["Batch", "Footprint", "Request", "Stored", "Unsupported"]
