"""How much mixing a classifier needs, on real counts that are sorted by class. It writes docs/mixing-accuracy.svg.

The counts are PBMC 8k. They have no labels, so the classes are model-labelled: they are k-means clusters.
This needs the extra `scvi`.
"""

import itertools
import tempfile
from pathlib import Path

import anndata
import kaleido
import numpy as np
import pandas as pd
import torch
from harness import pbmc
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from torch import nn

from bench.direct import DirectLoader
from bench.metrics.shuffle import Permutation, mixing
from bench.report.plotting import axis, layout

N_GENES, N_CLASSES, HIDDEN_UNITS, N_EPOCHS, N_SEEDS = 2000, 12, 128, 3, 8
BATCH_SIZES = (64, 256)
# For so many batches in a buffer, the rows in a block. The first is a true permutation.
BLOCKS = {1: (1, 3, 8, 16, 64), 4: (12, 24, 32, 64, 256), 16: (24, 48, 96)}
ORDERS = [(block, batches) for batches, blocks in BLOCKS.items() for block in blocks]
THRESHOLDS = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)
FIGURE = Path(__file__).parents[1] / "docs/mixing-accuracy.svg"
MODELS = {
    "linear": lambda: nn.Linear(N_GENES, N_CLASSES),
    "MLP with batch norm": lambda: nn.Sequential(
        nn.Linear(N_GENES, HIDDEN_UNITS), nn.BatchNorm1d(HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, N_CLASSES)
    ),
}


def read_cells():
    """Log-normalised counts of the genes that vary most, and each cell's cluster."""
    counts = anndata.read_h5ad(pbmc(1) / "part0.h5ad").X.toarray()
    x = np.log1p(counts / counts.sum(axis=1, keepdims=True) * 10_000)
    x = x[:, np.argsort(x.var(axis=0))[-N_GENES:]]
    x -= x.mean(axis=0)
    return x, KMeans(N_CLASSES, n_init=10, random_state=0).fit_predict(PCA(30, random_state=0).fit_transform(x))


def train(make_model, loader, classes, held_out):
    """The mixing of the batches, and the accuracy in percent that they lead to."""
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    seen = []
    for _ in range(N_EPOCHS):
        for batch in loader:
            seen.append(batch.rows)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch.x), classes[batch.rows]).backward()
            optimizer.step()
    x, truth = held_out
    return mixing(seen, Permutation(len(classes))), 100 * (model.eval()(x).argmax(1) == truth).float().mean().item()


def all_runs(x, classes, path):
    for seed in range(N_SEEDS):
        held, kept = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) // 5])
        kept = kept[np.argsort(classes[kept], kind="stable")]
        anndata.AnnData(x[kept]).write_h5ad(path)
        held_out = torch.tensor(x[held]), torch.tensor(classes[held])
        for model, batch_size, (block, batches) in itertools.product(MODELS, BATCH_SIZES, ORDERS):
            torch.manual_seed(seed)
            sizes = {"block_size": block, "buffer_size": batches * batch_size}
            loader = DirectLoader(path, batch_size, seed=seed, drop_last=True, **sizes)
            mixed, accuracy = train(MODELS[model], loader, torch.tensor(classes[kept]).long(), held_out)
            series = f"{model}, batches of {batch_size}"
            yield {"series": series, "block": block, "batches": batches, "mixing": mixed, "accuracy": accuracy}


def draw(settings):
    traces = [
        {
            "name": series,
            "mode": "markers",
            "x": own["mixing"].round(3).tolist(),
            "y": own["accuracy"].round(2).tolist(),
            "error_y": {"array": own["error"].round(2).tolist(), "width": 0, "thickness": 1},
            "marker": {"symbol": symbol, "size": 8},
        }
        for (series, own), symbol in zip(settings.groupby("series"), ("circle", "square", "diamond", "x"), strict=True)
    ]
    figure = {"data": traces, "layout": layout(axis("mixing"), axis("Accuracy on held-out cells (%)"))}
    options = {"format": "svg", "width": 900, "height": 400}
    kaleido.write_fig_sync(figure, FIGURE, opts=options, kopts={"mathjax": False})


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = pd.DataFrame(all_runs(*read_cells(), Path(folder, "sorted.h5ad")))
    settings = runs.groupby(["series", "block", "batches"], as_index=False).agg(
        mixing=("mixing", "mean"), accuracy=("accuracy", "mean"), error=("accuracy", "sem")
    )
    settings["lost"] = settings.groupby("series")["accuracy"].transform("first") - settings["accuracy"]
    print(settings.sort_values(["series", "mixing"]).round(2).to_string(index=False))
    print("\nThe most points that any setting lost against a permutation, with at least this mixing:")
    worst = {least: settings[settings["mixing"] >= least].groupby("series")["lost"].max() for least in THRESHOLDS}
    print(pd.DataFrame(worst).round(1).to_string())
    draw(settings)


if __name__ == "__main__":
    main()
