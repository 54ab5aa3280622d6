"""The workload of a training job: batch after batch, epoch after epoch."""

from dataclasses import dataclass
from typing import Literal

from bench.schema import Amount
from bench.workloads.base import Workload


@dataclass(frozen=True)
class Epoch(Workload):
    warmup_seconds: Amount = 0.5
    model: Literal["mlp"] | None = None
