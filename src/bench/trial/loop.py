"""The timed loop. It keeps times, row numbers, labels and a sample of values, and checks nothing."""

import gc
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator

import numpy as np
import torch

from bench.contracts import Batch, Epochs, Unsupported
from bench.delivery.blocking import Delivered, Delivery
from bench.metrics.record import Record
from bench.trial.number_log import Numbers
from bench.trial.sample import Sample
from bench.trial.steps import Step
from bench.trial.timeline import COLUMNS, Timeline, start_timeline
from bench.workloads.window import Hooks, Window

# The batches of a window that the audit samples. However long it turns out to be, they lie all over it, and are few.
_SAMPLED = frozenset(3**power for power in range(10))
_BATCHES_AFTER, _SECONDS_AFTER = 4, 0.25
_BYTES_PER_BATCH = 8 * (3 + len(COLUMNS))


class Loop:
    def __init__(
        self,
        epochs: Epochs,
        delivery: Delivery,
        hooks: Hooks,
        step: Step | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._epochs, self._delivery, self._hooks, self._step, self._clock = epochs, delivery, hooks, step, clock
        self._device = delivery.device
        self._batches: Generator[Delivered] | None = None
        self._count, self._epoch, self._epoch_began = 0, -1, 0
        self._finished: list[int] = []
        self._paused = 0.0
        self._sizes = array("q")  # For each batch: its epoch, its rows, and the row numbers that came with it.
        self._rows, self._labels = Numbers(), Numbers()
        self._latest: Delivered | None = None
        self._samples: defaultdict[str, Sample] = defaultdict(Sample)
        self._kept_bytes = 0

    def run(self, window: Window, warmup_seconds: float) -> Record:
        try:
            return self._run(window, warmup_seconds)
        finally:
            self._leave_epoch()  # The loader is about to be closed, so delivery's thread must be out of its code.

    def _run(self, window: Window, warmup_seconds: float) -> Record:
        opened = self._now()
        self._pull(Window(samples=1))
        first_batch_seconds = self._settled() - opened
        layout = self._sample_latest()
        gc.freeze()  # Later collections pass over all that was set up so far, and stay short.
        self._hooks.meet_ranks()

        # The window follows the warm-up without a pause, in which the loader could fill its queue for free.
        if warmup_seconds:
            self._pull(Window(seconds=warmup_seconds, one_epoch=True), look_ahead=True)
        if self._delivery.is_ahead:  # That batch was fetched off the clock, so it must be delivered off the clock too.
            self._pull(Window(samples=1, one_epoch=True))
        if window.fresh_epoch:
            if self._batches is not None:
                self._leave_epoch()
                self._hooks.epoch_abandoned()
            self._hooks.meet_ranks()
        starts_with_epoch, first = self._batches is None, self._count
        self._hooks.window_starts()
        self._paused = 0.0
        started = self._settled()
        timeline = start_timeline(self._device)
        self._pull(window, timeline, look_ahead=True)
        seconds = self._settled() - started
        self._hooks.window_ended()
        times = timeline.columns()
        times["ends"][-1] = max(times["ends"][-1], seconds)

        if self._count - first - 1 not in _SAMPLED:
            self._sample_latest()
        self._look_past_window(seconds / (self._count - first))
        epochs, sizes, numbered = np.array(self._sizes).reshape(-1, 3).T
        return Record(
            epochs=epochs,
            sizes=sizes,
            numbered=numbered,
            window_start=first,
            ends=times["ends"],
            fetch=times["fetch"],
            transfer=times["transfer"],
            densify=times["densify"],
            step=times["step"],
            rows=self._rows.drain(),
            labels=self._labels.drain(),
            samples={name: sample.read() for name, sample in self._samples.items()},
            finished_epochs=np.array(self._finished, np.int64),
            starts_with_epoch=starts_with_epoch,
            layout=layout,
            first_batch_seconds=first_batch_seconds,
            passed_through=self._delivery.passed_through,
            copied_bytes=self._delivery.copied_bytes,
            densifier=self._delivery.finish.densifier,
        )

    def _pull(self, window: Window, timeline: Timeline | None = None, *, look_ahead: bool = False) -> None:
        """Deliver batches until a limit of the window is reached. They are timed if there is a `timeline`."""
        clock, mark, step, progress = self._clock, self._device.mark, self._step, self._hooks.progress
        self._delivery.look_ahead = look_ahead
        deadline = self._now() + window.seconds if window.seconds < math.inf else math.inf
        wanted, first = window.samples, self._count
        while True:
            if self._batches is None:
                self._batches = self._begin_epoch()
            for batch in self._batches:
                if step:
                    step(batch.x, batch.labels)
                if timeline:
                    timeline.add(batch.times, mark(), self._paused)
                size, numbered = batch.x.shape[0], self._rows.append(batch.rows)
                labelled = 0 if batch.given_labels is None else self._labels.append(batch.given_labels)
                self._sizes.fromlist([self._epoch, size, numbered])
                self._latest = batch
                if timeline and self._count - first in _SAMPLED:
                    self._sample_latest()
                self._count += 1
                self._kept_bytes += 8 * (numbered + labelled) + _BYTES_PER_BATCH
                progress(self._kept_bytes)
                wanted -= size
                if wanted <= 0 or clock() - self._paused >= deadline:
                    return
            self._end_epoch()
            if window.one_epoch:
                return

    def _look_past_window(self, seconds_per_batch: float) -> None:
        """A few more batches, if they are cheap, tell whether the epoch had ended and whether the next repeats it.

        One that was fetched ahead is always taken, since its bytes have been counted.
        """
        deadline = self._now() + _SECONDS_AFTER
        for _ in range(_BATCHES_AFTER):
            if not self._delivery.is_ahead and self._now() + seconds_per_batch > deadline:
                break
            self._pull(Window(samples=1))

    def _begin_epoch(self) -> Generator[Delivered]:
        if self._hooks.before_epoch:
            self._device.synchronize()
            stopped = self._clock()
            self._hooks.before_epoch()
            self._paused += self._clock() - stopped
        self._epoch, self._epoch_began = self._epoch + 1, self._count
        return self._delivery.deliver(self._fetch(self._epoch))

    def _fetch(self, epoch: int) -> Iterator[Batch]:
        """A generator, so that starting the epoch counts towards fetching its first batch."""
        yield from self._epochs(epoch)

    def _end_epoch(self) -> None:
        if self._count == self._epoch_began:
            raise Unsupported(
                "An epoch gave no batch. The rows are too few for batch_size with drop_last=true, "
                "or too few for this loader to share them between the ranks."
            )
        self._finished.append(self._epoch)
        self._batches = None

    def _leave_epoch(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _sample_latest(self) -> str:
        """Keep some values of the latest batch for the audit, and name its layout."""
        assert self._latest is not None
        batch, rows = self._latest, self._rows.latest(self._sizes[-1])
        for name, tensor in (batch.extras | {"x": batch.x}).items():
            if tensor.ndim:
                self._kept_bytes += self._samples[name].add(tensor, rows)
        return "dense" if batch.x.layout == torch.strided else "sparse"

    def _now(self) -> float:
        return self._clock() - self._paused

    def _settled(self) -> float:
        self._device.synchronize()
        return self._now()
