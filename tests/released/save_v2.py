"""Have commit e875fd9 write v2: the stores that v1 lacks, and a result and loader states with training jobs.

With that commit's source unpacked in RELEASE:

    PYTHONPATH=RELEASE/src:tests python -m released.save_v2 RELEASE tests/released/v2

The release runs in a temporary folder, whose path and host name are then replaced.
"""

import json
import shutil
import sys
from itertools import islice
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.direct import DirectLoader
from released import (
    ONE_EPOCH,
    SAVED_DATA,
    contents_of,
    loader_for,
    read_json,
    rows_of,
    write_tall_chunks,
)
from released.save import hide_machine, pack, run, running

FILES = {"paths": "data/atlas/*.h5ad", "join": "inner"}
GENES, BLOOD = ["g7", "g2", "g5"], {"tissue": "blood"}
WEIGHTS = [1 + row % 4 for row in range(72)]
BLOCKS = {"block_size": 4, "buffer_size": 16}
EXTRAS = ["obs/donor", "obs/age", "obsm/X_pca", "layers/spliced"]
JOBS = {
    "genes": FILES | {"genes": GENES, "extras": EXTRAS},
    "outer_join": FILES | {"join": "outer"} | BLOCKS,
    "where": FILES | {"where": BLOOD} | BLOCKS,
    "rows_in_order": FILES | {"rows": list(range(70, 0, -2)), "shuffle": False},
    "balance": FILES | {"balance": "cell_type"},
    "weights": FILES | {"weights": WEIGHTS},
    "balance_and_weights": FILES | {"balance": "cell_type", "weights": WEIGHTS} | BLOCKS,
    "group_by": FILES | {"group_by": "donor"},
    "split": FILES | {"split": {"shares": [0.7, 0.3], "by": None}},
    "split_by_donor": FILES | {"balance": "cell_type", "split": {"shares": [0.7, 0.3], "by": "donor"}},
    "held_out": FILES
    | {"balance": "cell_type", "drop_last": True, "split": {"shares": [0.6, 0.4], "by": None, "part": 1}},
    "two_ranks": FILES | {"world_size": 2, "genes": GENES, "where": BLOOD, "balance": "cell_type"} | BLOCKS,
    "two_ranks_in_groups": FILES | {"world_size": 2, "group_by": "tissue", "drop_last": True},
    "zarr_compact": {"paths": "data/atlas.zarr", "genes": GENES, "where": BLOOD, "extras": EXTRAS},
}


def write_atlas():
    """Three files of 24 cells. The last has one gene more."""
    rng = np.random.default_rng(0)
    Path("data/atlas").mkdir(parents=True)
    for index, n_vars in enumerate([8, 8, 9]):
        obs = pd.DataFrame(
            {
                "cell_type": rng.choice(["B", "NK", "T"], 24, p=[0.2, 0.1, 0.7]),
                "tissue": rng.choice(["blood", "lung"], 24, p=[0.7, 0.3]),
                "donor": np.repeat([f"d{2 * index}", f"d{2 * index + 1}"], 12),
                "age": rng.integers(20, 80, 24),
            },
            index=[f"c{index}_{row}" for row in range(24)],
        )
        x, spliced = (sp.csr_matrix(rng.poisson(0.8, (24, n_vars)).astype(np.float32)) for _ in range(2))
        pca = (rng.integers(-8, 8, (24, 2)) / 4).astype(np.float32)
        adata = anndata.AnnData(x, obs, layers={"spliced": spliced}, obsm={"X_pca": pca})
        adata.var_names = [f"g{gene}" for gene in range(n_vars)]
        adata.write_h5ad(f"data/atlas/{index}.h5ad")


def save_atlas(version):
    write_atlas()
    files = ["dataset=files", "dataset.path=data/atlas", "dataset.join=inner", "data_dir=unused"]
    kept = ["store.layers=[spliced]", "store.obsm=[X_pca]"]
    run("prepare", *files, "store=zarr_compact", "store.path=data/atlas.zarr", *kept)
    pack(Path("data"), version / "atlas.tar.gz")


def save_states(version):
    """For each job, a state from the middle of epoch 1, and what each rank gave from there on without a break."""
    lines = []
    for name, job in JOBS.items():
        arguments, ranks = {"batch_size": 6, "seed": 3, "label": "cell_type", **job}, []
        for rank in range(job.get("world_size", 1)):
            loader = loader_for(arguments, rank)
            loader.set_epoch(1)
            batches = iter(loader)
            assert contents_of(islice(batches, len(loader) // 2))
            state, rest = loader.state_dict(), contents_of(batches)
            loader.set_epoch(2)
            ranks.append({"state": state, "rest_of_epoch": rest, "next_epoch": contents_of(loader)})
        lines.append(f"{json.dumps(name)}: {json.dumps({'arguments': arguments, 'ranks': ranks})}")
    (version / "job-states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def save_tall_chunks(version):
    """A state on dense files whose chunks are taller than the buffer's blocks would be. It is saved within a buffer."""
    write_tall_chunks()
    loader = DirectLoader("tall", 50, buffer_size=700)
    batches = iter(loader)
    assert rows_of(islice(batches, 15))
    saved = {"state": loader.state_dict(), "rest_of_epoch": rows_of(batches), "next_epoch": rows_of(loader)}
    (version / "tall-chunks-state.json").write_text(json.dumps(saved) + "\n")


def save_stores(version):
    run("prepare", *SAVED_DATA[:-1], "store=arrow,cell_load,homeobox,parquet,zarr_compact", "data_dir=stores")
    pack(Path("stores"), version / "stores.tar.gz")


def save_campaign(version):
    """One case with a training job, in which a model takes a step on each batch."""
    job = ["genes=5", "balance=cell_line", "extras=[obs/cell_line]", "workload.model=mlp", "batch_size=8"]
    run(*SAVED_DATA[:-1], *ONE_EPOCH, *job, "loader=direct", "hardware=cpu", "data_dir=stores", "hydra.sweep.dir=out")
    folder = version / "campaign" / "0"
    shutil.copytree("out/0", folder, ignore=shutil.ignore_patterns("*.log", "*.lock", "hydra.yaml"))
    hide_machine(folder, read_json(folder / "result.json")["host"])


def main(release, version):
    with running(release):
        version.mkdir()
        save_atlas(version)
        save_states(version)
        save_tall_chunks(version)
        save_stores(version)
        save_campaign(version)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
