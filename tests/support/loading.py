"""Drive an adapter in this process, so that a test can compare all of an epoch with a truth of its own."""

import os

import numpy as np
from hydra.utils import instantiate
from omegaconf import OmegaConf

from bench import Request
from bench.campaign.composer import open_composer
from bench.delivery.choose import open_delivery
from bench.plan.case import absent_libraries
from bench.stores.prepare import Data
from support import EVERY_LOADER, HAS_DEEPLAKE, ROOT


def loader_named(name, **settings):
    return instantiate(OmegaConf.load(ROOT / "conf" / "loader" / f"{name}.yaml"), **settings)


# CI must have every library. Elsewhere, the tests leave out the loaders that are not installed.
LOADERS = [
    name
    for name in EVERY_LOADER
    if (HAS_DEEPLAKE or name != "deeplake")
    and (os.environ.get("CI") or not absent_libraries(loader_named(name).requires, None))
]


def built(group, name, **settings):
    with open_composer() as composer:
        return instantiate(composer.group_config(group, name), **settings)


def loaders_for(x, turn=None):
    """Those that read AnnData. With a `turn`, also a third of those that need a slow store of their own.

    SLAF loses empty rows, its converter and SCDL's fail on too few values, and homeobox keeps only counts.
    """
    unable = {"slaf": not x.any(axis=1).all() or np.count_nonzero(x) < 2, "scdl": not x.any()}
    unable["homeobox"] = (x != np.floor(np.abs(x.astype(float)))).any()
    loaders = [loader_named(name) for name in LOADERS if not unable.get(name)]
    plain = [loader for loader in loaders if {"h5ad", "zarr"} & {*loader.formats}]
    return plain + ([] if turn is None else [loader for loader in loaders if loader not in plain][turn % 3 :: 3])


def auto_store(loader, dataset):
    outline = dataset.outline()
    own = outline.formats + outline.atlas_formats * loader.opens_atlas
    return built("store", next((name for name in loader.formats if name in own), loader.formats[0]))


def one_epoch(loader, dataset, store, cache, **request):
    """The matrix and the labels as text, both put back in the source's order."""
    stored = Data(dataset, store, cache, opens_atlas=loader.opens_atlas).prepare().stored
    request = Request(**{"batch_size": 16, **request})
    loader = loader.resolve(stored, request)
    with loader.open(stored, request) as epochs:
        delivered = open_delivery("cpu", "dense").deliver(epochs(0))
        batches = [(batch.x.numpy().copy(), batch.rows, batch.given_labels) for batch in delivered]
    x, rows, labels = zip(*batches, strict=True)
    order = np.argsort(np.concatenate(rows))
    assert np.concatenate(rows)[order].tolist() == list(range(stored.shape[0]))
    names = [[*stored.categories, None][code] for code in np.concatenate(labels)[order]] if stored.label else None
    return np.concatenate(x)[order], names
