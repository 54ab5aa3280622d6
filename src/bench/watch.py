"""`bench.watch`: how long a training script waits for its own loader. It needs only the standard library."""

import functools
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from bench.cells.errors import with_package

BUSY_WAIT_SHARE = 0.05  # A model that waits no more than this counts as kept busy.

Mark: TypeAlias = Any  # A moment: seconds on the host, and an event on a GPU.
Count: TypeAlias = Callable[[Any], int]

_MOST_FIELDS = 16
# Python looks for these on the class, and so does Lightning when it decides whether to save a loader's state.
_FOUND_ON_THE_CLASS = ("__len__", "__getitem__", "state_dict", "load_state_dict")


class Tally:
    """The sums for one pass over a loader, by the host's clock."""

    def __init__(self) -> None:
        self.samples = 0
        self.seconds = 0.0
        self.wait_seconds = 0.0

    def mark(self) -> Mark:
        return time.perf_counter()

    def add(self, asked: Mark, given: Mark, used: Mark, samples: int) -> None:
        """Note a batch, with the moments at which the loop asked for it, was given it, and had used it."""
        self.samples += samples
        self.seconds += used - asked
        self.wait_seconds += given - asked

    def settle(self) -> None:
        """Bring the sums up to date."""


class CudaTally(Tally):
    """The same by a GPU's clock.

    A GPU reaches a mark only once it has done the work that was queued before. So the time from `asked` to `given`
    is only that part of the wait in which it had nothing left to do.
    """

    def __init__(self, cuda: Any, gpu: int) -> None:
        super().__init__()
        self._cuda = cuda
        self._stream = cuda.current_stream(gpu)
        self._unread: deque[tuple[Mark, Mark, Mark, int]] = deque()
        self._spare: list[Mark] = []

    def mark(self) -> Mark:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True, blocking=True)
        event.record(self._stream)
        return event

    def add(self, asked: Mark, given: Mark, used: Mark, samples: int) -> None:
        while self._unread and self._unread[0][2].query():
            self._read_oldest()
        self._unread.append((asked, given, used, samples))

    def settle(self) -> None:
        if self._unread:
            self._unread[-1][2].synchronize()
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        asked, given, used, samples = self._unread.popleft()
        super().add(0, asked.elapsed_time(given) / 1000, asked.elapsed_time(used) / 1000, samples)
        self._spare += asked, given  # `used` is still the next batch's `asked`.


def start_tally() -> Tally:
    """A tally for the GPU on which this process holds the most memory, or for the host if it holds none.

    The current GPU would not do: a script may use "cuda:1" without making it current, and an event would then open a
    context on GPU 0.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return Tally()
    held = [torch.cuda.memory_allocated(gpu) for gpu in range(torch.cuda.device_count())]
    return CudaTally(torch.cuda, held.index(max(held))) if any(held) else Tally()


def watch(loader: Iterable[Any], count: Count | None = None) -> Any:
    """Return a stand-in for `loader` that gives the same batches, and prints after each epoch how long they took.

    Its `summary()` returns the latest epoch's figures. `count` gives the number of samples in a batch. By default that
    is the length of the first array in it.
    """
    watcher = _Watcher(count or _SampleCounter(getattr(loader, "batch_size", None)))
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(loader, torch_data.DataLoader):
        return _watched_data_loader(type(loader), vars(loader), watcher)
    return _watched_iterable(loader, watcher)


class _Watcher:
    """Times each pass, and keeps the latest that got past its first batch."""

    def __init__(self, count: Count) -> None:
        self._count = count
        self._epochs = 0
        self._latest: Tally | None = None
        self._batch_size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watcher, (self._count,)  # CUDA's events cannot go to another process.

    def start_pass(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """`start` is called at once, as `iter` would. It may start workers, which is waiting too."""
        tally = start_tally()
        asked = tally.mark()
        batches = start()
        tally.add(asked, tally.mark(), tally.mark(), samples=0)
        return self._timed(batches, tally)

    def _timed(self, batches: Iterator[Any], tally: Tally) -> Iterator[Any]:
        epoch = 0
        asked = tally.mark()
        try:
            for batch in batches:
                given = tally.mark()
                samples = self._count(batch)
                yield batch
                del batch  # Or it would stay in memory while the next is made.
                used = tally.mark()
                tally.add(asked, given, used, samples)
                asked = used
                if not epoch:
                    epoch = self._epochs = self._epochs + 1
                    self._latest, self._batch_size = tally, samples
            tally.add(asked, tally.mark(), tally.mark(), samples=0)
        except GeneratorExit:
            pass  # The loop was left, as Lightning always does. Nothing tells when its last batch was used.
        if epoch:
            sys.stderr.write(f"{_line(epoch, _figures(tally), self._batch_size)}\n")

    def summary(self) -> dict[str, float]:
        if self._latest is None:
            raise ValueError("No batch has been timed yet. Loop over what `bench.watch` returned, and then ask again.")
        return _figures(self._latest)


def _watched_iterable(loader: Any, watcher: _Watcher) -> Any:
    """An object that passes everything but iteration on to `loader`."""

    class Watched:
        def __iter__(self) -> Iterator[Any]:
            return watcher.start_pass(lambda: iter(loader))

        def summary(self) -> dict[str, float]:
            return watcher.summary()

        def __getattr__(self, name: str) -> Any:
            return getattr(loader, name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(loader, name, value)

        def __reduce__(self) -> tuple[Any, ...]:
            return _watched_iterable, (loader, watcher)

    for name in _FOUND_ON_THE_CLASS:
        if hasattr(loader, name):
            setattr(Watched, name, staticmethod(getattr(loader, name)))
    if isinstance(loader, Iterator):  # A script may step through it with `next`.
        only_pass = functools.cache(lambda: watcher.start_pass(lambda: loader))
        Watched.__next__ = lambda _: next(only_pass())  # type: ignore[attr-defined]
    return Watched()


def _watched_data_loader(loader_class: type, attributes: dict[str, Any], watcher: _Watcher) -> Any:
    """An instance of a subclass that shares the loader's attributes.

    Lightning and Accelerate share out the rows between ranks only for a real DataLoader. Any other stand-in would
    give each rank all of them. Lightning builds a new loader of the same class for that, which is then watched too.
    """

    class Watched(loader_class):  # type: ignore[misc]
        def __iter__(self) -> Iterator[Any]:
            return watcher.start_pass(super().__iter__)

        def summary(self) -> dict[str, float]:
            return watcher.summary()

        def __reduce__(self) -> tuple[Any, ...]:
            return _watched_data_loader, (loader_class, vars(self), watcher)

        @property
        def _is_accelerate_prepared(self) -> bool:
            """Accelerate 1.16 asks this before it builds a loader of its own class in place of this one."""
            if not (prepared := bool(vars(self).get("_is_accelerate_prepared"))):
                warnings.warn(
                    "Accelerate replaces this loader, so nothing is timed. "
                    "Write bench.watch(accelerator.prepare(loader)).",
                    stacklevel=2,
                )
            return prepared

    watched: Any = object.__new__(Watched)
    object.__setattr__(watched, "__dict__", attributes)
    return watched


class _SampleCounter:
    """Takes a list for a batch's fields, such as [x, y], until one is as long as a batch or too long for fields."""

    def __init__(self, batch_size: object) -> None:
        self._batch_size = batch_size
        self._lists_are_samples = False

    def __call__(self, batch: Any) -> int:
        if type(batch) in (list, tuple):
            self._lists_are_samples |= len(batch) > _MOST_FIELDS or len(batch) == self._batch_size
            rows = None if self._lists_are_samples else _rows_of_first_array(batch)
            return len(batch) if rows is None else rows
        rows = _rows_of_first_array(batch if hasattr(batch, "shape") else _fields_of(batch))
        return 1 if rows is None else rows


def _fields_of(batch: Any) -> Any:
    if isinstance(batch, Mapping | list | tuple):
        return batch
    return getattr(batch, "__dict__", None) or [getattr(batch, name, None) for name in getattr(batch, "__slots__", ())]


def _rows_of_first_array(fields: Any) -> int | None:
    if shape := getattr(fields, "shape", None):
        return int(shape[0])
    if isinstance(fields, Mapping | list | tuple):
        for field in fields.values() if isinstance(fields, Mapping) else fields:
            if (rows := _rows_of_first_array(field)) is not None:
                return rows
    return None


def _figures(tally: Tally) -> dict[str, float]:
    tally.settle()
    # CUDA's clock ticks about once in a microsecond, so it may not move at all for a loop that does nothing.
    work_seconds = max(tally.seconds - tally.wait_seconds, 1e-6)
    seconds = work_seconds + tally.wait_seconds
    return {
        "samples": tally.samples,
        "seconds": seconds,
        "samples_per_sec": tally.samples / seconds,
        "wait_share": tally.wait_seconds / seconds,
        "most_speedup": seconds / work_seconds,
    }


def _line(epoch: int, figures: dict[str, float], batch_size: int) -> str:
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    settings = f"dataset=files dataset.path=YOUR_FILES batch_size={batch_size} workload.model={_script()}.make_step"
    if figures["wait_share"] > BUSY_WAIT_SHARE:
        advice = f"To find one: bench {settings} loader=direct,annbatch,scdataset -m"
    else:
        advice = f"To see whether fewer CPUs would do: bench tune {settings} loader=direct"
    return (
        f"Epoch {epoch}{f', rank {rank}' if rank else ''}: {figures['samples_per_sec']:,.0f} samples/s, "
        f"{figures['wait_share']:.0%} of the time waiting for data. "
        f"A faster loader could make it up to {figures['most_speedup']:,.2f} times as fast. {with_package(advice)}"
    )


def _script() -> str:
    """The name under which the running script can be imported, or a stand-in for a notebook."""
    name = Path(getattr(sys.modules["__main__"], "__file__", "")).stem
    return name if name.isidentifier() and name != "__main__" else "train"
