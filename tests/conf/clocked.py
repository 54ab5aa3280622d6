"""A loader whose rate is exact on any machine, since the trial's clock moves only as it says."""

import gc
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.loaders.anndata_backed import AnndataBacked

NOW = [0.0]


def pass_time(seconds):
    NOW[0] += seconds


@dataclass(frozen=True)
class Clocked(AnndataBacked):
    """It writes its `name` to the file `turns`, and each line that is there already slows it by `drift`.

    The loaders named a and b are slowed by `wobble` in every other of their trials, and c is three times as slow.
    """

    name: str = "a"
    drift: float = 0.0
    wobble: float = 0.0
    waits_in_turn: int | None = None

    def seconds_per_row(self):
        if not self.wobble:
            return 1e-4
        n_own = Path("turns").read_text().split().count(self.name)
        return 3e-4 if self.name == "c" else 1e-4 * (1 + self.wobble * ((n_own + (self.name == "a")) % 2))

    @contextmanager
    def open(self, stored, request):
        from bench.delivery.device import Device
        from bench.trial.loop import Loop

        turn = len(Path("turns").read_text().split()) if Path("turns").exists() else 0
        with Path("turns").open("a") as log:
            print(self.name, file=log)
        while turn == self.waits_in_turn:
            time.sleep(0.05)
        NOW[0] = time.perf_counter()
        clock = time.perf_counter = lambda: NOW[0]
        # These two have looked the clock up already.
        Loop.__init__.__defaults__ = (*Loop.__init__.__defaults__[:-1], clock)
        [device] = [one for one in gc.get_objects() if type(one) is Device]
        device.mark = clock

        def batches(epoch):
            for batch in epochs(epoch):
                pass_time(len(batch.rows) * self.seconds_per_row() * (1 + self.drift) ** turn)
                yield batch

        with super().open(stored, request) as epochs:
            yield batches
