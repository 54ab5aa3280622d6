"""The base classes of every workload."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import ClassVar

from bench.contracts import Epochs, Footprint, Request, Stored
from bench.stores.prepare import Data


class Workload:
    """What a trial times. By default that is the loader's batches, epoch after epoch.

    Attributes
    ----------
    warmup_seconds
        How long batches are taken before the clock starts.
    model
        The model that is trained on each batch: "mlp", or None.
    reads_store
        Whether the dataset must be converted to the store before the trial.
    """

    warmup_seconds: float = 0
    model: str | None = None
    reads_store: ClassVar[bool] = True

    def check(self, stored: Stored, request: Request) -> None:
        """Raise `Unsupported` if this workload cannot run as asked. By default it always can."""


class StoreWorkload(Workload, ABC):
    """Times the store itself, on the CPU and with no loader.

    It yields batches as a loader does, so one timed loop and one audit serve every workload.
    """

    @abstractmethod
    def open(self, data: Data, stored: Stored, request: Request) -> AbstractContextManager[Epochs]:
        """Set up, yield a function from an epoch's number to its batches, and tear down."""

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        """Estimate what one rank holds at once. By default, nothing."""
        return Footprint()
