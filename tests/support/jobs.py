"""Annotated files, random training jobs, and what anndata and pandas make of such a job in memory."""

from dataclasses import dataclass

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from support import dense
from support.formats import writable, write_as, write_elem

OBS_EXTRAS = ["obs/donor", "obs/age", "obs/depth"]
EXTRAS = [*OBS_EXTRAS, "obsm/X_pca", "layers/spliced", "total"]


def annotated(rng, n_obs, genes, layout):
    """Each file orders its categories anew. Some donors and ages are missing, and one row is of the kind `lone`."""
    x = (rng.integers(1, 300, (n_obs, len(genes))) * (rng.random((n_obs, len(genes))) < 0.4)).astype(np.float32)
    obs = {
        "donor": pd.Categorical(rng.choice(["a", "b", "c", None], n_obs), rng.permutation(["a", "b", "c"])),
        "kind": np.array(["lone", *rng.choice(["t", "nk"], n_obs - 1, p=[0.8, 0.2])], object),
        "age": np.where(rng.random(n_obs) < 0.1, np.nan, rng.random(n_obs)),
        "depth": rng.integers(3, size=n_obs),
    }
    adata = anndata.AnnData(
        layout(x), pd.DataFrame(obs, [f"c{row}" for row in range(n_obs)]), pd.DataFrame(index=genes)
    )
    adata.layers["spliced"], adata.obsm["X_pca"] = layout(x // 2), rng.normal(size=(n_obs, 3))
    return adata


def write_annotated(folder, name, kind, adata, chunk):
    """`X` is stored for the route of this kind, and the rest as anndata stores it."""
    path = write_as(folder, name, kind, adata.X, chunk)
    root = writable(path)
    for key in ("obs", "var"):
        write_elem(root, key, getattr(adata, key))
    write_elem(root, "obsm", dict(adata.obsm))
    write_elem(root, "layers", {"spliced": adata.layers["spliced"]})
    if path.suffix == ".h5ad":
        root.close()
    return path


def contents(batches):
    """Each batch to the bit, in a form that `==` compares."""

    def as_bytes(tensor):
        return str(tensor.dtype), str(tensor.layout), tensor.to_dense().numpy().tobytes()

    return [
        (batch.rows.tolist(), as_bytes(batch.x), {path: as_bytes(own) for path, own in (batch.extras or {}).items()})
        for batch in batches
    ]


@dataclass
class InMemory:
    """The files as one AnnData, cut to the genes, and the numbers of the selected rows."""

    adata: anndata.AnnData
    rows: np.ndarray

    @classmethod
    def of(cls, adatas, join=None, genes=None, where=None, rows=None):
        adata = anndata.concat(adatas, join=join or "inner", index_unique="-", fill_value=0)
        adata.obs["total"] = np.concatenate([dense(own.X).sum(axis=1) for own in adatas])
        keep = (
            np.ones(adata.n_obs, bool)
            if rows is None
            else np.isin(np.arange(adata.n_obs), np.arange(adata.n_obs)[rows])
        )
        for name, values in (where or {}).items():
            column = adata.obs[name]
            keep &= (
                column.isin([value for value in values if value is not None]) | (column.isna() & (None in values))
            ).to_numpy()
        return cls(adata if genes is None else adata[:, list(genes)].copy(), np.flatnonzero(keep))

    def check(self, rows, x, extras, genes, categories):
        """One batch must be these rows of the AnnData."""
        assert np.isin(rows, self.rows).all()
        columns = self.adata.var_names.get_indexer(genes)
        assert sorted(columns) == list(range(self.adata.n_vars))
        np.testing.assert_array_equal(x.to_dense(), dense(self.adata.X)[rows][:, columns])
        for path, tensor in extras.items():
            group, name = ("obs", path) if path == "total" else path.split("/")
            got, expected = tensor.to_dense().numpy(), getattr(self.adata, group)[name]
            if path in categories:
                assert got.dtype == np.int64
                assert [[*categories[path], None][code] for code in got] == self.values(name, rows)
            elif group == "obs":
                assert got.dtype == (np.int64 if expected.dtype.kind == "i" else np.float32)
                np.testing.assert_array_equal(got, expected.to_numpy()[rows].astype(got.dtype))
            else:
                expected = dense(expected)[rows].astype(np.float32)
                np.testing.assert_array_equal(got, expected[:, columns] if group == "layers" else expected)

    def values(self, name, rows):
        if isinstance(name, list):
            return list(zip(*(self.values(own, rows) for own in name), strict=True))
        return [None if pd.isna(value) else value for value in self.adata.obs[name].to_numpy()[rows]]


def random_job(folder, kind, seed, n_csc=0):
    """Random files of this kind, the arguments of a random job on them, and that job in memory. `n_csc` are CSC."""
    rng = np.random.default_rng([seed, *kind.encode()])
    pick = lambda *options: options[rng.integers(len(options))]  # noqa: E731
    some = lambda items: [items[index] for index in rng.permutation(len(items))[: rng.integers(1, len(items) + 1)]]  # noqa: E731
    layout, join = pick(sp.csr_matrix, sp.csr_matrix, np.asarray), pick(None, "inner", "outer")
    names = [f"g{index}" for index in range(pick(6, 130))]
    chunk = (pick(7, 64, 1001), pick(2, 5)) if len(names) < 100 else (pick(64, 1001), pick(45, 200))
    adatas = []
    for file in range(2):
        genes = names if join is None else list(rng.permutation([*names[:4], *some(names[4:])]))
        adatas.append(annotated(rng, pick(25, 40), genes, sp.csc_matrix if file < n_csc else layout))
    paths = [write_annotated(folder, f"{index}", kind, adata, chunk) for index, adata in enumerate(adatas)]
    n_obs, known = sum(map(len, adatas)), list(InMemory.of(adatas, join).adata.var_names)
    selection = {
        "join": join,
        "genes": pick(None, some(known), some(known)),
        "where": pick(None, {"donor": some(["a", "b", None])}, {"kind": ["t", "lone"], "depth": [0, 2]}),
        "rows": pick(None, None, rng.random(n_obs) < 0.8, rng.permutation(n_obs)[5:]),
    }
    sampling = {
        "balance": pick(None, None, None, "kind", "donor", ["kind", "depth"]),
        "weights": pick(None, None, rng.random(n_obs) * (rng.random(n_obs) < 0.8)),
        "group_by": pick(None, None, "kind", "donor", ["donor", "depth"]),
    }
    draws = sampling["balance"] is not None or sampling["weights"] is not None
    rest = {
        "extras": pick([], some(EXTRAS), EXTRAS),
        "shuffle": draws or pick(True, False),
        "batch_size": pick(3, 8),
        "block_size": pick(1, 4, None),
        "buffer_size": pick(1, 20, None),
        "threads": pick(1, 3),
        "dense": pick(True, False),
        "direct_io": pick(True, False),
        "in_memory": pick(None, False),
    }
    return paths, selection | sampling | rest, InMemory.of(adatas, **selection)
