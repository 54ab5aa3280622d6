"""A loader that has numba compile a function each time that it is opened."""

from dataclasses import dataclass
from pathlib import Path

from bench.loaders.anndata_backed import AnndataBacked


@dataclass(frozen=True)
class Compiling(AnndataBacked):
    preload = ("numba",)

    def open(self, stored, request):
        import numba

        numba.njit(lambda: 1)()
        with Path("opened").open("a") as log:
            log.write(".")
        return super().open(stored, request)
