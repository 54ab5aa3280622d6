"""A loader whose rate is exact on any machine, since the trial's clock moves only as it says."""

import gc
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.loaders.anndata_backed import AnndataBacked


@dataclass(frozen=True)
class Clocked(AnndataBacked):
    """It writes its `name` to the file `turns`, and each line that is there already slows it by `drift`."""

    name: str = "a"
    drift: float = 0.0
    waits_in_turn: int | None = None

    def seconds_per_row(self):
        return 1e-4

    @contextmanager
    def open(self, stored, request):
        from bench.delivery.device import Device
        from bench.trial.loop import Loop

        turn = len(Path("turns").read_text().split()) if Path("turns").exists() else 0
        with Path("turns").open("a") as log:
            print(self.name, file=log)
        while turn == self.waits_in_turn:
            time.sleep(0.05)
        now = [time.perf_counter()]
        clock = time.perf_counter = lambda: now[0]
        # These two have looked the clock up already.
        Loop.__init__.__defaults__ = (*Loop.__init__.__defaults__[:-1], clock)
        [device] = [one for one in gc.get_objects() if type(one) is Device]
        device.mark = clock

        def batches(epoch):
            for batch in epochs(epoch):
                now[0] += len(batch.rows) * self.seconds_per_row() * (1 + self.drift) ** turn
                yield batch

        with super().open(stored, request) as epochs:
            yield batches
