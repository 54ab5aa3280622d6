"""`Atlas`: unlike files as one table of cells."""

import pickle
import re
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.cells import frame, matrix
from bench.direct import Atlas, DirectLoader, InputError
from support import SEEDS, counts, dense, need_module, save, write
from support.corpus import READING, ids, log_normalised, scatter, write_cell_ranger
from support.formats import in_order

X, Y = counts(60, 20), counts(60, 20, seed=1)


def cells(x=X, genes=None, var=None, **obs):
    genes = [f"g{index}" for index in range(x.shape[1])] if genes is None else list(genes)
    return anndata.AnnData(
        sp.csr_matrix(x), pd.DataFrame(obs, [f"c{row}" for row in range(len(x))]), pd.DataFrame(var, genes)
    )


def read(paths=".", **arguments):
    return in_order(DirectLoader(Atlas(paths, **arguments), 32)).tolist()


def refused(words, paths=".", **arguments):
    with pytest.raises(InputError, match=words) as raised:
        Atlas(paths, **arguments)
    assert "damaged" not in str(raised.value)
    return str(raised.value)


def advised(message):
    """The argument that a message says to pass."""
    return eval(f"dict({re.search(r'Pass (.*)[.]$', message)[1]})")


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_a_scattered_matrix_is_what_the_one_clean_file_is(seed):
    clean, rng = scatter(seed), np.random.default_rng(seed)
    atlas = Atlas("corpus", genes=clean.var_names, **READING)
    assert (atlas.shape, list(atlas.var.index)) == (clean.shape, list(clean.var_names))
    assert (atlas.measured.loc[atlas.obs["file"]].to_numpy() == clean.layers["measured"]).all()
    mask, order = rng.random(len(clean)) < 0.6, rng.permutation(len(clean))[:100]
    names = list(rng.permutation(clean.var_names)[:7])
    for keys in ([slice(None)], [mask], [(order, names)], [mask, (slice(5, None, 2), [4, 0, 9])]):
        part, expected = atlas, clean
        for key in keys:
            part, expected = part[key], expected[key]
        assert list(part.obs["file"].items()) == list(expected.obs["file"].items())
        assert (dense(part.take(np.arange(len(part)))) == expected.X).all()
        loader = DirectLoader(pickle.loads(pickle.dumps(part)), 16, seed=seed, extras=["obs/file"])
        for _ in range(2):  # From the files, and from the rows that were kept.
            assert (in_order(loader) == expected.X).all()
        for batch in loader:
            files = np.array(loader.extra_categories["obs/file"])[batch.extras["obs/file"].numpy()]
            assert list(files) == list(loader.obs["file"].iloc[batch.rows])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_dask_array_is_the_clean_matrix_in_any_blocks(seed, monkeypatch):
    need_module("dask.array")
    monkeypatch.setattr("bench.direct.bulk._BLOCK_VALUES", 300)
    clean = scatter(seed)
    atlas, order = Atlas("corpus", genes=clean.var_names, **READING), np.random.default_rng(0).permutation(len(clean))
    for key in (slice(None), clean.obs["file"].str.contains("[136]"), (order[:90], slice(3, 9))):
        adata = atlas[key].to_anndata()
        assert adata.X.numblocks[0] > 2
        assert (dense(adata.X.compute()) == clean[key].X).all()
        assert (list(adata.obs["file"]), list(adata.var_names)) == (
            list(clean[key].obs["file"]),
            list(clean[key].var_names),
        )


def test_an_ensembl_id_is_the_same_with_and_without_its_version():
    genes, spikes = ids(range(18)), ["ERCC-00002", "ERCC-00003"]
    save(cells(X, genes + spikes))
    save(cells(Y, [f"{gene}.3" for gene in genes] + spikes), "b.h5ad")
    assert read(genes=genes[:5], join="outer") == np.r_[X, Y][:, :5].tolist()
    assert read(genes=[f"{genes[4]}.7"]) == np.r_[X, Y][:, [4]].tolist()
    assert read(join="inner") == read() == np.r_[X, Y].tolist()
    refused("more than once", genes=[genes[0], f"{genes[0]}.1"])


def test_the_copy_of_a_gene_on_the_y_chromosome_stays_another_gene():
    [gene] = ids([1])
    save(cells(X[:, :3], [f"{gene}.14_PAR_Y", f"{gene}.14", "AC01.1"]))
    assert read(genes=[gene, f"{gene}_PAR_Y", "AC01"], join="outer") == np.c_[X[:, [1, 0]], np.zeros(60)].tolist()


def test_symbols_in_a_column_are_named_and_then_read():
    symbols = [f"SYM{number}" for number in range(20)]
    save(cells(X, ids(range(20)), {"feature_name": symbols}))
    for join in (None, "outer"):
        cure = advised(refused("column feature_name of var in a.h5ad", genes=["SYM3"], join=join))
        assert read(genes=["SYM3"], join=join, **cure) == X[:, [3]].tolist()
    refused("Did you mean feature_name", gene_key="feature_names")


def test_the_changed_names_of_a_backed_anndata_are_used_or_refused():
    adata = cells(X, ids(range(20)), {"feature_name": [f"SYM{number}" for number in range(20)]})
    adata.raw = adata.copy()
    backed = anndata.read_h5ad(save(adata), backed="r")
    backed.var_names = list(backed.var["feature_name"])
    assert list(DirectLoader(backed).var_names) == list(backed.var_names)
    assert read(backed, genes=["SYM3"]) == X[:, [3]].tolist()
    refused("raw has genes of its own", backed, layer="raw")
    backed.obs_names = backed.obs_names[::-1]
    refused("obs_names", backed)


@pytest.mark.parametrize("arguments", [{"join": "inner"}, {"join": "outer"}, {"genes": ids(range(9)), "join": "outer"}])
@pytest.mark.parametrize("odd", ["a.h5ad", "z.h5ad"])
def test_a_file_with_other_names_is_refused_with_the_column_that_matches(arguments, odd):
    save(cells(X, ids(range(20))), "m.h5ad")
    save(cells(Y, [*(f"SYM{n}" for n in range(19)), *ids([19])], {"gene_ids": ids(range(20))}), odd)
    cure = advised(refused(f"column gene_ids of var in {odd}", **arguments))
    both = np.r_[Y, X] if odd == "a.h5ad" else np.r_[X, Y]
    assert read(**arguments, **cure) == both[:, : len(arguments.get("genes", X[0]))].tolist()


def test_a_small_panel_is_fine_and_so_is_a_file_that_lacks_a_short_list():
    wide = counts(10, 400)
    save(cells(wide))
    save(cells(Y[:, :3], ["g7", "g300", "g5"]), "panel.h5ad")
    assert Atlas(".", join="outer").shape == (70, 400)
    assert Atlas(".", genes=[f"g{index}" for index in range(100)], join="outer").measured.sum(axis=1).tolist() == [
        100,
        2,
    ]
    assert read(genes=["g1"], join="outer") == np.r_[wide[:, [1]], np.zeros((60, 1))].tolist()
    refused("panel.h5ad has none of the genes", genes=[f"g{index}" for index in range(10, 100)], join="outer")


@pytest.mark.parametrize("second", [range(3, 21), range(20, 0, -1)])
def test_genes_that_are_only_numbered_are_not_joined_by_position(second):
    for name, x, numbers in (("a.h5ad", X, range(1, 21)), ("b.h5ad", Y, second)):
        names = [f"SYM{number}" for number in numbers]
        save(cells(x[:, : len(names)], map(str, range(len(names))), {"features": names}), name)
    cure = advised(refused("only numbered.*column features", join="inner"))
    column = [row[0] for row in read(genes=["SYM3"], **cure)]
    assert column == np.r_[X[:, 2], Y[:, second.index(3)]].tolist()


def test_files_that_all_have_the_same_numbers_for_genes_are_read():
    save(cells(X, map(str, range(20)))), save(cells(Y, map(str, range(20))), "b.h5ad")
    assert read() == np.r_[X, Y].tolist()


@pytest.mark.parametrize("layout", [sp.csr_matrix, np.array])
def test_a_gene_that_every_file_lacks_is_zero(layout):
    kept = [index for index in range(20) if index not in (3, 9)]
    write("new.h5ad", layout(X[:, kept]), [f"g{index}" for index in kept])
    genes = [f"g{index}" for index in range(20)]
    refused("2 of the 20 genes .* 'g3', 'g9'.*join=\"outer\"", genes=genes)
    assert in_order(DirectLoader(".", genes=genes, join="outer")).tolist() == (X * np.isin(range(20), kept)).tolist()
    assert "In no file: 2 of the genes" in repr(Atlas(".", genes=genes, join="outer"))


@pytest.mark.parametrize("layout", [sp.csr_matrix, np.array])
def test_a_repeated_name_matters_only_if_it_is_asked_for(layout):
    x, y = (200 * (own > 0).astype(np.uint8) for own in (X[:, :4], Y[:, :5]))
    write("a.h5ad", layout(x), list("ABBC")), write("b.h5ad", layout(y), list("ABBCD"))
    both = np.r_[x, y[:, :4]].astype(int)
    assert read(genes=["C", "A"]) == both[:, [3, 0]].tolist()
    assert read(genes=["B"]) == both[:, 1:3].sum(axis=1, keepdims=True).tolist()
    assert dense(Atlas("a.h5ad")[:, "B"].take(np.arange(60))).tolist() == both[:60, 1:3].sum(1, keepdims=True).tolist()
    write("logs.h5ad", layout(log_normalised(X)), ["A", "B", "B", *map("g{}".format, range(17))])
    assert read("logs.h5ad", genes=["A"]) == log_normalised(X)[:, :1].tolist()
    refused("several genes named 'B', and its logarithms", "logs.h5ad", genes=["B"])


TRANSFORMED = {
    "logarithms": np.log1p,
    "logarithms that were rounded": lambda x: np.log1p(x).round(2),
    "logarithms of normalised counts": log_normalised,
    "logarithms of some of the genes": lambda x: np.log2(1 + x / np.arange(50, 110)[:, None] * 500),
    "logarithms of corrected counts": lambda x: log_normalised(x * np.random.default_rng(0).uniform(0.7, 1, x.shape)),
    "scaled values": lambda x: (x - x.mean(axis=0)) / x.std(axis=0),
    "normalised values": lambda x: np.expm1(log_normalised(x)),
}


@pytest.mark.parametrize("how", TRANSFORMED)
@pytest.mark.parametrize(
    ("name", "layout"), [("0.h5ad", sp.csr_matrix), ("b.h5ad", sp.csc_matrix), ("b.h5ad", np.array)]
)
def test_counts_beside_other_values_are_refused_and_the_advice_gives_counts(how, name, layout):
    save(cells(X))
    adata = cells(Y)
    adata.X = layout(TRANSFORMED[how](Y).astype(np.float32))
    save(adata, name)
    refused(f"a.h5ad has counts in X, and .*{name} has {how.split()[0]}.*has no counts in any matrix")
    adata.raw = cells(Y)
    save(adata, name)
    cure = advised(refused(f"The counts of {name} are in raw"))
    assert cure == {"layer": ["raw", "X"]}
    assert in_order(DirectLoader(".", **cure)).tolist() == (np.r_[Y, X] if name == "0.h5ad" else np.r_[X, Y]).tolist()


@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.parametrize("shape", [(1, 1), (60, 1), (60, 20)])
def test_counts_with_fractions_are_counts(depth, shape):
    corrected = (depth * Y * np.random.default_rng(0).uniform(0.7, 1, shape)).astype(np.float32)
    save(cells(X)), save(cells(corrected), "b.h5ad")
    assert read() == np.r_[X, corrected].tolist()
    assert "b.h5ad: counts with fractions" in str(Atlas("."))
    save(cells(log_normalised(X)))
    refused("b.h5ad has counts in X, and .*a.h5ad has logarithms")


@pytest.mark.parametrize("share", [0.002, 0.1, 0.6])
def test_counts_of_which_only_some_were_corrected_are_counts(share):
    rng = np.random.default_rng(0)
    corrected = np.where(rng.random(Y.shape) < share, Y * rng.uniform(0.3, 1, Y.shape), Y).astype(np.float32)
    save(cells(X)), save(cells(corrected), "b.h5ad")
    assert "b.h5ad: counts with fractions" in str(Atlas("."))


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("layer=3 should be a name", {"layer": 3}),
        ("should be a name, or a list", {"layer": [["raw"]]}),
        ("should be a name, or a list", {"gene_key": {"a": 1}}),
        ("No file has the layer count. Did you mean counts", {"layer": ["count", "X"]}),
        ("not a data frame", {"genes": pd.DataFrame({"gene": ["g1"]})}),
        ("a missing value at position 1", {"genes": ["g1", np.nan], "join": "outer"}),
        ("a data frame or a file's path", {"metadata": {"a": 1}}),
        ("Cannot read metadata=absent.csv", {"metadata": "absent.csv"}),
        ('"inner" or "outer"', {"join": ["outer"]}),
    ],
)
def test_a_wrong_argument_is_not_blamed_on_a_file(words, arguments):
    write("a.h5ad", X, layers={"counts": X})
    refused(words, **arguments)


def test_arguments_that_an_atlas_has_settled_are_refused_by_the_loader():
    atlas = Atlas(save(cells()))
    for arguments, words in [
        ({"layer": "raw"}, "to the Atlas"),
        ({"label": ["a"]}, "one column"),
        ({"genes": ["x"]}, "'x'"),
    ]:
        with pytest.raises(InputError, match=words):
            DirectLoader(atlas, **arguments)
    assert in_order(DirectLoader(atlas, genes=["g5", "g2"])).tolist() == X[:, [5, 2]].tolist()


def test_a_column_that_one_file_lacks_is_missing_there():
    save(cells(X, site="s", age=np.arange(60))), save(cells(Y), "b.h5ad")
    assert DirectLoader(".", where={"site": "s"}).rows.tolist() == list(range(60))
    assert DirectLoader(".", where={"age": None}).rows.tolist() == list(range(60, 120))
    [batch] = DirectLoader(".", 120, shuffle=False, label="site", extras=["obs/age"])
    assert batch.labels.tolist() == [0] * 60 + [-1] * 60
    np.testing.assert_array_equal(batch.extras["obs/age"], np.r_[np.arange(60), np.full(60, np.nan)])


def test_a_dense_file_among_sparse_ones_gives_its_totals_and_no_stored_zeros():
    write("a.h5ad", sp.csr_matrix(X)), write("b.h5ad", Y), write("c.h5ad", sp.csc_matrix(X))
    [batch] = DirectLoader(".", 180, shuffle=False, extras=["total"])
    assert batch.x.values().all()
    assert batch.x.to_dense().tolist() == np.r_[X, Y, X].tolist()
    assert batch.extras["total"].tolist() == np.r_[X, Y, X].sum(axis=1).tolist()


def test_cell_rangers_antibodies_are_no_genes():
    symbols = [*(f"g{index}" for index in range(18)), "g0", "CD8"]
    kinds = ["Gene Expression"] * 18 + ["Antibody Capture"] * 2
    write_cell_ranger("a.h5", X, symbols, ids(range(20)), kinds=kinds)
    assert (read(), read(genes=["g0"])) == (X[:, :18].tolist(), X[:, :1].tolist())
    [batch] = DirectLoader("a.h5", 60, shuffle=False, extras=["total"])
    assert batch.extras["total"].tolist() == X[:, :18].sum(axis=1).tolist()
    assert list(Atlas("a.h5").var["gene_ids"]) == ids(range(18))


@pytest.mark.parametrize("version", [2, 3])
def test_cell_rangers_file_is_what_scanpy_reads(version):
    write_cell_ranger("a.h5", X, [f"g{index}" for index in range(20)], ids(range(20)), version=version)
    theirs, ours = need_module("scanpy").read_10x_h5("a.h5"), Atlas("a.h5")
    assert (read(), list(ours.obs.index)) == (theirs.X.toarray().tolist(), list(theirs.obs_names))
    assert ours.var.astype(str).to_dict() == theirs.var.astype(str).to_dict()
    assert DirectLoader(ours).routes == ("gzip",)


def test_a_folder_gives_cell_rangers_files_too_but_none_of_their_cells_twice():
    genes = [f"g{index}" for index in range(20)]
    write_cell_ranger("a.h5", X, genes, ids(range(20))), write_cell_ranger("b.h5", Y, genes, ids(range(20)))
    save(cells(X))
    assert list(Atlas(".").measured.index) == ["a.h5ad", "b.h5"]
    Path("a.h5").rename("filtered.h5")
    refused("both .*a.h5ad and .*filtered.h5, from which it was made")


def test_a_modality_is_named_and_another_comes_for_the_same_cells():
    mudata = need_module("mudata")
    proteins = cells(Y[:, :2], ["CD4", "CD8"])[np.arange(59, 9, -1)].copy()
    for name, own in (("a.h5mu", proteins), ("b.h5mu", proteins[:, ::-1].copy())):
        mudata.MuData({"rna": cells(X), "protein": own}).write_h5mu(name)
    refused("a.h5mu/mod/protein, .*a.h5mu/mod/rna", "a.h5mu")
    refused("a.h5mu/mod/protein", "a.h5mu/mod/atac")
    assert read("a.h5mu/mod/rna") == X.tolist()
    loader = DirectLoader(Atlas("*.h5mu/mod/rna")[5:], 50, extras=["mod/protein"])
    expected = np.tile(np.where(np.arange(60)[:, None] < 10, np.nan, Y[:, :2]), (2, 1))[5:]
    assert loader.extra_columns == {"mod/protein": ("CD4", "CD8")}
    for batch in loader:
        assert batch.x.to_dense().tolist() == np.r_[X, X][5:][batch.rows].tolist()
        np.testing.assert_array_equal(batch.extras["mod/protein"], expected[batch.rows])


def test_each_part_has_the_atlas_of_its_own_cells():
    save(cells(X, donor=list("abcde") * 12))
    loader = DirectLoader(Atlas(".")[::-1][3:], 8, where={"donor": list("abcd")})
    assert loader.atlas.shape == (46, 20)
    train, validation = loader.split(0.75, 0.25, by="donor")
    assert sorted([*train.atlas.obs["donor"].unique(), *validation.atlas.obs["donor"].unique()]) == list("abcd")
    predicted = np.concatenate([batch.x.to_dense() for batch in validation.each_once(in_order=True)])
    assert predicted.tolist() == cells(X)[validation.atlas.obs.index].X.toarray().tolist()
    for batch in train:
        assert batch.x.to_dense().tolist() == cells(X)[train.obs.index[batch.rows]].X.toarray().tolist()


def test_rows_weights_and_batches_count_the_cells_of_the_atlas_that_was_given():
    write("a.h5ad", sp.csr_matrix(X), layers={"other": Y}, compression="gzip")
    order = np.random.default_rng(0).permutation(60)[:20]
    atlas = Atlas(".")[order]
    for arguments in ({"rows": [7, 2]}, {"weights": np.isin(range(20), [2, 7])}, {"batches": [[7, 2, 7]]}):
        [batch] = DirectLoader(atlas, 20, extras=["layers/other"], **arguments)
        assert set(batch.rows) == {2, 7}
        assert batch.x.to_dense().tolist() == X[order[batch.rows]].tolist()
        assert batch.extras["layers/other"].tolist() == Y[order[batch.rows]].tolist()


def test_a_slice_resumes_and_refuses_the_state_of_another():
    atlas = Atlas(save(cells()))
    loader, again = (DirectLoader(atlas[10:], 8) for _ in range(2))
    batches = iter(loader)
    next(batches)
    again.load_state_dict(state := loader.state_dict())
    assert [batch.rows.tolist() for batch in again] == [batch.rows.tolist() for batch in batches]
    with pytest.raises(InputError, match="other rows"):
        DirectLoader(atlas[:50], 8).load_state_dict(state)


def test_choosing_reads_nothing(monkeypatch):
    atlas = Atlas(save(cells()))
    monkeypatch.delattr(matrix.Matrix, "take"), monkeypatch.delattr(frame.Frame, "take")
    assert atlas[np.arange(60) < 9, ["g3", "g1"]][-1].shape == (1, 2)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (np.zeros(120, bool), "leaves none of the cells"),
        (np.ones(7, bool), "a mask of 120"),
        ([120], "a mask of 120"),
        ([1, 1], "twice"),
        ("c0", "Several cells"),
        (["nobody"], "No cell is named 'nobody'"),
        ((slice(None), ["CD4"]), "not in the data: 'CD4'"),
        ((0, 1, 2), "takes"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(key, words):
    save(cells(X)), save(cells(Y), "b.h5ad")
    with pytest.raises(InputError, match=words):
        Atlas(".")[key]


def test_a_mask_from_a_column_with_missing_values_leaves_those_out():
    save(cells(X, age=np.arange(60))), save(cells(Y), "b.h5ad")
    atlas = Atlas(".")
    assert list(atlas[atlas.obs["age"] > 57].obs.index) == ["c58", "c59"]


def test_columns_that_are_set_in_obs_reach_slices_and_loaders():
    atlas = Atlas(save(cells(X, kind=pd.Categorical(["b", "a"] * 30, ["b", "a"]))))
    atlas.obs["depth"] = X.sum(axis=1)
    part = atlas[10:]
    assert DirectLoader(part, label="kind").categories == ("b", "a")
    part.obs["kind"] = ["x"] * 49 + [None]
    [batch] = loader = DirectLoader(part, 50, shuffle=False, label="kind", extras=["obs/depth"])
    assert (loader.categories, batch.labels.tolist()) == (("x",), [0] * 49 + [-1])
    assert batch.extras["obs/depth"].tolist() == loader.obs["depth"].tolist() == X[10:].sum(axis=1).tolist()
    atlas.obs.sort_values("depth", inplace=True)
    with pytest.raises(InputError, match="sorted"):
        DirectLoader(atlas)


SAMPLES = {
    "plain": "file,study,age,donor\ns2,two,7.5,002\ns1.h5ad,one,,001\nother,none,1,003\n",
    "from a spreadsheet": "\ufeffFile;study;age;donor\r\ns2 ;two;7,5;002\r\ns1.h5ad;one;n/a;001\r\n;;;\r\n",
    "from R": '"","study","file","age","donor"\n"1","two","s2",7.5,"002"\n"2","one","corpus/s1.h5ad",NA,"001"\n',
    "with tabs": "study\tfile\tage\tdonor\ntwo\t/elsewhere/s2.h5ad\t7.5\t002\none\ts1\t\t001\n",
}


@pytest.mark.parametrize("form", [*SAMPLES, "Parquet", "data frame", "index"])
def test_metadata_of_files_joins_obs(form):
    save(cells(X[:2], study="old"), "corpus/s1.h5ad"), save(cells(X[:1]), "corpus/s2.h5ad")
    save(cells(X[:1], study="own"), "corpus/s3.h5ad")
    metadata = pd.DataFrame(
        {"file": ["s2", "s1"], "study": ["two", "one"], "age": [7.5, None], "donor": ["002", "001"]}
    )
    if form == "Parquet":
        need_module("pyarrow")
        metadata = metadata.to_parquet("samples.parquet") or "samples.parquet"
    elif form in SAMPLES:
        (metadata := Path("samples.csv")).write_bytes(SAMPLES[form].encode())
    elif form == "index":
        metadata = metadata.set_index("file")
    atlas = Atlas("corpus", metadata=metadata)
    obs = atlas.obs.astype(object).where(atlas.obs.notna(), None)
    assert obs.to_dict("list") == {
        "study": ["one", "one", "two", "own"],
        "age": [None, None, 7.5, None],
        "donor": ["001", "001", "002", None],
        "file": ["s1.h5ad", "s1.h5ad", "s2.h5ad", "s3.h5ad"],
    }
    assert DirectLoader(atlas, where={"study": ["two", "own"]}).rows.tolist() == [2, 3]


def test_metadata_of_cells_goes_by_their_names_and_where_those_repeat_also_by_file():
    save(cells(X[:3]), "one/a.h5ad"), save(cells(X[:2]), "two/a.h5ad")
    table = pd.DataFrame({"kind": ["y", "x"], "score": [2, 1]}, ["c2", "c0"])
    for metadata in (table, table.to_csv("cells.csv") or "cells.csv"):
        obs = Atlas("one", metadata=metadata).obs
        assert (list(obs["kind"].cat.codes), obs["score"].fillna(0).tolist()) == ([0, -1, 1], [1, 0, 2])
        refused("Several files have a cell 'c0'.*column `file`", "*/a.h5ad", metadata=metadata)
    obs = Atlas("*/a.h5ad").obs.assign(score=range(5))
    assert list(obs["file"].unique()) == ["one/a.h5ad", "two/a.h5ad"]
    for metadata in (obs[::-1], obs[::-1].to_csv("cells.csv") or "cells.csv"):
        assert list(Atlas("*/a.h5ad", metadata=metadata).obs["score"]) == list(range(5))
    refused("fits several files", "*/a.h5ad", metadata=pd.DataFrame({"file": ["a"], "study": 1}))
    refused("names none of the files", "one", metadata=pd.DataFrame({"file": ["b"], "study": 1}))
    refused("names none of the cells", "one", metadata=pd.DataFrame({"sample": ["a"], "study": 1}))
    refused("several rows for", "one", metadata=pd.DataFrame({"file": ["a", "a.h5ad"], "study": 1}, ["c0", "c0"]))


def test_printing_names_the_kinds_of_file():
    genes = ids(range(20))
    save(cells(X, genes)), save(cells(X[:, :15], genes[:15]), "b.h5ad")
    write_cell_ranger("c.h5", Y, list(map("S{}".format, range(20))), genes)
    assert str(Atlas(".", join="outer", gene_key="gene_ids")).splitlines() == [
        "Atlas of 180 cells and 20 genes",
        "  2 files, such as a.h5ad: counts in X (CSR), 15 to 20 of the genes by the index",
        "  c.h5: counts in X (CSR), 20 of the genes by var['gene_ids']",
        "  obs: file",
    ]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("with_vocabulary", [False, True])
def test_two_pieces_of_advice_open_a_corpus(seed, with_vocabulary):
    clean = scatter(seed, n_files=12)
    arguments = {"join": "outer", "genes": clean.var_names if with_vocabulary else None}
    arguments |= advised(refused("gene_key", "corpus", **arguments))
    arguments |= advised(refused("layer", "corpus", **arguments))
    found = Atlas("corpus", **arguments)
    shared = clean.var_names.intersection([name.partition(".")[0] for name in found.genes])
    np.testing.assert_array_equal(in_order(DirectLoader(found[:, shared])), clean[:, shared].X)


def test_no_layer_with_only_some_of_the_counts_is_advised():
    write("a.h5ad", X)
    layers = {"ambiguous": Y // 3, "spliced": Y // 2}
    write("b.h5ad", log_normalised(Y), layers=dict(layers))
    refused("has counts in ambiguous, spliced. If one has them all")
    write("b.h5ad", log_normalised(Y), layers=layers | {"umi": Y})
    assert advised(refused("are in umi")) == {"layer": ["umi", "X"]}


def test_a_slice_of_a_file_that_was_written_anew_is_refused():
    saved = pickle.dumps(Atlas(save(cells(X)))[:9])
    save(cells(Y[:50]))
    for use in (DirectLoader, lambda atlas: atlas.obs):
        with pytest.raises(InputError, match=r"a\.h5ad has changed"):
            use(pickle.loads(saved))


def test_measured_follows_a_files_own_column_of_files():
    save(cells(X[:4, :5], file=["r1", "r2"] * 2)), save(cells(Y[:2]), "b.h5ad")
    atlas = Atlas(".", join="outer")
    [batch] = DirectLoader(atlas, shuffle=False, extras=["obs/file"])
    assert atlas.measured.to_numpy()[batch.extras["obs/file"]].sum(axis=1).tolist() == [5] * 4 + [20] * 2


def test_slips_in_a_table_of_files_are_named_or_do_no_harm():
    for name in ("s1.h5ad", "s2.h5ad"):
        save(anndata.AnnData(X[:2]), name)

    def table(text):
        Path("samples.csv").write_text(text.replace(" ", "\n"))
        return "samples.csv"

    assert list(Atlas(".", metadata=table("file,id s1,1.1 s1,1.1 s2,1.10")).obs["id"]) == ["1.1", "1.1", "1.10", "1.10"]
    assert "Not in the metadata: 's2.h5ad'" in str(Atlas(".", metadata=table("file,id s1,1")))
    refused("1,200 in cells", metadata=table('file,cells s1,"1,200" s2,7'))
    refused("several rows for the file s1", metadata=table("file,id s1,0 s1,1 s2,1"))
    refused("'S2', and no row for .*s2.h5ad", metadata=table("file,id s1,1 S2,2"))
    save(cells(X[:2]), "s1.h5ad")
    assert list(Atlas("s1.h5ad", metadata=table("file,barcode,kind s1,c1,x s1,c0,y")).obs["kind"]) == ["y", "x"]
