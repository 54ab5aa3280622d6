"""The timed loop. It keeps times, row numbers and labels, and checks nothing. Imports only torch and NumPy."""

import gc
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from bench.contracts import Batch, Epochs, Unsupported
from bench.measure.device import Device
from bench.measure.record import Record
from bench.workloads.numbers import Numbers
from bench.workloads.sample import Sample
from bench.workloads.steps import Step
from bench.workloads.window import Hooks, Window

_BATCHES_SAMPLED_AFTER = 4
_SECONDS_SAMPLED_AFTER = 0.25


class Loop:
    def __init__(
        self,
        epochs: Epochs,
        device: Device,
        hooks: Hooks,
        step: Step | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._epochs, self._device, self._hooks, self._step, self._clock = epochs, device, hooks, step, clock
        self._batches: Iterator[Batch] | None = None
        self._epoch, self._epoch_began = -1, 0
        self._finished: list[int] = []
        self._paused = 0.0
        self._sizes, self._times = array("q"), array("d")  # Three and two numbers for each batch.
        self._marks: list[Any] = []  # Four for each batch.
        self._rows, self._labels = Numbers(), Numbers()
        self._latest: tuple[torch.Tensor, dict[str, torch.Tensor], Any] | None = None
        self._samples: defaultdict[str, Sample] = defaultdict(Sample)

    def run(self, window: Window, warmup_seconds: float) -> Record:
        opened = self._now()
        while not self._count:
            self._pull(Window(samples=1))
        first_batch_seconds = self._settled() - opened
        layout = self._sample_latest()
        gc.freeze()  # Later collections pass over all that was set up so far, and stay short.
        self._hooks.meet_ranks()

        # The window follows the warm-up without a pause, in which the loader could fill its queue for free.
        if warmup_seconds:
            self._pull(Window(seconds=warmup_seconds, one_epoch=True))
        if window.fresh_epoch:
            if self._batches is not None:
                self._batches = None
                self._hooks.epoch_abandoned()
            self._hooks.meet_ranks()
        starts_with_epoch, first = self._batches is None, self._count
        self._hooks.window_starts()
        started = self._settled()
        self._pull(window)
        ended = self._settled()
        self._hooks.window_ended()
        last = self._count

        self._sample_latest()
        for _ in range(_BATCHES_SAMPLED_AFTER):
            if self._now() - ended + (ended - started) / (last - first) > _SECONDS_SAMPLED_AFTER:
                break
            self._pull(Window(samples=1))
            self._sample_latest()
        self._device.synchronize()

        epochs, sizes, numbered = np.array(self._sizes).reshape(-1, 3).T
        fetched, ends = np.array(self._times).reshape(-1, 2)[first:last].T - started
        ends[-1] = ended - started
        marks = [self._marks[4 * first + index : 4 * last : 4] for index in range(4)]
        transfer, densify, step = map(self._device.seconds_between, marks, marks[1:])
        return Record(
            epochs=epochs,
            sizes=sizes,
            numbered=numbered,
            window_start=first,
            ends=ends,
            fetch=fetched - np.r_[0, ends[:-1]],
            transfer=transfer,
            densify=densify,
            step=step,
            rows=self._rows.drain(),
            labels=self._labels.drain(),
            samples={name: sample.taken() for name, sample in self._samples.items()},
            finished_epochs=np.array(self._finished, np.int64),
            starts_with_epoch=starts_with_epoch,
            layout=layout,
            first_batch_seconds=first_batch_seconds,
        )

    def _pull(self, window: Window) -> None:
        """Deliver batches until a limit of the window is reached."""
        device, clock, step, progress = self._device, self._clock, self._step, self._hooks.progress
        deadline = self._now() + window.seconds if window.seconds < math.inf else math.inf
        wanted = window.samples
        while True:
            if self._batches is None:
                self._batches = self._begin_epoch()
            for batch in self._batches:
                fetched = clock()
                arrived = device.mark()
                x = device.transfer(batch.x)
                extras = {name: device.transfer(own) for name, own in batch.extras.items()} if batch.extras else {}
                transferred = device.mark()
                x = device.arrange(x)
                for name in extras:
                    extras[name] = device.arrange(extras[name])
                delivered = device.mark()
                if step:
                    step(x, batch.labels)
                stepped = device.mark()
                device.keep_up(stepped)

                rows = self._rows.append(batch.rows)
                if batch.labels is not None:
                    self._labels.append(batch.labels)
                progress(8 * (self._rows.length + self._labels.length))
                size = x.shape[0]
                self._latest = x, extras, rows
                self._sizes.extend((self._epoch, size, len(rows)))
                self._marks += arrived, transferred, delivered, stepped
                done = clock() - self._paused
                self._times.extend((fetched - self._paused, done))
                wanted -= size
                if done >= deadline or wanted <= 0:
                    return
            self._end_epoch()
            if window.one_epoch:
                return

    def _begin_epoch(self) -> Iterator[Batch]:
        if self._hooks.before_epoch:
            self._device.synchronize()
            stopped = self._clock()
            self._hooks.before_epoch()
            self._paused += self._clock() - stopped
        self._epoch, self._epoch_began = self._epoch + 1, self._count
        return iter(self._epochs(self._epoch))

    def _end_epoch(self) -> None:
        if self._count == self._epoch_began:
            raise Unsupported(
                "An epoch gave no batch. The rows are too few for batch_size with drop_last=true, "
                "or too few for this loader to share them between the ranks."
            )
        self._finished.append(self._epoch)
        self._batches = None

    def _sample_latest(self) -> str:
        """Keep some values of the latest batch for the audit, and name its layout."""
        assert self._latest is not None
        x, extras, rows = self._latest
        for name, tensor in (extras | {"x": x}).items():
            if tensor.ndim:
                self._samples[name].add(tensor, rows)
        return "dense" if x.layout == torch.strided else "sparse"

    @property
    def _count(self) -> int:
        return len(self._sizes) // 3

    def _now(self) -> float:
        return self._clock() - self._paused

    def _settled(self) -> float:
        self._device.synchronize()
        return self._now()
