"""RGB images, generated or from a folder. They are decoded once, into an .h5ad that is the truth for the audit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from PIL import Image

from bench.cells.atlas import Atlas
from bench.cells.errors import InputError, one_line
from bench.cells.file_search import in_order
from bench.cells.listing import content_digest, digest, files_under, stamp
from bench.cells.matrix import Block
from bench.cells.source import LEAST_ROW_BYTES, Source
from bench.config import Count, Duration, Positive
from bench.datasets.base import Dataset, Outline
from bench.system.console import Advance
from bench.writers.anndata import Content, write_h5ad
from bench.writers.cache import Cache, Recipe

_VERSION = 1  # Raise it when the same settings would give other rows.
_DEFAULT_N_OBS = 5000
_CLASSES = 10
_PATCHES_ACROSS = 6
_GRAIN_LEVELS = 8
_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class Images(Dataset):
    """Square images of `size` pixels: those below `path`, labelled by their folder, or else generated ones."""

    path: str | None = None
    size: Positive = 64
    n_obs: Positive | None = None
    seed: Count = 0
    label: Literal["kind"] | None = "kind"
    default_seconds: Duration = 30

    def outline(self) -> Outline:
        files = self._files()
        n_obs = len(files) or self.n_obs or _DEFAULT_N_OBS
        width = 3 * self.size**2
        kind = f"images of {Path(self.path).name}" if self.path else "generated images"
        return Outline(
            description=f"{n_obs:,} {kind} at {self.size} px",
            fingerprint=digest(_VERSION, n_obs, self.size, stamp(files) if files else self.seed),
            content=content_digest(files, self.size) if files else None,
            can_grow=not files,
            shape=(n_obs, width),
            n_files=len(files) or 1,
            sparse=False,
            row_bytes=max(LEAST_ROW_BYTES, width),
            formats=("h5ad",),
            label=self.label,
            columns=("kind",),
            item_shape=(self.size, self.size, 3),
            images=True,
        )

    def recipe(self) -> Recipe:
        outline = self.outline()
        n_obs = outline.shape[0]
        size = n_obs * outline.row_bytes
        return Recipe(f"images-{outline.fingerprint}", outline.description, size, n_obs, self._write)

    def source(self, cache: Cache) -> Source:
        paths = cache.ensure(self.recipe()).paths
        source = Atlas(paths).with_label(self.label)
        source.item_shape = (self.size, self.size, 3)
        source.images = True
        return source

    def _files(self) -> list[Path]:
        """The image files to use, in natural order. The list is empty if the images are generated."""
        if self.path is None:
            return []
        found = files_under([Path(self.path).expanduser().resolve()])
        files = in_order([file for file in found if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")])
        if len(files) < (self.n_obs or 1):
            raise InputError(
                f"dataset.path={self.path} holds {len(files)} images ({', '.join(_SUFFIXES)}), which is too few."
            )
        return files[: self.n_obs]

    def _write(self, folder: Path, advance: Advance) -> list[Path]:
        files = self._files()
        n_obs, width = self.outline().shape
        rng = np.random.default_rng(self.seed)

        def blocks() -> Iterator[Block]:
            for index in range(n_obs):
                pixels = self._decode(files[index]) if files else self._draw(rng)
                yield pixels.reshape(1, width)
                advance(1)

        if files:
            kinds = [file.parent.name for file in files]
        else:
            kinds = [str(kind) for kind in rng.integers(_CLASSES, size=n_obs)]
        columns = {"kind": pd.Categorical(kinds, pd.Index(sorted(set(kinds)), dtype=object))}
        genes = [str(index) for index in range(width)]
        path = folder / "pixels.h5ad"
        write_h5ad(path, Content(blocks(), np.arange(n_obs), columns, genes, np.dtype(np.uint8), values_per_row=None))
        return [path]

    def _decode(self, file: Path) -> Block:
        try:
            with Image.open(file) as image:
                return np.asarray(image.convert("RGB").resize((self.size, self.size)))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(
                f"Cannot read the image {file} ({one_line(error)}). Replace it, or move it away."
            ) from None

    def _draw(self, rng: np.random.Generator) -> Block:
        """Smooth patches with a little grain, which compress about as photographs do."""
        colours = rng.integers(256 - _GRAIN_LEVELS, size=(_PATCHES_ACROSS, _PATCHES_ACROSS, 3), dtype=np.uint8)
        smooth = np.asarray(Image.fromarray(colours).resize((self.size, self.size), Image.Resampling.BILINEAR))
        return smooth + rng.integers(_GRAIN_LEVELS, size=smooth.shape, dtype=np.uint8)
