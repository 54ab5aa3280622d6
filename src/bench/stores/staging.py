"""Put a copy of a store where it is to be measured: on the node's own disk, or in a bucket."""

import json
import os
from dataclasses import replace
from pathlib import Path

from bench.cells.errors import InputError
from bench.cells.remote import locate, reaching
from bench.stores.prepare import Prepared
from bench.system.console import progress
from bench.writers.cache import Cache, copying
from bench.writers.copying import copy_all

_MANIFEST = "entry.json"


def staged(prepared: Prepared, stage_dir: str) -> Prepared:
    """Copy the store to `stage_dir` on this node, unless an earlier case has done so."""
    folder = os.path.expandvars(stage_dir)
    if "$" in folder:
        raise InputError(f"hardware.stage_dir={stage_dir} uses a variable that is not set on this node.")
    recipe = copying(f"staged-{prepared.name}", f"a copy of {prepared.name}", prepared.stored.paths)
    return _with_paths(prepared, Cache.at(folder).ensure(recipe).paths)


def uploaded(prepared: Prepared, url: str) -> Prepared:
    """Upload the store to a folder of its own below `url`, unless it is there already.

    The manifest is written last, and marks the copy as whole.
    """
    folder, originals = locate(url) / prepared.name, prepared.stored.paths
    with reaching(url):
        try:
            names = json.loads((folder / _MANIFEST).read_text())["paths"]
        except FileNotFoundError:
            names = []
            with progress(f"Uploading to {folder}", len(originals)) as advance:
                for copy in copy_all(originals, folder):
                    names.append(copy.name)
                    advance(1)
            (folder / _MANIFEST).write_text(json.dumps({"version": 1, "paths": names}))
    return _with_paths(prepared, tuple(folder / name for name in names))


def _with_paths(prepared: Prepared, paths: tuple[Path, ...]) -> Prepared:
    return replace(prepared, stored=replace(prepared.stored, paths=paths))
