"""From a bucket, the peers may make as many requests at once as `direct`. A proxy counts them."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
from upath import UPath

from bench import Request, Stored
from bench.cells.errors import InputError
from bench.cells.remote import CONNECTIONS
from bench.loaders.bucket import pool_size
from support import QUICK, counts
from support.formats import write_as
from support.loading import loader_named
from support.proxy import proxy_to
from support.s3 import running_s3

VARIABLE = "ZARR_ASYNC__CONCURRENCY"
URL = "s3://atlas/rows.zarr"
STORED = Stored((UPath(URL),), (128, 8), format="zarr", sparse=False, row_bytes=32, remote=True)
ANNBATCH = "loader=annbatch loader.chunk_size=128 loader.preload_nchunks=1"
SCDATASET = "loader=scdataset loader.block_size=128"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """Each row of its one dense matrix is an object, so a read of all the rows could make 128 requests at once."""
    folder = tmp_path_factory.mktemp("s3")
    with running_s3(folder) as s3:
        s3.files.put(str(write_as(folder, "rows", "v3 zstd", counts(128, 8) + 1, chunk=(1, 8))), URL, recursive=True)
        yield s3


@pytest.fixture
def proxy(s3):
    with proxy_to(s3.environment["AWS_ENDPOINT_URL"], delay_seconds=1) as proxy:
        proxy.delayed = b"/X/c/"
        proxy.environment = s3.environment | {"AWS_ENDPOINT_URL": proxy.endpoint}
        yield proxy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "variables", "expected"),
    [
        (ANNBATCH, {}, CONNECTIONS),
        (f"{ANNBATCH} loader.use_torch_loader=true loader.num_workers=1", {}, CONNECTIONS),
        (f"{SCDATASET} loader.num_workers=1", {}, CONNECTIONS),
        (ANNBATCH, {VARIABLE: "80"}, 80),
        (f"{ANNBATCH} +hydra.job.env_set.{VARIABLE}=43", {}, 43),
        (f"{SCDATASET} loader.num_workers=0 loader.zarr_concurrency=80", {}, 80),
        (ANNBATCH, {"FSSPEC_S3": '{"config_kwargs": {"read_timeout": 99}}'}, CONNECTIONS),
    ],
    ids=["annbatch", "spawned", "forked", "variable", "env_set", "setting", "fsspec"],
)
def test_a_trial_makes_as_many_requests_at_once_as_its_result_says(settings, variables, expected, proxy, launch):
    command = [*QUICK[1:], "dataset=files", f"dataset.path={URL}", "batch_size=128", *settings.split()]
    [result] = launch(*command, **proxy.environment, **variables).finish().all_ok(1)
    assert proxy.most_held == result["conditions"]["loader_settings"]["zarr_concurrency"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers"), [("annbatch", 0), ("annbatch", 1), ("scdataset", 0)])
def test_the_printed_script_makes_as_many_requests_at_once_as_a_trial(name, workers, proxy):
    settings = {"chunk_size": 128, "preload_nchunks": 1, "use_torch_loader": True} if name == "annbatch" else {}
    request = Request(batch_size=128)
    loader = loader_named(name, num_workers=workers, **settings).resolve(STORED, request)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", {"anon": False})  # So that this process looks for no credentials.
        Path("train.py").write_text(loader.snippet(STORED, request))
    subprocess.run([sys.executable, "train.py"], env=os.environ | proxy.environment, check=True, timeout=300)
    assert proxy.most_held == CONNECTIONS


@pytest.mark.parametrize("name", ["annbatch", "scdataset"])
def test_a_local_store_keeps_zarrs_own_default(name):
    assert loader_named(name).resolve(replace(STORED, remote=False), Request(batch_size=8)).zarr_concurrency is None


@pytest.mark.parametrize("text", ["0", "many", ""])
def test_a_variable_that_is_no_positive_number_is_refused(text, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(InputError, match=f"{VARIABLE} is '{text}'"):
        loader_named("annbatch").resolve(STORED, Request(batch_size=8))


def test_the_users_own_number_of_connections_is_kept(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"max_pool_connections": 5}})
    assert pool_size(CONNECTIONS) == 5
