"""The one datapipe that TileDB-ML 0.10 needs for workers. torchdata used to register it, and no longer does."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe


class FlatMap(IterDataPipe[Any]):
    def __init__(self, pipe: Iterable[Any], function: Callable[[Any], Iterable[Any]]) -> None:
        self.pipe, self.function = pipe, function

    def __iter__(self) -> Iterator[Any]:
        for item in self.pipe:
            yield from self.function(item)


if "flatmap" not in IterDataPipe.functions:
    IterDataPipe.register_datapipe_as_function("flatmap", FlatMap)
