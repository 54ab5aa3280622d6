"""From files on disk to an scVI model that others can load."""

import re
import runpy
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.direct import DirectLoader, InputError
from support import ROOT, counts, need_module, write
from support.atlas import write_atlas

scvi = need_module("scvi")
ScviDataModule = need_module("bench.direct.scvi").ScviDataModule
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

QUIET = {"max_epochs": 1, "enable_progress_bar": False}
SCANVI = {"labels_key": "kind", "unlabeled_category": "?", "model_name": "SCANVI"}


@pytest.fixture
def cells():
    """Two files with their counts in a layer, and 641 cells: one more than five batches."""
    for seed, n_obs in enumerate((320, 321)):
        rng, x = np.random.default_rng(seed), sp.csr_matrix(counts(n_obs, 30, seed))
        obs = {"site": rng.integers(3, size=n_obs), "dose": rng.choice(np.float32([0.1, 2]), n_obs)}
        obs |= {
            "age": rng.random(n_obs),
            "kind": pd.Categorical(rng.choice(["?", "b", "a"], n_obs), rng.permutation(["?", "b", "a"])),
        }
        write(f"{seed}.h5ad", x.log1p(), layers={"counts": x}, **obs)
    return anndata.concat([anndata.read_h5ad(f"{seed}.h5ad") for seed in range(2)], index_unique="-")


def loader(**job):
    return DirectLoader("*.h5ad", 128, layer="counts", **job)


def assert_loads_without_this_package(model, module, cells):
    latents = model.get_latent_representation(dataloader=module.inference_dataloader())
    model.save("model", datamodule=module)
    assert not re.search(rb"bench\.(direct|cells)", Path("model/model.pt").read_bytes())
    np.testing.assert_allclose(type(model).load("model", cells.copy()).get_latent_representation(), latents, atol=1e-4)
    query = cells[:50].copy()
    query.obs["site"] = 7
    assert type(model).load_query_data(query, "model").summary_stats.n_batch == 4


@pytest.mark.parametrize("job", [{}, {"balance": "kind", "group_by": ["site", "kind"]}])
def test_a_saved_model_gives_the_same_latents_on_an_anndata(cells, job):
    keys = {"categorical_covariate_keys": ["dose", "kind"], "continuous_covariate_keys": ["age"]}
    module = ScviDataModule(loader(**job), batch_key="site", **keys)
    model = scvi.model.SCVI(registry=module.registry, encode_covariates=True)
    model.train(datamodule=module, **QUIET)
    assert_loads_without_this_package(model, module, cells)


def test_a_model_without_a_registry_is_saved_too(cells):
    module = ScviDataModule(*loader(extras=["obs/site"]).split(0.8, 0.2), batch_key="site")
    model = scvi.model.SCVI()
    model.train(datamodule=module, check_val_every_n_epoch=1, **QUIET)
    assert_loads_without_this_package(model, module, cells)


@pytest.mark.parametrize("kinds", [["a", "b"], ["a", "b", "?"]])
def test_scanvi_gets_labelled_cells_in_each_step_and_is_saved(cells, kinds):
    module = ScviDataModule(*loader(where={"kind": kinds}).split(0.8, 0.2), batch_key="site", **SCANVI)
    model = scvi.model.SCANVI(registry=module.registry, datamodule=module, encode_covariates=True)
    model.train(datamodule=module, check_val_every_n_epoch=1, **QUIET)
    assert {"train_classification_loss", "validation_accuracy"} <= model.history.keys()
    kept = cells[cells.obs["kind"].isin(kinds)]
    assert_loads_without_this_package(model, module, kept)
    codes = np.concatenate([batch["labels"][:, 0] for batch in module.inference_dataloader()])
    assert module.labels[codes].tolist() == kept.obs["kind"].tolist()


def test_a_model_that_does_not_fit_its_module_stops_before_it_trains(cells):
    plain, labelled = ScviDataModule(loader(), batch_key="site"), ScviDataModule(loader(), batch_key="site", **SCANVI)
    other = ScviDataModule(loader(where={"site": [0, 2]}), batch_key="site")
    for model, module, words in (
        (scvi.model.SCANVI(registry=labelled.registry, datamodule=labelled), plain, 'model_name="SCANVI"'),
        (scvi.model.SCANVI(registry=labelled.registry), labelled, "datamodule=module"),
        (scvi.model.SCVI(registry=plain.registry), other, "other genes or categories"),
    ):
        with pytest.raises(InputError, match=words):
            model.train(datamodule=module, **QUIET)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"batch_key": "sit"}, "Did you mean site"),
        ({"batch_key": "gap"}, "Some cells have no gap"),
        ({"continuous_covariate_keys": ["gap"]}, "Some cells have no gap"),
        ({"continuous_covariate_keys": ["site"]}, "site holds text"),
        ({"model_name": "SCANVI"}, "Pass labels_key"),
        (SCANVI | {"labels_key": "site", "unlabeled_category": "a"}, "No cell has a label"),
    ],
)
def test_a_wrong_key_gets_a_clear_error(keys, words):
    with pytest.raises(InputError, match=words):
        ScviDataModule(DirectLoader(write("a.h5ad", counts(2), site=["a", "a"], gap=[1, np.nan])), **keys)


def test_the_documented_model_reaches_the_validation_loss_of_training_in_memory():
    atlas, scvi.settings.seed = write_atlas(), 0
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL)
    Path("train.py").write_text(next(block for block in blocks if "ScviDataModule" in block))
    names = runpy.run_path("train.py")
    from_disk = names["model"].history["elbo_validation"].to_numpy(float).ravel()
    train, held_out = names["train"].rows, names["validation"].rows

    scvi.model.SCVI.setup_anndata(atlas, batch_key="site", categorical_covariate_keys=["tissue"])
    model = scvi.model.SCVI(atlas)
    split = {"external_indexing": [train, held_out, np.array([], int)]}
    model.train(max_epochs=len(from_disk), check_val_every_n_epoch=1, datasplitter_kwargs=split)
    in_memory = model.history["elbo_validation"].to_numpy(float).ravel()
    assert in_memory[-1] < 0.9 * in_memory[0]  # So a model that learns nothing would not pass.
    assert from_disk[-1] == pytest.approx(in_memory[-1], rel=0.02)


@pytest.mark.parametrize("layer", [None, "counts"])
def test_logarithms_in_place_of_counts_get_a_warning_as_they_do_in_memory(cells, layer, recwarn):
    module = ScviDataModule(DirectLoader("*.h5ad", 128, layer=layer))
    scvi.model.SCVI(registry=module.registry).train(datamodule=module, **QUIET)
    assert any("look like logarithms" in str(warning.message) for warning in recwarn) == (layer is None)


@pytest.fixture
def trained(cells):
    keys = {"batch_key": "site", "labels_key": "kind", "categorical_covariate_keys": ["dose"]}
    module = ScviDataModule(loader(), **keys)
    model = scvi.model.SCVI(registry=module.registry)
    model.train(datamodule=module, **QUIET)
    return model, module


def test_expression_is_what_scvi_gives_in_memory(cells, trained):
    model, module = trained
    model.save("model")
    in_memory, atlas = scvi.model.SCVI.load("model", cells.copy()), loader().atlas
    for mask in (cells.obs["site"] == 0, cells.obs["site"] > 0):  # The second must not be answered from the first.
        found = []
        for own, adata in ((model, module.to_anndata(atlas[mask.to_numpy()])), (in_memory, cells[mask].copy())):
            scvi.settings.seed = 0
            expression = own.get_normalized_expression(adata, transform_batch=1, gene_list=["g3", "g7"])
            found.append((expression, own.differential_expression(adata, groupby="kind", silent=True)))
        (expression, differences), (expected, expected_differences) = found
        assert expression.shape == (mask.sum(), 2)
        np.testing.assert_allclose(expression, expected, rtol=1e-4)
        for table in (differences, expected_differences):
            table.set_index("group1", append=True, inplace=True)
        columns = ["raw_mean1", "raw_mean2"]
        np.testing.assert_allclose(differences.loc[expected_differences.index, columns], expected_differences[columns])


def test_what_scvi_would_get_wrong_from_a_loader_is_an_error(trained):
    model, module = trained
    write("new/a.h5ad", sp.csr_matrix(counts(90, 30)), site=0, dose=np.float32(2), kind=["a", "b", "NEW"] * 30)
    new = DirectLoader("new")
    cells = module.inference_dataloader(new)
    assert model.get_normalized_expression(dataloader=cells).shape == (90, 30)
    for dropped in ({"transform_batch": 1}, {"gene_list": ["g1"]}):
        with pytest.raises(InputError, match=rf"would ignore {next(iter(dropped))}.*module\.to_anndata"):
            model.get_normalized_expression(dataloader=cells, **dropped)
    with pytest.raises(InputError, match=r"module\.to_anndata"):
        model.differential_expression(dataloader=cells, groupby="kind")
    with pytest.raises(ValueError, match="NEW"):
        model.differential_expression(module.to_anndata(new.atlas), groupby="kind")
