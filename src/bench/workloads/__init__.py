"""What gets timed. This code runs in the trial's own process."""

from typing import ClassVar, Protocol


class Workload(Protocol):
    """One that times the store itself has `as_loader(data)`, which takes the loader's place."""

    reads_store: ClassVar[bool]

    @property
    def warmup_seconds(self) -> float: ...

    @property
    def model(self) -> str | None: ...
