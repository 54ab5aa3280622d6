"""What a release saved of a training job: its store, its result, and the loader's position."""

import shutil
from pathlib import Path

import anndata
import numpy as np
import pytest

from bench import load_results
from bench.direct import DirectLoader
from released import V2, contents_of, loader_for, read_json, rows_of, unpack, write_tall_chunks
from support import dense

STATES = read_json(V2 / "job-states.json")


@pytest.mark.parametrize("job", STATES)
def test_a_saved_position_resumes_with_the_same_batches(job):
    unpack(V2 / "atlas.tar.gz")
    for rank, saved in enumerate(STATES[job]["ranks"]):
        loader = loader_for(STATES[job]["arguments"], rank)
        loader.load_state_dict(saved["state"])
        assert contents_of(loader) == saved["rest_of_epoch"] != []
        assert contents_of(loader) == saved["next_epoch"]


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_position_among_whole_tall_chunks_resumes_with_the_same_batches(in_memory):
    write_tall_chunks()
    saved, loader = read_json(V2 / "tall-chunks-state.json"), DirectLoader("tall", 50, in_memory=in_memory)
    loader.load_state_dict(saved["state"])
    rest = list(loader)
    assert saved["state"]["file_rows"] == [800, 700]
    assert rows_of(rest) == [batch.x[:, 3].tolist() for batch in rest] == saved["rest_of_epoch"]
    assert rows_of(loader) == saved["next_epoch"]


def test_a_compact_store_gives_the_cells_of_its_files_with_their_layer_and_obsm():
    unpack(V2 / "atlas.tar.gz")
    files = anndata.concat([anndata.read_h5ad(path) for path in sorted(Path("data/atlas").iterdir())])
    extras = ["layers/spliced", "obsm/X_pca"]
    loader = DirectLoader("data/atlas.zarr", files.n_obs, shuffle=False, label="cell_type", extras=extras)
    [batch], cells = loader, files[loader.obs.index]
    assert (sorted(cells.obs_names), list(loader.var_names)) == (sorted(files.obs_names), list(files.var_names))
    assert [loader.categories[code] for code in batch.labels] == list(cells.obs["cell_type"])
    np.testing.assert_array_equal(batch.x.to_dense(), dense(cells.X))
    np.testing.assert_array_equal(batch.extras["layers/spliced"].to_dense(), dense(cells.layers["spliced"]))
    np.testing.assert_array_equal(batch.extras["obsm/X_pca"], cells.obsm["X_pca"])


@pytest.mark.slow
def test_a_result_with_a_job_and_a_step_is_read_and_reported(bench):
    shutil.copytree(V2 / "campaign", "campaign")
    [row] = load_results("campaign").to_dict("records")
    assert row.items() >= read_json(Path("campaign/0/result.json"))["metrics"].items()
    assert (row["status"], row["balance"], row["workload.model"]) == ("ok", "cell_line", "mlp")
    outcome = bench("report", "campaign")
    assert outcome.status == 0, outcome.err
    assert all(word in Path("campaign/report.html").read_text() for word in ("direct", "cell_line", "mlp"))


@pytest.mark.slow
def test_a_saved_case_is_replayed(bench):
    shutil.copytree(V2 / "campaign", "campaign")
    [result] = bench("-cp", "campaign/0/.hydra", "data_dir=data").all_ok(1)
    assert (result["config"]["balance"], result["config"]["workload"]["model"]) == ("cell_line", "mlp")
