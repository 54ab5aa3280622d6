"""The recipes of examples/ on real counts, against scVI in memory, `setup_annbatch` and cell-load.

python benchmarks/recipes.py [PART ...]    the parts: accuracy epoch pairs

The counts have no labels, so the cell types are model-labelled: they are k-means clusters. Drugs and lines are random.
"""

import contextlib
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pbmc
import scvi
from cell_load.data_modules import PerturbationDataModule
from enough_mixing import read_cells
from harness import ratio

from bench.direct import DirectLoader
from bench.direct.scvi import ScviDataModule

RECIPE = runpy.run_path(str(Path(__file__).parents[1] / "examples/perturbation.py"))
QUIET = {"enable_progress_bar": False, "logger": False}
SCVI_EPOCHS, SCANVI_EPOCHS, N_SEEDS, N_ROUNDS = 10, 5, 3, 5
N_PLATES, N_LINES, N_DRUGS, MOST_SECONDS = 4, 4, 7, 4


def real_cells():
    folder = pbmc.copies(1)
    return anndata.read_h5ad(folder / "part0.h5ad"), (folder / "genes.txt").read_text().split()


def from_files(genes):
    """The steps of scanvi.py. Returns its labels for new.h5ad, and the latents that SCVI gave before it was saved."""
    train, validation = DirectLoader("known.h5ad", 128, genes=genes, seed=scvi.settings.seed).split(0.9, 0.1)
    module = ScviDataModule(train, validation, batch_key="site")
    model = scvi.model.SCVI(registry=module.registry)
    model.train(datamodule=module, max_epochs=SCVI_EPOCHS, **QUIET)
    model.save("scvi", overwrite=True)
    latents = model.get_latent_representation(dataloader=module.inference_dataloader())
    module = ScviDataModule(train, validation, batch_key="site", labels_key="cluster", model_name="SCANVI")
    model = scvi.model.SCANVI.from_scvi_model(model, "Unknown", "cluster", registry=module.registry, datamodule=module)
    model.train(datamodule=module, max_epochs=SCANVI_EPOCHS, **QUIET)
    return model.predict(dataloader=module.inference_dataloader(DirectLoader("new.h5ad", genes=genes))), latents


def in_memory(known, new):
    scvi.model.SCVI.setup_anndata(known, batch_key="site")
    model = scvi.model.SCVI(known)
    model.train(max_epochs=SCVI_EPOCHS, **QUIET)
    model = scvi.model.SCANVI.from_scvi_model(model, "Unknown", "cluster")
    model.train(max_epochs=SCANVI_EPOCHS, **QUIET)
    return model.predict(new)


def accuracy():
    (adata, genes), rng = real_cells(), np.random.default_rng(0)
    adata.obs["cluster"] = pd.Categorical(read_cells()[1].astype(str))
    adata.obs["site"] = pd.Categorical(rng.choice(["a", "b"], adata.n_obs))
    is_new = rng.random(adata.n_obs) < 0.2
    adata[~is_new].copy().write_h5ad("known.h5ad", compression="gzip")
    adata[is_new].copy().write_h5ad("new.h5ad", compression="gzip")
    known, new = adata[~is_new, genes], adata[is_new, genes]
    for seed in range(N_SEEDS):
        scvi.settings.seed = seed
        labels, latents = from_files(genes)
        loaded = scvi.model.SCVI.load("scvi", known.copy()).get_latent_representation()
        ours, theirs = (np.mean(own == new.obs["cluster"]) for own in (labels, in_memory(known.copy(), new.copy())))
        print(
            f"seed {seed}: scANVI is right for {ours:.1%}, and in memory for {theirs:.1%}. "
            f"The loaded model's latents differ by at most {np.abs(loaded - latents).max():.1g}"
        )


def epoch():
    """Each has a model of its own, which trains for one more epoch in every round. The first round is not counted."""
    folder = pbmc.copies(6)
    paths, genes = sorted(map(str, folder.glob("*.h5ad"))), (folder / "genes.txt").read_text().split()
    makers = {
        "direct": lambda: ScviDataModule(DirectLoader(paths, 1024, genes=genes), batch_key="copy"),
        "setup_annbatch": lambda: scvi.model.SCVI.setup_annbatch(
            paths=paths, batch_key="copy", batch_size=1024, var_subset=genes, shuffle=True, preload_to_gpu=False
        ),
    }
    trainers, seconds = {}, {name: [] for name in makers}
    for name, make in makers.items():
        started, module = time.perf_counter(), make()
        trainers[name] = scvi.model.SCVI(registry=module.registry), module
        print(f"{name}: ready after {time.perf_counter() - started:.1f} s")
    for _ in range(1 + N_ROUNDS):
        for name, (model, module) in trainers.items():
            started = time.perf_counter()
            model.train(datamodule=module, max_epochs=1, **QUIET)
            seconds[name].append(time.perf_counter() - started)
    for name, (first, *later) in seconds.items():
        print(f"{name}: the first epoch took {first:.1f} s, and later ones {statistics.median(later):.1f} s")
    print("setup_annbatch's time over direct's:", ratio(seconds["setup_annbatch"][1:], seconds["direct"][1:]))


def write_screen():
    """Uncompressed plates, with the chosen genes also in obsm, which is where cell-load looks for them."""
    (adata, genes), rng = real_cells(), np.random.default_rng(0)
    adata.obsm["X_hvg"] = adata[:, genes].X.toarray()
    Path("screen").mkdir()
    values = {"cell_line": [f"line{n}" for n in range(N_LINES)], "drug": ["DMSO", *(f"d{n}" for n in range(N_DRUGS))]}
    for plate in range(N_PLATES):
        for name, own in (values | {"plate": [f"plate{plate}"]}).items():
            adata.obs[name] = pd.Categorical(rng.choice(own, adata.n_obs))
        adata.write_h5ad(f"screen/{plate}.h5ad")
    Path("screen.toml").write_text('[datasets]\nscreen = "screen"\n[training]\nscreen = "train"\n')
    return genes


def cell_load_pairs(**output):
    """Its own sampler pairs the same cells by the same rule as the recipe."""
    names = {"pert_col": "drug", "batch_col": "plate", "cell_type_key": "cell_line", "control_pert": "DMSO"}
    sizes = {"batch_size": 1, "cell_sentence_len": RECIPE["CELLS"], "num_workers": 2}
    rules = {"basal_mapping_strategy": "batch", "should_yield_control_cells": False, "is_log1p": False}
    module = PerturbationDataModule("screen.toml", **names, **sizes, **rules, **output)
    module.setup()
    loader = module.train_dataloader()
    return lambda: (len(batch["pert_cell_emb"]) for batch in loader)


def direct_pairs(**output):
    batches = RECIPE["paired_batches"](DirectLoader("screen").obs)
    loader = DirectLoader("screen", batches=batches, label="drug", extras=["total"], **output)
    return lambda: (len(batch.rows) // 2 for batch in loader)


def pairs_a_second(sizes):
    """Over an epoch, or as much of it as `MOST_SECONDS` allow."""
    started, n_pairs = time.perf_counter(), 0
    for size in sizes():
        n_pairs += size
        if (seconds := time.perf_counter() - started) > MOST_SECONDS:
            break
    return n_pairs / seconds


def pairs():
    genes = write_screen()
    theirs = {"all": cell_load_pairs(output_space="all"), "2,000": cell_load_pairs(embed_key="X_hvg")}
    ours = {
        ("all", "dense"): direct_pairs(dense=True),
        ("all", "sparse"): direct_pairs(),
        ("2,000", "dense"): direct_pairs(genes=genes, dense=True),
    }
    rounds = [{key: pairs_a_second(own) for key, own in (theirs | ours).items()} for _ in range(1 + N_ROUNDS)][1:]
    for width, layout in ours:
        mine, other = ([rates[key] for rates in rounds] for key in ((width, layout), width))
        medians = f"{statistics.median(mine):,.0f} and {statistics.median(other):,.0f} pairs a second"
        print(f"{width} genes, {layout}, over cell-load: {ratio(mine, other)}, {medians}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("accuracy", "epoch", "pairs"):
        with tempfile.TemporaryDirectory(dir=".") as scratch, contextlib.chdir(scratch):
            {"accuracy": accuracy, "epoch": epoch, "pairs": pairs}[part]()
