"""The workload of a training job: batch after batch, epoch after epoch."""

from dataclasses import dataclass
from typing import ClassVar

from bench.config import Amount
from bench.system.user_code import Named
from bench.workloads.base import Workload, model_of


@dataclass(frozen=True)
class Epoch(Workload):
    warmup_seconds: Amount = 0.5
    model: Named | None = None

    called_in_trial: ClassVar[tuple[str, ...]] = ("model",)

    def __post_init__(self) -> None:
        if model := model_of(self):
            model.check_module_exists()
