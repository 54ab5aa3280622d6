"""A loader whose trial runs on the test double of CUDA."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from faulty import Faulty

from bench import Batch, Loader
from bench.loaders.direct import Direct
from late_cuda import late_cuda

_FOR_THE_LIFE_OF_THE_TRIAL = ExitStack()


@dataclass(frozen=True)
class OnTheDouble(Loader):
    kind: str = "pageable"

    formats: ClassVar[tuple[str, ...]] = ("h5ad",)
    requires: ClassVar[tuple[str, ...]] = ("h5py",)

    def __setstate__(self, state):
        """It is unpickled in the trial's process, before that first touches CUDA."""
        vars(self).update(state)
        _FOR_THE_LIFE_OF_THE_TRIAL.enter_context(late_cuda())

    @contextmanager
    def open(self, stored, request):
        buffer = torch.empty(request.batch_size, stored.shape[1], pin_memory=True)

        def place(x):
            if self.kind == "reuses_pinned":
                return buffer[: len(x)].copy_(torch.from_numpy(x))
            return torch.from_numpy(x).to(request.device) if self.kind == "on_device" else x

        with (Direct() if self.kind == "direct" else Faulty()).open(stored, request) as epochs:
            yield lambda epoch: (Batch(place(batch.x), batch.rows, batch.labels) for batch in epochs(epoch))
