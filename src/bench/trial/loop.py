"""The timed loop. It keeps times, row numbers, labels and a sample of values, and audits nothing."""

import gc
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from bench.cells.batch import Batch, checked_epoch
from bench.contracts import Epochs, Step, Unsupported
from bench.delivery.transfer import Delivered, Delivery
from bench.metrics.record import Record, cuts_between, find_steady
from bench.trial.notes import COLUMNS, Numbers, Sample, Timeline, start_timeline
from bench.trial.steps import resident_copy
from bench.workloads.window import Hooks, Window

# The batches of a window that the audit samples. However long it turns out to be, they lie all over it, and are few.
_SAMPLED = frozenset(3**power for power in range(10))
_BATCHES_AFTER, _SECONDS_AFTER = 4, 0.25  # The most to spend on looking past the window's end.
_MOST_FIRST_EPOCH_SECONDS = 120  # If it takes longer, the window lies in it too.
_MOST_KEPT_VALUES = 2**25
_GROWTH = 0.25  # A window that is too short grows by this share of itself at a time.
_COUNTS_PER_BATCH = 3  # Its epoch, its rows, and how many row numbers came with it.
_NUMBER_BYTES = 8
_BYTES_PER_BATCH = _NUMBER_BYTES * (_COUNTS_PER_BATCH + len(COLUMNS))


class Loop:
    """Runs one rank of one trial: the first batch, the warm-up and the timed window.

    `epochs` gives the loader's batches for each epoch. `step`, if any, trains on each batch. With one, `run` leaves a
    few batches in `resident`, on which the step can be timed alone.
    """

    def __init__(
        self,
        epochs: Epochs,
        delivery: Delivery,
        hooks: Hooks,
        step: Step | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._epochs = epochs
        self._delivery = delivery
        self._device = delivery.device
        self._hooks = hooks
        self._train = step
        self._step: Step | None = None  # The same, but only from the second batch to the window's end.
        self._clock = clock
        self.resident: list[Batch] = []

        self._batches: Generator[Delivered] | None = None  # The rest of the current epoch. None between epochs.
        self._n_batches = 0
        self._window_start = 0
        self._epoch = -1
        self._first_batch_of_epoch = 0
        self._finished_epochs: list[int] = []
        self._first_epoch_ended: float | None = None
        self._paused_seconds = self._paused_before_window = 0.0  # Spent off the clock.

        self._counts = array("q")
        self._rows = Numbers()
        self._labels = Numbers()
        self._latest: Delivered | None = None
        self._samples: defaultdict[str, Sample] = defaultdict(Sample)
        self._kept_bytes = 0  # The size of these notes, which is not charged to the loader.

    def run(self, window: Window, warmup_seconds: float, *, keeps_rows: bool = False) -> Record:
        """Warm up, time the window, and return all that was noted. Call it once.

        A loader that `keeps_rows` has another rate in its first epoch, so that is timed apart.
        """
        try:
            return self._run(window, warmup_seconds, keeps_rows)
        finally:
            self._leave_epoch()  # The loader is about to be closed, so delivery's thread must be out of its code.

    def _run(self, window: Window, warmup_seconds: float, keeps_rows: bool) -> Record:
        opened = self._now()
        self._pull(Window(samples=1))
        first_batch_seconds = self._now_synchronized() - opened
        self._sample_latest()
        assert self._latest is not None
        layout = "dense" if self._latest.x.layout == torch.strided else "sparse"
        if self._train:  # A model's first step may take minutes, which are not the loader's.
            self._step = self._train
            with self._off_the_clock():
                self._step(_for_step(self._latest))
        if keeps_rows:
            self._finish_first_epoch(step_seconds=window.seconds)
        is_timed_apart = bool(self._finished_epochs)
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
        starts_with_epoch = self._batches is None
        self._window_start = self._n_batches
        self._hooks.window_starts()
        self._paused_before_window = self._paused_seconds
        started = self._now_synchronized()
        timeline = start_timeline(self._device)
        self._pull(window, timeline, look_ahead=True)
        seconds = self._now_synchronized() - started
        while seconds < window.grows_to_seconds:
            epochs = np.array(self._counts[_COUNTS_PER_BATCH * self._window_start :: _COUNTS_PER_BATCH])
            cuts = cuts_between(epochs, at_start=starts_with_epoch, at_end=False)
            if not find_steady(_times(timeline, seconds)["ends"], cuts).is_too_short(seconds, first_batch_seconds):
                break
            more = min(_GROWTH * seconds, window.grows_to_seconds - seconds)
            self._pull(Window(seconds=more), timeline, look_ahead=True)
            seconds = self._now_synchronized() - started
        self._hooks.window_ended()
        times = _times(timeline, seconds)
        first_epoch_seconds = 0.0 if self._first_epoch_ended is None else self._first_epoch_ended - opened

        n_timed = self._n_batches - self._window_start
        if self._step:
            self._step = None
            self._keep_resident(seconds / n_timed)
        elif n_timed - 1 not in _SAMPLED:  # The window's last batch is always sampled, but only once.
            self._sample_latest()
        self._look_past_window(seconds / n_timed)
        epochs, sizes, numbered = np.array(self._counts).reshape(-1, _COUNTS_PER_BATCH).T
        return Record(
            epochs=epochs,
            sizes=sizes,
            numbered=numbered,
            window_start=self._window_start,
            ends=times["ends"],
            fetch=times["fetch"],
            transfer=times["transfer"],
            densify=times["densify"],
            step=times["step"],
            rows=self._rows.drain(),
            labels=self._labels.drain(),
            samples={name: sample.read() for name, sample in self._samples.items()},
            finished_epochs=np.array(self._finished_epochs, np.int64),
            starts_with_epoch=starts_with_epoch,
            layout=layout,
            first_batch_seconds=first_batch_seconds,
            first_epoch_seconds=first_epoch_seconds,
            keeps_rows=is_timed_apart,
            passed_through=self._delivery.passed_through,
            copied_bytes=self._delivery.copied_bytes,
            densifier=self._delivery.finish.densifier,
        )

    def _finish_first_epoch(self, step_seconds: float) -> None:
        """A model may need hours for an epoch. So it takes part only for so long, and that rate stands for the rest."""
        step, began = self._step, self._now_synchronized()
        pace = 0.0
        if step:
            self._pull(Window(seconds=min(step_seconds, _MOST_FIRST_EPOCH_SECONDS), one_epoch=True), look_ahead=True)
            pace = (self._now_synchronized() - began) / max(1, self._rows_after_first_batch())
        if not self._finished_epochs:
            self._step = None
            self._pull(Window(seconds=_MOST_FIRST_EPOCH_SECONDS, one_epoch=True), look_ahead=True)
            self._step = step
        if self._finished_epochs:
            self._first_epoch_ended = max(self._now_synchronized(), began + pace * self._rows_after_first_batch())

    def _rows_after_first_batch(self) -> int:
        return sum(self._counts[_COUNTS_PER_BATCH + 1 :: _COUNTS_PER_BATCH])

    def _pull(self, window: Window, timeline: Timeline | None = None, *, look_ahead: bool = False) -> None:
        """Deliver batches until a limit of the window is reached. They are timed if there is a `timeline`."""
        # Looked up once, since the loop below is timed.
        clock = self._clock
        mark = self._device.mark
        step = self._step
        progress = self._hooks.progress

        self._delivery.look_ahead = look_ahead
        deadline = self._now() + window.seconds if window.seconds < math.inf else math.inf
        rows_left = window.samples
        while True:
            if self._batches is None:
                self._batches = self._begin_epoch()
            for batch in self._batches:
                n_rows = batch.x.shape[0]
                n_numbers = self._rows.append(batch.rows)
                n_labels = 0 if batch.given_labels is None else self._labels.append(batch.given_labels)
                self._counts.fromlist([self._epoch, n_rows, n_numbers])
                self._latest = batch
                if timeline and self._n_batches - self._window_start in _SAMPLED:
                    self._sample_latest()
                if step:  # After the notes, since it may write to the batch.
                    step(_for_step(batch))
                if timeline:
                    timeline.add(batch.times, mark(), self._paused_seconds - self._paused_before_window)
                self._n_batches += 1
                self._kept_bytes += _NUMBER_BYTES * (n_numbers + n_labels) + _BYTES_PER_BATCH
                progress(self._kept_bytes)
                rows_left -= n_rows
                if rows_left <= 0 or clock() - self._paused_seconds >= deadline:
                    return
            self._end_epoch()
            if window.one_epoch:
                return

    def _keep_resident(self, seconds_per_batch: float) -> None:
        """Copy the next few batches, cut to the window's mean size. The last is sampled in place of the window's last.

        A step has a cost for each batch besides that for each row. So on full batches alone, it would seem faster than
        it can be on an epoch that has short ones too.
        """
        sizes = self._counts[_COUNTS_PER_BATCH * self._window_start + 1 :: _COUNTS_PER_BATCH]
        n_rows = round(sum(sizes) / len(sizes))
        deadline = self._now() + _SECONDS_AFTER
        kept = []
        for _ in range(_BATCHES_AFTER):
            self._pull(Window(samples=1))
            assert self._latest is not None
            kept.append(resident_copy(self._latest, n_rows))
            is_costly = self._now() + seconds_per_batch > deadline or len(kept) * kept[-1].x.numel() > _MOST_KEPT_VALUES
            if is_costly and kept[-1].x.shape[0] == n_rows:
                break
        self._sample_latest()
        largest = max(batch.x.shape[0] for batch in kept)
        self.resident = [batch for batch in kept if batch.x.shape[0] == largest]

    def _look_past_window(self, seconds_per_batch: float) -> None:
        """Take a few more batches if they are cheap, to learn whether the epoch had ended and the next repeats it.

        One that was fetched ahead is always taken, since its bytes have been counted.
        """
        deadline = self._now() + _SECONDS_AFTER
        for _ in range(_BATCHES_AFTER):
            if not self._delivery.is_ahead and self._now() + seconds_per_batch > deadline:
                break
            self._pull(Window(samples=1))

    def _begin_epoch(self) -> Generator[Delivered]:
        if self._hooks.before_epoch:
            with self._off_the_clock():
                self._hooks.before_epoch()
        self._epoch += 1
        self._first_batch_of_epoch = self._n_batches
        return self._delivery.deliver(checked_epoch(self._epochs, self._epoch))

    def _end_epoch(self) -> None:
        """Note that the loader has given its epoch's last batch."""
        if self._n_batches == self._first_batch_of_epoch:
            raise Unsupported(
                "An epoch gave no batch. The rows are too few for batch_size with drop_last=true, "
                "or too few for this loader to share them between the ranks."
            )
        if self._epoch == 0:
            self._first_epoch_ended = self._now()
        self._finished_epochs.append(self._epoch)
        self._batches = None

    def _leave_epoch(self) -> None:
        """Abandon the current epoch, if there is one."""
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _sample_latest(self) -> None:
        """Keep some values of the latest batch for the audit."""
        batch = self._latest
        assert batch is not None
        n_numbers = self._counts[-1]
        rows = self._rows.latest(n_numbers)
        for name, tensor in (batch.extras | {"x": batch.x}).items():
            if tensor.ndim:
                self._kept_bytes += self._samples[name].add(tensor, rows)

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        stopped = self._now_synchronized()
        yield
        self._paused_seconds += self._now_synchronized() - stopped

    def _now(self) -> float:
        """The time, without the pauses."""
        return self._clock() - self._paused_seconds

    def _now_synchronized(self) -> float:
        """The time once the device has done all its work."""
        self._device.synchronize()
        return self._now()


def _for_step(batch: Delivered) -> Batch:
    return Batch(batch.x, batch.rows, batch.labels, batch.extras)


def _times(timeline: Timeline, seconds: float) -> dict[str, NDArray[np.float64]]:
    """The columns of a window whose clock has just stopped, after `seconds`. Its last batch lasts until then."""
    times = timeline.columns()
    times["ends"][-1] = max(times["ends"][-1], seconds)
    return times
