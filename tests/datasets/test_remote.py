"""Against a real S3 server. Each command has a process of its own, since libraries keep their first connection."""

from pathlib import Path

import pandas as pd
import pytest
import scipy.sparse as sp

from support import QUICK, counts, free_port, need_deeplake, until, write
from support.s3 import SECRET, running_s3

BRIEF = ["repeats=1", "n_samples=-1", "workload.warmup_seconds=0", "batch_size=64"]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with running_s3(folder) as (server, environment, files):
        for suffix in ("h5ad", "zarr"):
            x, kinds = sp.csr_matrix(counts(200, 50)), pd.Categorical(["a", "b"] * 100)
            files.put(str(write(folder / f"a.{suffix}", x, kind=kinds)), f"atlas/{suffix}/a.{suffix}", recursive=True)
        yield server, environment


def test_a_users_remote_files_are_streamed_or_downloaded_and_the_result_says_which(s3, launch):
    Path("mine/sweep").mkdir(parents=True)
    Path("mine/sweep/remote.yaml").write_text(
        "grids:\n"
        "- {dataset.path: s3://atlas/h5ad/*.h5ad, dataset.stream: [true, false], loader: [scdataset, anndata_backed]}\n"
        "- {dataset.path: s3://atlas/zarr, loader: annbatch}\n"
    )
    command = ["--config-dir", "mine", "sweep=remote", "dataset=files", "dataset.label=kind", "data_dir=data", *BRIEF]
    outcome = launch(*command, **s3[1]).finish()
    assert outcome.statuses == ["ok", "skipped", "ok", "ok", "ok"], outcome.out + outcome.err
    conditions = [result["conditions"] for result in outcome.results]
    assert [found.get("streamed") for found in conditions] == [True, None, False, False, True]
    assert (conditions[4]["in_place"], conditions[4]["page_cache"]) == (True, "remote")
    assert "dataset.stream=false" in outcome.results[1]["reason"]
    assert list(Path("data").glob("download-*/*.h5ad"))


def test_every_streaming_loader_reads_its_store_from_a_bucket(s3, launch):
    need_deeplake()
    loaders = "loader=annbatch,scdataset,mapped_collection,tiledb_ml,deeplake"
    outcome = launch(
        *QUICK, "dataset.n_obs=300", "batch_size=64", loaders, "store_url=s3://atlas/stores", "-m", **s3[1]
    ).finish()
    for result in outcome.all_ok(5):
        assert result["conditions"]["streamed"]
        assert result["metrics"]["host_network_mb"] > 0


@pytest.mark.parametrize(
    ("path", "changes", "words"),
    [
        ("s3://atlas/absent.h5ad", {}, "Check the bucket and the key"),
        ("s3://atlas/h5ad/a.h5ad", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}x"}, "credentials"),
        ("s3://atlas/h5ad/a.h5ad", {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}, "endpoint"),
        (f"s3://tester:{SECRET}@atlas/h5ad/a.h5ad", {}, "Put them in the environment"),
    ],
    ids=["key", "credentials", "endpoint", "userinfo"],
)
def test_what_cannot_be_reached_is_refused_without_a_secret(s3, launch, path, changes, words):
    outcome = launch("dataset=files", f"dataset.path={path}", **(s3[1] | changes)).finish()
    assert outcome.refused(words)
    assert SECRET not in outcome.out + outcome.err


def test_a_server_that_stops_in_mid_trial_fails_that_case_alone(s3, launch):
    """The last test here, since it stops the server."""
    command = [
        "dataset=tiny",
        "repeats=1",
        "n_samples=1e9",
        "max_seconds=8",
        "timeout_seconds=15",
        "hydra.sweep.dir=out",
    ]
    sweep = launch(*command, "store_url=s3://atlas/stores,null", "-m", **s3[1])
    until(Path("out/0/artifacts").exists)
    s3[0].kill()
    outcome = sweep.finish()
    assert outcome.statuses[0] in ("failed", "timeout")
    assert (outcome.statuses[1], outcome.status) == ("ok", 1)
    assert SECRET not in outcome.out + outcome.err + Path("out/0/case.log").read_text()
