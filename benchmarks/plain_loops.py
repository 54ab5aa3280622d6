"""Each library as its own documentation drives it, with no harness.

Each function takes a store's paths, and returns one that runs an epoch and yields the size of each batch.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import h5py
import numpy as np
import scipy.sparse as sp
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

BATCH, LABEL = 1024, "cell_line"
TWO_WORKERS = {"num_workers": 2, "persistent_workers": True}


def random_batches(n_obs):
    return np.split(np.random.permutation(n_obs), range(BATCH, n_obs, BATCH))


def annbatch(paths):
    import zarr
    from annbatch import DatasetCollection, Loader

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})

    def load(group):
        return anndata.AnnData(anndata.io.sparse_dataset(group["X"]), anndata.io.read_elem(group["obs"])[[LABEL]])

    loader = Loader(
        batch_size=BATCH, chunk_size=256, preload_nchunks=64, shuffle=True, preload_to_gpu=False, to="torch"
    )
    loader.use_collection(DatasetCollection(paths[0].rpartition("/")[0], mode="r"), load_adata=load)
    return lambda: (batch["X"].shape[0] for batch in loader)


def scdataset(paths):
    """With the quickest fetch that anndata offers: a boolean mask."""
    from scdataset import BlockShuffling, scDataset

    files = [h5py.File(path) for path in paths]
    matrices = [anndata.io.sparse_dataset(file["X"]) for file in files]
    labels = np.concatenate([file["obs"][LABEL]["codes"][...] for file in files])
    bounds = np.cumsum([matrix.shape[0] for matrix in matrices])

    def fetch(collection, rows):
        mask = np.zeros(bounds[-1], bool)
        mask[rows] = True
        pieces = [x[wanted] for x, wanted in zip(matrices, np.split(mask, bounds[:-1]), strict=True)]
        return sp.vstack(pieces), labels[rows]

    def pick(fetched, rows):
        x = fetched[0][rows]
        return torch.sparse_csr_tensor(x.indptr, x.indices, x.data, x.shape), fetched[1][rows]

    dataset = scDataset(labels, BlockShuffling(16), BATCH, fetch_factor=16, fetch_callback=fetch, batch_callback=pick)
    loader = DataLoader(dataset, batch_size=None, prefetch_factor=17, **TWO_WORKERS)
    return lambda: (x.shape[0] for x, _ in loader)


def mapped_collection(paths):
    from lamindb.core import MappedCollection

    mapped = MappedCollection(paths, obs_keys=LABEL, parallel=True)
    loader = DataLoader(mapped, BATCH, shuffle=True, worker_init_fn=mapped.torch_worker_init_fn, **TWO_WORKERS)
    return lambda: (len(batch["X"]) for batch in loader)


def anndata_backed(paths):
    files = [anndata.read_h5ad(path, backed="r") for path in paths]
    offsets = np.cumsum([0] + [file.n_obs for file in files])

    def epoch():
        for rows in random_batches(offsets[-1]):
            items = [
                np.sort(rows[(rows >= start) & (rows < start + f.n_obs)]) - start
                for f, start in zip(files, offsets, strict=False)
            ]
            yield sp.vstack([file.X[index] for file, index in zip(files, items, strict=True)]).shape[0]

    return epoch


def direct(paths):
    from bench.direct import DirectLoader

    loader = DirectLoader(paths, BATCH, label=LABEL)
    return lambda: (batch.x.shape[0] for batch in loader)


def cellstream(paths):
    import cellstream

    archive, pool = cellstream.open(paths[0]), ThreadPoolExecutor(2)
    n_obs = len(np.load(paths[1])[f"code_{LABEL}"])

    def gather(rows):
        return archive.gather_rows(np.sort(rows), 1, np.float32)

    return lambda: (x.shape[0] for x in pool.map(gather, random_batches(n_obs)))


def scvi(paths):
    from scvi.data import AnnDataManager, fields
    from scvi.dataloaders import AnnDataLoader

    adata = anndata.concat([anndata.read_h5ad(path) for path in paths])
    manager = AnnDataManager([fields.LayerField("X", None), fields.CategoricalObsField("labels", LABEL)])
    manager.register_fields(adata)
    loader = AnnDataLoader(manager, batch_size=BATCH, shuffle=True, load_sparse_tensor=True)
    return lambda: (batch["X"].shape[0] for batch in loader)


def memory(paths):
    adata = anndata.concat([anndata.read_h5ad(path) for path in paths])
    tensors = torch.from_numpy(adata.X.toarray()), torch.tensor(adata.obs[LABEL].cat.codes.to_numpy())
    dataset = torch.utils.data.TensorDataset(*tensors)
    loader = DataLoader(dataset, batch_size=None, sampler=BatchSampler(RandomSampler(dataset), BATCH, False))
    return lambda: (len(x) for x, _ in loader)


def scdl(paths):
    from bionemo.scdl.io.single_cell_memmap_dataset import SingleCellMemMapDataset
    from bionemo.scdl.util.torch_dataloader_utils import collate_sparse_matrix_batch

    dataset = SingleCellMemMapDataset(paths[0])
    loader = DataLoader(dataset, BATCH, shuffle=True, collate_fn=collate_sparse_matrix_batch, **TWO_WORKERS)
    return lambda: (x.shape[0] for x in loader)


def slaf(paths):
    """Its batches are tables with a record for each value. It would wait 80 s after the last, so rows are counted."""
    from slaf import SLAFArray
    from slaf.ml.dataloaders import SLAFDataLoader

    array = SLAFArray(paths[0])
    array.wait_for_metadata()

    def epoch():
        rows_left = array.shape[0]
        for batch in SLAFDataLoader(array, batch_size=BATCH, raw_mode=True, verbose=False):
            yield len(batch["cell_ids"])
            if (rows_left := rows_left - len(batch["cell_ids"])) <= 0:
                return

    return epoch


def soma(paths):
    import tiledbsoma
    from tiledbsoma_ml import ExperimentDataset, experiment_dataloader

    query = tiledbsoma.Experiment.open(paths[0]).axis_query("RNA")
    options = {"obs_column_names": [f"code_{LABEL}"], "batch_size": BATCH, "shuffle": True, "return_sparse_X": True}
    dataset = ExperimentDataset(query, layer_name="data", **options)
    loader = experiment_dataloader(dataset)
    return lambda: (x.shape[0] for x, _ in loader)


def tiledb_ml(paths):
    import tiledb
    from tiledb.ml.readers.pytorch import PyTorchTileDBDataLoader
    from tiledb.ml.readers.types import ArrayParams, TensorKind

    import bench.loaders.flatmap  # noqa: F401 (TileDB-ML needs this datapipe, which torch no longer has)

    ctx = tiledb.Ctx({"sm.mem.total_budget": 256 * 2**20, "py.init_buffer_bytes": 32 * 2**20})
    x, y = (tiledb.open(path, ctx=ctx) for path in paths)
    arrays = ArrayParams(x, tensor_kind=TensorKind.SPARSE_CSR), ArrayParams(y, fields=("c0",))
    loader = PyTorchTileDBDataLoader(*arrays, shuffle_buffer_size=16_384, batch_size=BATCH)
    return lambda: (x.shape[0] for x, _ in loader)


def deeplake(paths):
    """Rows differ in length, so torch's own collate function would refuse them."""
    import deeplake

    def collate(items):
        return [np.concatenate([item[name] for item in items]) for name in ("x", "x_indices")], [
            item["obs0"] for item in items
        ]

    loader = DataLoader(deeplake.open_read_only(paths[0]).pytorch(), BATCH, shuffle=True, collate_fn=collate)
    return lambda: (len(labels) for _, labels in loader)


def hf_datasets(paths):
    import datasets

    def collate(cells):
        lists = [torch.cat([cell[name] for cell in cells]) for name in ("genes", "expressions")]
        return lists, [cell[LABEL] for cell in cells]

    dataset = datasets.concatenate_datasets([datasets.Dataset.from_file(path) for path in paths])
    dataset = dataset.with_format("torch", columns=["genes", "expressions", LABEL])
    loader = DataLoader(dataset, BATCH, shuffle=True, collate_fn=collate, **TWO_WORKERS)
    return lambda: (len(labels) for _, labels in loader)


def homeobox(paths):
    import zarr
    from homeobox import RaggedAtlas
    from homeobox.dataloader import make_loader

    zarr.config.reset()  # It does not use zarrs.
    dataset = (
        RaggedAtlas.checkout_latest(paths[0])
        .query()
        .to_unimodal_dataset("gene_expression", mode="iterable", batch_size=BATCH, io_batch_size=65_536, shuffle=True)
    )
    loader = make_loader(dataset)
    return lambda: map(len, loader)


def cell_load(paths):
    """Sets of one cell make a plain shuffle."""
    from cell_load.data_modules import PerturbationDataModule

    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text(f'[datasets]\ncells = "{paths[0]}"\n[training]\ncells = "train"\n')
        columns = dict.fromkeys(("pert_col", "batch_col", "cell_type_key", "control_pert"), "control")
        sizes = {"batch_size": BATCH, "cell_sentence_len": 1, "num_workers": 2}
        module = PerturbationDataModule(
            str(config), output_space="all", use_consecutive_loading=True, **columns, **sizes
        )
    module.setup()
    loader = module.train_dataloader()
    return lambda: (len(batch["pert_cell_emb"]) for batch in loader)
