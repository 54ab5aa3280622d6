"""What a release stored opens whole.

Each folder holds what one release wrote: save.py made v1, save_v2.py v2, and save_v3.py v3. save_stores.py added to the
last two. Their data is never edited.
"""

import hashlib
import json
import lzma
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anndata
import h5py
import numpy as np
import scipy.sparse as sp

from bench.direct import DirectLoader

V1, V2, V3 = (Path(__file__).parent / name for name in ("v1", "v2", "v3"))

HOME = "/home/me/project"  # In the saved files, it stands for the folder in which the release ran.
OF_SPEED = re.compile("samples_per_sec|us_per_sample|_share|epoch_hours")  # These are worked out anew from the trials.
DATABASE = "sqlite:///mlflow.db"
# The dataset in data.tar.gz, and one pass over it.
SAVED_DATA = ["dataset=tiny", "dataset.n_obs=60", "dataset.n_vars=20", "dataset.n_files=2", "data_dir=data"]
ONE_EPOCH = ["n_samples=-1", "repeats=1", "workload.warmup_seconds=0"]
_BRIEF = [*SAVED_DATA, "hardware=cpu", "workload.warmup_seconds=0", "loader=direct,anndata_backed", "-m"]
V3_COMMANDS = {
    name: [*_BRIEF, *own, f"hydra.sweep.dir={name}"]
    for name, own in {
        "campaign": ["batch_size=8", "max_seconds=0.2", "genes=genes.txt", "workload.model=mlp"],
        "untrusted": ["batch_size=8", "n_samples=8", "page_cache=out_of_core"],
        "unfinished": ["batch_size=8", "max_seconds=1"],
    }.items()
}
FILES_HOME = "/tmp/loaderbench-release"  # Where the stores below were made. Each has its dataset, format and settings.
_ALIKE, _TYPES, _GENES = ({"path": f"data/{name}", "label": "dose"} for name in ("alike", "types", "genes"))
STORES_OF_FILES = {
    "plain": (_ALIKE, "zarr_compact", {"layers": ("spliced",)}),
    "raw": (_ALIKE | {"layer": "raw"}, "zarr_compact", {}),
    "raw_as_h5ad": (_ALIKE | {"layer": "raw"}, "h5ad", {}),
    "raw_with_layer": (_ALIKE | {"layer": "raw"}, "zarr_compact", {"layers": ("spliced",)}),
    "label_types": (_TYPES, "zarr_compact", {}),
    "label_types_as_zarr": (_TYPES, "zarr", {}),
    "inner_join": (_GENES | {"join": "inner"}, "h5ad_compact", {}),
    "outer_join": (_GENES | {"join": "outer"}, "zarr_compact", {"layers": ("spliced",)}),
}
WRONG_IN_V2 = ["raw_with_layer", "label_types", "label_types_as_zarr"]


def read_json(path):
    return json.loads(path.read_text())


def unpack(archive):
    shutil.unpack_archive(archive, "data", filter="data")


def restore(version):
    """Make the working folder the one in which the release ran, with its campaigns, data and MLflow database."""
    unpack(version / "data.tar.gz")
    for name in ("campaign", "unfinished", "mine"):
        shutil.copytree(version / name, name)
    for file in Path("mine").glob("*.py"):  # The changelog's step for loaders of one's own.
        file.write_text(re.sub(r"(?m)^(class \w+):", r"\1(__import__('bench').Loader):", file.read_text()))
    plain, opened = Path("mine/plain.py"), "yield Opened(batches, Chosen(route='plainly'))"  # And for conditions.json.
    plain.write_text("from bench import Chosen, Opened\n" + plain.read_text().replace("yield batches", opened))
    replace_in_files(Path("unfinished"), HOME, str(Path.cwd()))
    Path("mlflow.db").write_bytes(lzma.decompress((version / "mlflow.db.xz").read_bytes()))
    replace_in_database("mlflow.db", HOME, str(Path.cwd()))


def replace_in_files(folder, old, new):
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".yaml", ".log"):
            file.write_text(file.read_text().replace(old, new))


def replace_in_database(path, old, new):
    columns = {"experiments": "artifact_location", "runs": "artifact_uri", "params": "value", "tags": "value"}
    with closing(sqlite3.connect(path)) as database, database:
        for table, column in columns.items():
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, new))


def write_tall_chunks():
    """Two dense files, in which each row holds its number."""
    Path("tall").mkdir()
    for name, rows in ("a", np.arange(800)), ("b", np.arange(800, 1500)):
        x = np.tile(rows[:, None], 4).astype(np.float32)
        anndata.AnnData(shape=x.shape).write_h5ad(f"tall/{name}.h5ad")
        with h5py.File(f"tall/{name}.h5ad", "r+") as file:
            anndata.io.write_elem(file, "X", x, dataset_kwargs={"compression": "gzip", "chunks": (333, 2)})


def loaders_of_v3():
    """On gzip files, whose blocks follow their chunks, also beside CSC, and with batches of the caller's own."""
    x = sp.csr_matrix(np.arange(1, 1 + 40_000 * 2, dtype=np.float32).reshape(40_000, 2))
    anndata.AnnData(x).write_h5ad("gzip.h5ad")
    with h5py.File("gzip.h5ad", "r+") as file:
        anndata.io.write_elem(file, "X", x, dataset_kwargs={"compression": "gzip", "chunks": (51,)})
    uneven = x.multiply(np.arange(80_000).reshape(-1, 2) % 30_000 < 20_000).tocsc()
    uneven.eliminate_zeros()
    anndata.AnnData(uneven).write_h5ad("csc.h5ad")
    return {
        "csc_beside_gzip": DirectLoader(["gzip.h5ad", "csc.h5ad"], 256, in_memory=False),
        "blocks_follow_chunks": DirectLoader("gzip.h5ad", 256, in_memory=False),
        "listed_batches": DirectLoader("gzip.h5ad", batches=[[5, 1], [7], [2, 9, 4], [8, 0]]),
        "batches_by_epoch": DirectLoader("gzip.h5ad", batches=lambda epoch: [[epoch, row] for row in range(10, 15)]),
    }


def digest_of(batches):
    return hashlib.sha256(repr(rows_of(batches)).encode()).hexdigest()


def rows_of(batches):
    return [batch.rows.tolist() for batch in batches]


def contents_of(batches):
    return [
        {
            "rows": batch.rows.tolist(),
            "x": batch.x.to_dense().tolist(),
            "labels": batch.labels.tolist(),
            "extras": {path: values.to_dense().tolist() for path, values in (batch.extras or {}).items()},
        }
        for batch in batches
    ]


def loader_for(arguments, rank):
    """The loader with these arguments. With `split` among them, the part that it names, or the first."""
    loader = DirectLoader(**{name: value for name, value in arguments.items() if name != "split"}, rank=rank)
    split = arguments.get("split")
    return loader.split(*split["shares"], by=split["by"])[split.get("part", 0)] if split else loader
