"""Values and genes are matched by what they are, however each file stores them."""

import re

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

from bench.cells import obsm
from bench.direct import DirectLoader, InputError
from support import SEEDS, counts, dense, save, write


def cells(n_obs=600, seed=0, **columns):
    """Each column's values are repeated."""
    obs = pd.DataFrame(index=[f"s{seed}c{row}" for row in range(n_obs)])
    for name, values in columns.items():
        obs[name] = pd.Series(values).iloc[np.arange(n_obs) % len(values)].array
    return anndata.AnnData(
        sp.csr_matrix(counts(n_obs, 30, seed)), obs, pd.DataFrame(index=[f"g{gene}" for gene in range(30)])
    )


def whole(paths, **job):
    """The loader, and all its rows as one batch."""
    loader = DirectLoader(paths, 10_000, shuffle=False, dense=True, **job)
    return loader, next(iter(loader))


def compact(path, cache, layer=None, join=None, **settings):
    from bench.datasets.files import Files
    from bench.stores.prepare import Data
    from bench.stores.zarr_compact import ZarrCompact

    return Data(Files(path, layer=layer, join=join), ZarrCompact(**settings), cache).prepare().stored.paths[0]


def test_one_value_in_two_types():
    dose, day = np.array([0.1, 0.5, 0.05]), [0.0, 1.0, 2.5]
    paths = [
        save(cells(dose=dose.astype("f4"), day=day, treated=[True, False], note=[np.nan, 1.5])),
        save(cells(seed=1, dose=dose, day=day, treated=[1, 0], note=["x", "y"]), "b.h5ad"),
    ]
    assert DirectLoader(paths, where={"dose": 0.1}).shape[0] == 400
    assert DirectLoader(paths, label="dose").categories == ("0.05", "0.1", "0.5")
    for treated in (True, 1, 1.0, "True", "true", "1"):
        assert DirectLoader(paths, where={"treated": treated}).shape[0] == 600
    assert whole(paths, label="day", categories=[2.5, 1.0, 0.0])[1].labels.tolist() == [2, 1, 0] * 400
    loader, batch = whole(paths, label="note")
    assert loader.obs["note"].isna().tolist() == (batch.labels == -1).tolist() == [True, False] * 300 + [False] * 600
    assert sorted(loader.obs["dose"].unique()) == [0.05, 0.1, 0.5]


def test_categories_that_a_release_spelled_in_full_still_match():
    path = save(cells(2, dose=np.float32([0.1, 0.5])))
    assert whole(path, label="dose", categories=["0.5", "0.10000000149011612"])[1].labels.tolist() == [1, 0]


def test_texts_that_look_like_one_number_stay_apart():
    paths = [save(cells(3, name=["1", "1.1", "1_1"])), save(cells(3, 1, name=["1.0", "1.10", "11"]), "b.h5ad")]
    assert len(DirectLoader(paths, label="name").categories) == 6
    for row, name in enumerate(["1", "1.1", "1_1", "1.0", "1.10", "11"]):
        assert DirectLoader(paths, where={"name": name}).rows.tolist() == [row]
    with pytest.raises(InputError, match=re.escape("No row has '1.10'")):
        DirectLoader(paths[0], where={"name": "1.10"})


def test_nullable_columns():
    date, doublet = pd.array([20240101, 20240103, None], "Int64"), pd.array([True, False, None], "boolean")
    path = save(cells(date=date, doublet=doublet))
    np.testing.assert_array_equal(
        whole(path, extras="obs/date")[1].extras["obs/date"][:3], [20240101, 20240103, np.nan]
    )
    for value, first in ((True, 0), (False, 1), (None, 2), (pd.NA, 2)):
        assert DirectLoader(path, where={"doublet": value}).rows.tolist() == list(range(first, 600, 3))
    assert DirectLoader(path, where={"date": 20240103}).shape[0] == 200


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0.1, 1 / 3], torch.float32),
        ([1700000000.5, 0], torch.float64),
        ([1e-60, 1], torch.float64),
        ([2**60 + 1], torch.int64),
    ],
)
def test_a_number_comes_in_a_type_that_holds_it(values, dtype):
    got = whole(save(cells(len(values), n=values)), extras="obs/n")[1].extras["obs/n"]
    assert torch.equal(got, torch.tensor(values, dtype=dtype))
    assert got.dtype == dtype


@pytest.mark.parametrize("values", [pd.array([2**60 + 1, None], "Int64"), np.uint64([2**63 + 1, 1])])
def test_a_number_that_no_tensor_holds_is_refused(values):
    with pytest.raises(InputError, match=f"n has {values[0]}, which .* cannot hold"):
        DirectLoader(save(cells(2, n=values)), extras="obs/n")


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_obsm_is_float32_unless_that_would_round_it(layout, dtype):
    adata, dates = cells(20), (20240101 + np.arange(40).reshape(20, 2)).astype(dtype)
    for name, values in {"dates": dates, "days": dates % 100}.items():
        adata.obsm[name] = (
            pd.DataFrame(values, adata.obs_names, ["a", "b"]) if layout is pd.DataFrame else layout(values)
        )
    extras = whole(save(adata), extras=["obsm/dates", "obsm/days"])[1].extras
    assert (extras["obsm/dates"].tolist(), extras["obsm/days"].dtype) == (dates.tolist(), torch.float32)


def test_a_long_number_in_obsm_that_the_sample_missed_is_refused(monkeypatch):
    monkeypatch.setattr(obsm, "_SAMPLE_VALUES", 0)
    adata = cells()
    adata.obsm["at"] = np.where(np.arange(600) == 599, 20240101, 0)[:, None]
    with pytest.raises(InputError, match="obsm/at have numbers up to 20240101"):
        whole(save(adata), extras="obsm/at")


def test_extras_take_the_codes_of_another_loader():
    train = DirectLoader(save(cells(donor=list("ab"), age=[1], site=["x"])), extras=["obs/donor", "obs/site"])
    path = save(cells(donor=pd.Categorical(list("bc"))), "b.h5ad")
    loader, batch = whole(path, extras="obs/donor", extra_categories=train.extra_categories)
    assert (batch.extras["obs/donor"][:2].tolist(), loader.extra_categories) == ([1, -1], {"obs/donor": ("a", "b")})
    for key in ("donor", "obs/donr"):
        with pytest.raises(InputError, match="such as obs/donor"):
            DirectLoader(path, extras="obs/donor", extra_categories={key: ["a"]})


def test_a_layer_is_cut_by_its_own_genes_and_not_by_those_of_raw(cache):
    adata = cells()
    adata.layers["counts"], adata.raw = adata.X.copy(), adata.copy()
    x = dense(adata.X)
    path, job = save(adata[:, ::-1].copy()), {"layer": "raw", "extras": ["layers/counts"]}
    assert np.array_equal(whole(path, **job)[1].extras["layers/counts"], x)
    assert np.array_equal(whole(path, **job, genes=["g3", "g1"])[1].extras["layers/counts"], x[:, [3, 1]])
    stored = anndata.read_zarr(compact(path, cache, layer="raw", layers=("counts",)))
    assert np.array_equal(dense(stored.layers["counts"]), x[stored.obs["source_row"]])

    path = save(adata[:, [3, 1, 2]].copy(), "b.h5ad")
    assert np.array_equal(whole(path, **job, genes=["g1", "g3"])[1].extras["layers/counts"], x[:, [1, 3]])
    with pytest.raises(InputError, match="lacks genes that raw has: 'g0', 'g4'"):
        DirectLoader(path, **job)
    with pytest.raises(InputError, match="lacks genes that raw has"):
        compact(path, cache, layer="raw", layers=("counts",))


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_a_store_of_joined_files_keeps_the_columns_of_var(cache, join):
    paths = []
    for seed, genes in enumerate((slice(20), slice(None, 9, -1))):
        adata = cells(9, seed)
        adata.var["symbol"] = adata.var_names.str.upper().to_numpy(object)
        adata.var[f"only_{seed}"] = np.arange(30)
        paths.append(save(adata[:, genes].copy(), f"{seed}.h5ad"))
    var = anndata.read_zarr(compact(tuple(paths), cache, join=join)).var
    assert list(var["symbol"]) == list(var.index.str.upper())
    assert var["only_1"].dropna().to_dict() == {f"g{gene}": gene for gene in range(10, 20 if join == "inner" else 30)}


def test_proteins_in_a_data_frame_are_aligned_by_name():
    frames = []
    for seed, names in enumerate((["CD3", "CD4", "CD8"], ["CD8", "CD4", "CD3"], ["CD4"])):
        adata = cells(seed=seed)
        frames.append(pd.DataFrame(np.random.default_rng(seed).poisson(9, (600, len(names))), adata.obs_names, names))
        adata.obsm["protein"] = frames[-1]
        save(adata, f"{seed}.h5ad")
    for n_files, join in ((2, None), (3, "inner"), (3, "outer")):
        loader = DirectLoader([f"{seed}.h5ad" for seed in range(n_files)], extras="obsm/protein", join=join)
        expected, batch = pd.concat(frames[:n_files], join=join or "inner"), next(iter(loader))
        assert loader.extra_columns == {"obsm/protein": tuple(expected.columns)}
        np.testing.assert_array_equal(batch.extras["obsm/protein"], expected.to_numpy()[batch.rows])
    with pytest.raises(InputError, match="Only some files have CD3 in obsm/protein"):
        DirectLoader(".", extras="obsm/protein")


@pytest.mark.parametrize("code", [-(2**31), 3])
def test_a_code_that_stands_for_no_category_names_its_column(cache, code):
    with h5py.File(path := save(cells(kind=pd.Categorical(["T", "B", "NK"]))), "r+") as file:
        codes = file["obs/kind/codes"][...].astype(np.int32)
        codes[::10] = code
        anndata.io.write_elem(file["obs/kind"], "codes", codes)
    for use in (
        lambda: DirectLoader(path, label="kind"),
        lambda: DirectLoader(path).obs,
        lambda: compact(path, cache),
    ):
        with pytest.raises(InputError, match=f"a.h5ad.* column kind has the code {code}, and 3 categories. Write"):
            use()


def test_a_backed_anndata_is_read_from_its_file_and_any_other_is_told_what_to_pass():
    path = write("a.h5ad", sp.csr_matrix(counts()), kind=["a", "b"] * 20)
    backed = anndata.read_h5ad(path, backed="r")
    assert np.array_equal(whole(backed, label="kind")[1].x, counts())
    for adata, words in ((anndata.read_h5ad(path), "write_h5ad"), (backed[:5], "Atlas"), (counts(), "ndarray")):
        with pytest.raises(InputError, match=words):
            DirectLoader(adata)
    backed.obs["kind"] = "c"
    with pytest.raises(InputError, match=r'obs\["kind"\] is not as it is in'):
        DirectLoader(backed)


def in_a_random_type(column, rng):
    """The same values as another program might have stored them."""
    types = {
        "dose": ["float32", "float64", "widened"],
        "day": ["Int8", "Int64", "float32", "float64"],
        "treated": ["bool", "boolean", "uint8", "Int32", "float64"],
        "donor": ["object", "string"],
    }
    dtype = rng.choice(types[column.name])
    column = column.astype("float32").astype("float64") if dtype == "widened" else column.astype(dtype)
    if rng.random() < 0.4 or (dtype == "object" and column.isna().any()):
        values = column.dropna().to_numpy(getattr(column.dtype, "numpy_dtype", None))
        return pd.Categorical(column.to_numpy(object, na_value=None), rng.permutation(pd.unique(values)))
    return column.array


def meanings(loader, batch, name):
    """A batch's label and extra as numbers or text, so that neither codes nor spellings are compared."""

    def meaning(value):
        if pd.isna(value):
            return None
        return value if name == "donor" else round(float({"True": 1, "False": 0}.get(value, value)), 6)

    extra, listed = batch.extras[f"obs/{name}"].tolist(), loader.extra_categories.get(f"obs/{name}")
    extra = extra if listed is None else [[*listed, None][code] for code in extra]
    labels = [[*loader.categories, None][code] for code in batch.labels]
    return [list(map(meaning, values)) for values in (labels, extra, loader.obs[name].iloc[batch.rows])]


@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_files_with_their_own_types_and_orders_give_what_one_clean_file_gives(seed, cache):
    rng = np.random.default_rng(seed)
    choices = {"dose": [0.1, 0.05, 2.5, np.nan], "day": [0, 1, 7, np.nan], "treated": [0, 1], "donor": [*"abc", None]}
    clean = cells(90, **{name: rng.choice(values, 90) for name, values in choices.items()})
    clean.layers["counts"] = clean.X * 2
    with anndata.settings.override(allow_write_nullable_strings=True):
        for index in range(3):
            own = clean[30 * index : 30 * index + 30, rng.permutation(30)].copy()
            own.obs = own.obs.assign(**{name: in_a_random_type(own.obs[name], rng) for name in choices})
            save(own, f"files/{index}.h5ad")
    clean.obs["donor"] = clean.obs["donor"].astype("category")
    save(clean)
    store = compact("files", cache, join="inner", layers=("counts",))
    source_rows = DirectLoader(store).obs["source_row"].to_numpy()

    for name, values in choices.items():
        job = {"genes": list(clean.var_names), "label": name, "extras": [f"obs/{name}", "layers/counts"]}
        (one, expected), (many, got), (stored, shuffled) = (whole(path, **job) for path in ("a.h5ad", "files", store))
        assert torch.equal(got.x, expected.x)
        assert torch.equal(got.extras["layers/counts"], expected.extras["layers/counts"])
        assert len(many.categories) == len(stored.categories) == len(one.categories)
        truth = meanings(one, expected, name)
        assert meanings(many, got, name) == truth == [truth[0]] * 3
        assert meanings(stored, shuffled, name) == [[truth[0][row] for row in source_rows]] * 3
        given = {"categories": one.categories, "extra_categories": {f"obs/{name}": one.categories}}
        recoded = whole("files", **job, **given)[1]
        assert recoded.labels.tolist() == recoded.extras[f"obs/{name}"].tolist() == expected.labels.tolist()

        for value in values:
            rows = DirectLoader("a.h5ad", where={name: value}).rows.tolist()
            assert DirectLoader("files", join="inner", where={name: value}).rows.tolist() == rows
            assert sorted(source_rows[DirectLoader(store, where={name: value}).rows]) == rows
        for option in ({"balance": name}, {"group_by": name, "shuffle": False}):
            batches = [DirectLoader(path, 8, join="inner", block_size=1, **option) for path in ("a.h5ad", "files")]
            assert [batch.rows.tolist() for batch in batches[0]] == [batch.rows.tolist() for batch in batches[1]]
        first, second = ({truth[0][row] for row in part.rows} for part in many.split(0.5, 0.5, by=name))
        assert (first & second, first | second) == (set(), set(truth[0]))
