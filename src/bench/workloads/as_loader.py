"""Run a workload that was written for release 0.1.0, where timing a store meant having `as_loader(data)`."""

from contextlib import AbstractContextManager
from typing import Any

from bench.contracts import Epochs, Footprint, Request, Stored
from bench.defaults import with_defaults
from bench.loaders.base import Loader
from bench.stores.prepare import Data
from bench.workloads.base import StoreWorkload


class AsLoaderWorkload(StoreWorkload):
    """Takes its batches from the loader that the workload returns."""

    def __init__(self, workload: Any, data: Data) -> None:
        self.warmup_seconds = workload.warmup_seconds
        self.model = workload.model
        self.reads_store = workload.reads_store  # type: ignore[misc]
        self._loader = with_defaults(workload.as_loader(data), Loader)  # type: ignore[type-abstract]

    def check(self, stored: Stored, request: Request) -> None:
        self._resolved(stored, request)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        return self._resolved(stored, request).footprint(stored, request)

    def open(self, data: Data, stored: Stored, request: Request) -> AbstractContextManager[Epochs]:
        return self._resolved(stored, request).open(stored, request)

    def _resolved(self, stored: Stored, request: Request) -> Loader:
        return with_defaults(self._loader.resolve(stored, request), Loader)  # type: ignore[type-abstract]
