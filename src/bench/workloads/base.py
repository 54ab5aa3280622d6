"""The base classes of every workload."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import ClassVar

from bench.contracts import Epochs, Footprint, Request, Stored
from bench.stores.prepare import Data
from bench.system.user_code import Named, UserCall

_BUILT_IN_MODELS = {"mlp": "bench.workloads.models.mlp", "vae": "bench.workloads.models.vae"}


class Workload:
    """What a trial times. By default that is the loader's batches, epoch after epoch.

    Attributes
    ----------
    warmup_seconds
        How long batches are taken before the clock starts.
    model
        The function that makes the training step, or the short name of a built-in one, or None.
    reads_store
        Whether the dataset must be converted to the store before the trial.
    """

    warmup_seconds: float = 0
    model: Named | None = None
    reads_store: ClassVar[bool] = True

    def check(self, stored: Stored, request: Request) -> None:
        """Raise `Unsupported` if this workload cannot run as asked. By default it always can."""


def model_of(workload: Workload) -> UserCall | None:
    return None if workload.model is None else UserCall.of("workload.model", workload.model, _BUILT_IN_MODELS)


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
