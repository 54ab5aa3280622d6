"""Utilisation and memory of GPUs through NVML, which needs no CUDA context."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pynvml


class GpuGauge:
    """Reads the use of some GPUs. They are named by UUID, since NVML and CUDA number them differently."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._handles = []
        if uuids:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handles = [_handle(uuid) for uuid in uuids]

    def read(self) -> dict[str, float]:
        """Their summed memory and mean utilisation. A figure that NVML lacks is left out."""
        reading: dict[str, float] = {}
        if self._handles:
            with suppress(pynvml.NVMLError):
                reading["gpu_memory_mb"] = sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in self._handles) / 1e6
            with suppress(pynvml.NVMLError):
                busy = [pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in self._handles]
                reading["gpu_utilization_percent"] = sum(busy) / len(busy)
        return reading


def _handle(uuid: str) -> Any:
    """NVML's handle for the bare UUID that torch gives. NVML wants a prefix, which differs for a MIG slice."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
