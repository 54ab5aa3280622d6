"""Train a small transformer on each cell's genes in the order of their expression.

    python rank_tokens.py 'atlas/*.h5ad'

The tokens are made on the device from the sparse batch, which is never made dense. It writes transformer.pt.
"""

import sys

import torch

from bench.direct import DirectLoader

GENES = None  # A list of names. None is all. A cell's total counts the others too.
LENGTH, WIDTH, EPOCHS = 32, 64, 2


def shares(batch):
    """For each stored value: its row, its gene, and its share of the row's total."""
    rows = torch.repeat_interleave(batch.x.crow_indices().diff().long())
    return rows, batch.x.col_indices().long(), batch.x.values() / batch.extras["total"][rows].clamp(min=1e-9)


def rank_tokens(batch, usual):
    """Each row's genes, counted from 1, beginning with the one that is furthest above its usual share. 0 pads."""
    rows, genes, values = shares(batch)
    order = (values / usual[genes]).argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    ranks = torch.arange(len(rows), device=rows.device) - batch.x.crow_indices()[rows]
    kept = (ranks < LENGTH) & (values[order] > 0)
    tokens = rows.new_zeros((len(batch.rows), LENGTH))
    tokens[rows[kept], ranks[kept]] = genes[order][kept] + 1
    return tokens


device = "cuda" if torch.cuda.is_available() else "cpu"
loader = DirectLoader(sys.argv[1], batch_size=128, genes=GENES, extras=["total"], device=device)
n_genes = loader.shape[1]

sums, counts = torch.zeros((2, n_genes), device=device)
for batch in loader:
    _, genes, values = shares(batch)
    sums.index_add_(0, genes, values)
    counts.index_add_(0, genes, (values > 0).float())
usual = (sums / counts).nan_to_num(1)  # A gene's mean share, among the cells that have it.

mask_token = n_genes + 1
layer = torch.nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=2 * WIDTH, batch_first=True)
parts = {"gene": torch.nn.Embedding(n_genes + 2, WIDTH), "rank": torch.nn.Embedding(LENGTH, WIDTH), "encoder": layer}
model = torch.nn.ModuleDict(parts | {"head": torch.nn.Linear(WIDTH, n_genes + 1)}).to(device)
optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []

for _ in range(EPOCHS):
    for batch in loader:
        tokens = rank_tokens(batch, usual)
        hidden = (torch.rand(tokens.shape, device=device) < 0.15) & (tokens > 0)
        encoded = model.encoder(model.gene(tokens.masked_fill(hidden, mask_token)) + model.rank.weight)
        loss = torch.nn.functional.cross_entropy(model.head(encoded[hidden]), tokens[hidden])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

torch.save({"model": model.state_dict(), "genes": list(loader.var_names), "usual": usual}, "transformer.pt")
