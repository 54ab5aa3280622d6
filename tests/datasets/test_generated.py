import anndata
import numpy as np

from bench.datasets.generated import Generated
from bench.writers.cache import Cache


def paths(dataset, cache):
    return [part.path for part in dataset.source(cache).parts]


def test_counts_look_like_real_ones(cache):
    adata = anndata.concat([anndata.read_h5ad(path) for path in paths(Generated(2000, 62_710, n_files=3), cache)])
    per_row, per_gene = adata.X.getnnz(axis=1), np.sort(adata.X.getnnz(axis=0))
    assert 1300 < per_row.mean() < 1500
    assert np.percentile(per_row, 95) > 2 * np.percentile(per_row, 5)
    assert per_gene[-6271:].sum() > 0.5 * per_gene.sum()
    assert (adata.X.data == 1).mean() > 0.6
    assert adata.X.has_canonical_format
    assert adata.obs["plate"].is_monotonic_increasing
    assert (adata.obs["plate"].nunique(), adata.obs_names.is_unique) == (3, True)
    assert adata.obs["cell_line"].nunique() > 30


def test_the_same_seed_gives_the_same_bytes(tmp_path):
    def content(folder, seed):
        return [path.read_bytes() for path in paths(Generated(300, 50, seed=seed), Cache(tmp_path / folder))]

    assert content("a", 0) == content("b", 0) != content("a", 1)
