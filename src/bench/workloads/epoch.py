"""The workload of a training job: batch after batch, epoch after epoch."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bench.schema import Amount


@dataclass(frozen=True)
class Epoch:
    warmup_seconds: Amount = 0.5
    model: Literal["mlp"] | None = None

    reads_store: ClassVar[bool] = True
