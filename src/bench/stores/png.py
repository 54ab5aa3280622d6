"""One PNG file for each image, written by Pillow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.source import Source
from bench.config import Count
from bench.contracts import Stored
from bench.stores.base import Read, Store
from bench.stores.contents import pieces
from bench.system.console import Advance


@dataclass(frozen=True)
class Png(Store):
    compress_level: Annotated[Count, Field(le=9)] = 6

    format: ClassVar[str] = "png"
    requires: ClassVar[tuple[str, ...]] = ("pillow",)

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        if not source.images:
            raise InputError("store=png holds only images. Use dataset=images, or another store.")
        (folder / "images").mkdir()
        for rows in pieces(source):
            for row, pixels in zip(rows, source.take(rows).reshape(-1, *source.item_shape), strict=True):
                Image.fromarray(pixels).save(folder / "images" / f"{row}.png", compress_level=self.compress_level)
            advance(len(rows))
        return [folder / "images"]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        def decode(row: int) -> np.ndarray:
            with (stored.paths[0] / f"{row}.png").open("rb") as file:
                return np.asarray(Image.open(file))

        def read(start: int, stop: int) -> Batch:
            return Batch(np.stack([decode(row) for row in range(start, stop)]), np.arange(start, stop))

        yield read
