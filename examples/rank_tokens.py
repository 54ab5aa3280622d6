"""Train a small transformer on each cell's genes in the order of their expression.

    python rank_tokens.py 'atlas/*.h5ad' vocabulary.csv

The vocabulary has a column `gene`, in the order of the tokens. Its column `median` has each gene's median share of a
cell's counts, among the cells that have the gene, in any unit. Without that column, a sample of the cells gives them.
The tokens are made on the device from the sparse batch, which is never made dense. It writes transformer.pt.
"""

import itertools
import sys

import pandas as pd
import torch

from bench.direct import Atlas, DirectLoader

LAYER = None  # Where the raw counts are, if not in X: a layer's name, "raw", or a list such as ["raw", "X"].
GENE_KEY = None  # The column of var that names the genes, in those files whose index does not.
METADATA = None  # A CSV file with a row for each file, and further columns for obs.
SOURCE, SHARES = "tissue", {"blood": 0.75, "gut": 0.25}  # A column of obs, and the share of the draws for each value.
LENGTH, WIDTH, EPOCHS, BATCHES_FOR_MEDIANS = 32, 64, 2, 100


def shares(batch):
    """For each stored value: its row, its gene, and its share of the row's total over all its file's genes."""
    rows = torch.repeat_interleave(batch.x.crow_indices().diff().long())
    return rows, batch.x.col_indices().long(), batch.x.values() / batch.extras["total"][rows].clamp(min=1e-9)


def medians_in(loader):
    """Each gene's median share in the first batches, or 1 for a gene that none of their cells has."""
    _, genes, values = map(torch.cat, zip(*map(shares, itertools.islice(loader, BATCHES_FOR_MEDIANS)), strict=True))
    found = pd.Series(values[values > 0].cpu().numpy()).groupby(genes[values > 0].cpu().numpy()).median()
    return found.reindex(range(loader.shape[1]), fill_value=1)


def rank_tokens(batch, medians):
    """Each row's genes, counted from 1, beginning with the one that is furthest above its median. 0 pads."""
    rows, genes, values = shares(batch)
    order = (values / medians[genes]).argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    ranks = torch.arange(len(rows), device=rows.device) - batch.x.crow_indices()[rows]
    kept = (ranks < LENGTH) & (values[order] > 0)
    tokens = rows.new_zeros((len(batch.rows), LENGTH))
    tokens[rows[kept], ranks[kept]] = genes[order][kept] + 1
    return tokens


paths, vocabulary = sys.argv[1], pd.read_csv(sys.argv[2], dtype={"gene": str})
atlas = Atlas(paths, genes=vocabulary["gene"], join="outer", layer=LAYER, gene_key=GENE_KEY, metadata=METADATA)
print(atlas)

device = "cuda" if torch.cuda.is_available() else "cpu"
sources = atlas.obs[SOURCE]
weights = sum(share * sources.isin([name]) / max(1, sources.isin([name]).sum()) for name, share in SHARES.items())
loader = DirectLoader(atlas, 128, where={SOURCE: list(SHARES)}, weights=weights, extras=["total"], device=device)
n_genes = loader.shape[1]
medians = vocabulary["median"] if "median" in vocabulary else medians_in(loader.each_once())
medians = torch.tensor(medians.to_numpy("float32"), device=device)

mask_token = n_genes + 1
layer = torch.nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=2 * WIDTH, batch_first=True)
parts = {"gene": torch.nn.Embedding(n_genes + 2, WIDTH), "rank": torch.nn.Embedding(LENGTH, WIDTH), "encoder": layer}
model = torch.nn.ModuleDict(parts | {"head": torch.nn.Linear(WIDTH, n_genes + 1)}).to(device)
optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []

for _ in range(EPOCHS):
    for batch in loader:
        tokens = rank_tokens(batch, medians)
        hidden = (torch.rand(tokens.shape, device=device) < 0.15) & (tokens > 0)
        encoded = model.encoder(model.gene(tokens.masked_fill(hidden, mask_token)) + model.rank.weight)
        loss = torch.nn.functional.cross_entropy(model.head(encoded[hidden]), tokens[hidden])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

torch.save({"model": model.state_dict(), "genes": list(loader.var_names), "medians": medians}, "transformer.pt")
