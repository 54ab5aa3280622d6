"""Learn what each drug does, from perturbed cells and controls of the same cell line and plate.

    python perturbation.py 'screen/*.h5ad'

It writes effects.csv: each drug's effect on each gene's log expression. Set the names below to those of your obs.
"""

import sys

import numpy as np
import pandas as pd
import torch

from bench.direct import DirectLoader

DRUG, CONTROL, MATCHED_BY = "drug", "DMSO", ["cell_line", "plate"]
LAYER = None  # Where the raw counts are, if not in X: a layer's name, or "raw".
GENES = None  # A list of names, such as 2,000 highly variable genes. None is all that the files share.
CELLS, EPOCHS = 128, 10


def paired_batches(obs):
    """A function from the epoch to batches of one drug each: perturbed cells, and then a control for each."""
    is_control = (obs[DRUG] == CONTROL).to_numpy(bool, na_value=False)
    if not is_control.any():
        sys.exit(f"No cell has {DRUG}={CONTROL}. Set CONTROL to one of {obs[DRUG].unique().tolist()[:50]}.")
    sets = []
    for group, rows in obs.groupby(MATCHED_BY, observed=True).indices.items():
        controls, treated = rows[is_control[rows]], rows[~is_control[rows]]
        if len(controls):
            drugs = obs[DRUG].iloc[treated]
            sets += [(treated[own], controls) for own in drugs.groupby(drugs.to_numpy()).indices.values()]
        else:
            print(f"{group} has no controls, so its {len(treated):,} cells are left out.")

    def batches(epoch):
        rng, listed = np.random.default_rng(epoch), []  # Every rank, and a resumed run, must get the same list.
        for cells, controls in sets:
            for own in np.split(rng.permutation(cells), range(CELLS, len(cells), CELLS)):
                listed.append(np.concatenate([own, rng.choice(controls, len(own))]))
        return [listed[index] for index in rng.permutation(len(listed))]

    return batches


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # An outer join would make a gene that a plate did not measure look as if no drug changed it there.
    files = {"paths": sys.argv[1], "layer": LAYER, "genes": GENES, "join": "inner", "label": DRUG}
    cells = DirectLoader(**files, group_by=MATCHED_BY, dense=True, in_memory=False)
    x = next(iter(cells)).x
    if x.frac().any() and x.max() < 20:
        sys.exit("These values look like logarithms. Set LAYER to where the raw counts are.")
    loader = DirectLoader(**files, batches=paired_batches(cells.obs), extras=["total"], dense=True, device=device)
    effects = torch.zeros((len(loader.categories), loader.shape[1]), device=device, requires_grad=True)
    optimizer, seen = torch.optim.SGD([effects], lr=0.5), torch.zeros(len(effects), device=device)

    for _ in range(EPOCHS):
        for batch in loader:
            perturbed, controls = (1e4 * batch.x / batch.extras["total"][:, None].clamp(min=1)).log1p().chunk(2)
            drug = batch.labels[0]
            seen[drug] += len(perturbed)  # Smaller and smaller steps make the effect a mean over all its cells.
            loss = (controls + effects[drug] - perturbed).square().sum() / seen[drug]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    table = pd.DataFrame(effects.numpy(force=True), list(loader.categories), loader.var_names)
    table[seen.numpy(force=True) > 0].to_csv("effects.csv")
