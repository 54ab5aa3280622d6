"""A workload that needs no loader stands in for one, and so gets the same clock, monitor and audit."""

from dataclasses import dataclass

from bench.stores.prepare import Data


@dataclass(frozen=True)
class StoreAsLoader:
    data: Data

    @property
    def formats(self) -> tuple[str, ...]:
        return (self.data.store.format,)

    @property
    def requires(self) -> tuple[str, ...]:
        return self.data.store.requires

    @property
    def extra(self) -> str | None:
        return getattr(self.data.store, "extra", None)
