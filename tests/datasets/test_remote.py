"""Against a real S3 server. Each command has a process of its own, since libraries keep their first connection."""

import os
import stat
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.cells.errors import InputError
from bench.cells.remote import locate
from bench.datasets.files import Files
from bench.direct import Atlas, DirectLoader
from bench.direct.storage import uncached
from bench.writers.cache import copy_all
from support import QUICK, counts, free_port, need_deeplake, until, write
from support.formats import KINDS, in_order, random_case, write_as
from support.proxy import proxy_to
from support.s3 import KEY, READER, SECRET, running_s3

BRIEF = ["repeats=1", "n_samples=-1", "workload.warmup_seconds=0", "batch_size=64"]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with running_s3(folder) as s3:
        for suffix in ("h5ad", "zarr"):
            x, kinds = sp.csr_matrix(counts(200, 50)), pd.Categorical(["a", "b"] * 100)
            s3.files.put(
                str(write(folder / f"a.{suffix}", x, kind=kinds)), f"atlas/{suffix}/a.{suffix}", recursive=True
            )
        yield s3


def test_a_users_remote_files_are_streamed_or_downloaded_and_the_result_says_which(s3, launch):
    Path("mine/sweep").mkdir(parents=True)
    Path("mine/sweep/remote.yaml").write_text(
        "grids:\n"
        "- {dataset.path: s3://atlas/h5ad/*.h5ad, dataset.stream: [true, false], loader: [scdataset, anndata_backed]}\n"
        "- {dataset.path: s3://atlas/zarr, loader: annbatch}\n"
    )
    command = ["--config-dir", "mine", "sweep=remote", "dataset=files", "dataset.label=kind", "data_dir=data", *BRIEF]
    outcome = launch(*command, **s3.environment).finish()
    assert outcome.statuses == ["ok", "skipped", "ok", "ok", "ok"], outcome.out + outcome.err
    conditions = [result["conditions"] for result in outcome.results]
    assert [found.get("streamed") for found in conditions] == [True, None, False, False, True]
    assert (conditions[4]["in_place"], conditions[4]["page_cache"]) == (True, "remote")
    assert "dataset.stream=false" in outcome.results[1]["reason"]
    assert list(Path("data").glob("download-*/*.h5ad"))


def test_every_streaming_loader_reads_its_store_from_a_bucket(s3, launch):
    need_deeplake()
    loaders = "loader=direct,annbatch,scdataset,mapped_collection,tiledb_ml,deeplake,homeobox"
    outcome = launch(
        *QUICK,
        "dataset.n_obs=300",
        "batch_size=64",
        loaders,
        "store_url=s3://atlas/stores",
        "-m",
        **s3.environment,
    ).finish()
    for result in outcome.all_ok(7):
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
    outcome = launch("dataset=files", f"dataset.path={path}", **(s3.environment | changes)).finish()
    assert outcome.refused(words)
    assert SECRET not in outcome.out + outcome.err


@pytest.fixture(scope="module")
def proxy(s3):
    """A proxy to the server, through which this process reaches s3://."""
    keys = {"key": KEY, "secret": SECRET, "skip_instance_cache": True}
    with proxy_to(s3.environment["AWS_ENDPOINT_URL"]) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", keys | {"endpoint_url": proxy.endpoint})
        yield proxy


def upload(s3, path):
    url = f"s3://atlas/{uuid.uuid4().hex}/{path.name}"
    s3.files.put(str(path), url, recursive=True)
    return url


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These files are read in chunks")
@pytest.mark.parametrize("kind", KINDS)
def test_each_route_of_direct_equals_anndata_in_a_bucket(s3, proxy, kind):
    paths, expected, arguments = random_case(".", kind, seed=0)
    loader = DirectLoader([upload(s3, path) for path in paths], **arguments)
    np.testing.assert_array_equal(in_order(loader), expected)
    assert set(loader.routes) == {KINDS[kind][2].replace("mmap", "pread")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chunked", "sharded blosc"])
def test_direct_gives_right_rows_through_dropped_connections_or_names_the_file(s3, proxy, kind, monkeypatch):
    x = counts(400, 300)
    url = upload(s3, write_as(".", "far", kind, sp.csr_matrix(x), chunk=(20_000,)))
    loader = DirectLoader(url, 100, in_memory=False)
    proxy.drops = 3
    assert np.array_equal(in_order(loader), x)
    assert proxy.drops <= 0
    monkeypatch.setattr(uncached, "_RETRY_PAUSES_SECONDS", (0, 0))
    s3.files.rm(url, recursive=True)
    with pytest.raises(InputError, match=url):
        list(loader)


@pytest.mark.slow
def test_direct_notices_an_object_that_was_replaced(s3, proxy):
    url = upload(s3, write(Path("a.h5ad"), counts()))
    loader = DirectLoader(url)
    s3.files.put(write("b.h5ad", counts(seed=1)), url)
    with pytest.raises(InputError, match="has changed"):
        list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_storage_options_reach_the_server_and_no_cache_or_message(s3, name):
    url = upload(s3, write(Path(name), sp.csr_matrix(counts())))
    options = {"key": KEY, "secret": SECRET, "endpoint_url": s3.environment["AWS_ENDPOINT_URL"]}
    atlas = Atlas(url, storage_options=options, cache="cache")
    loader = DirectLoader(atlas)
    assert np.array_equal(in_order(loader), counts())
    cached = b"".join(file.read_bytes() for file in Path("cache").rglob("*") if file.is_file())
    assert url.encode() in cached
    assert SECRET not in f"{cached} {atlas} {atlas.paths} {atlas.parts} {loader.state_dict()}"
    with pytest.raises(InputError, match="Cannot reach") as refusal:
        Atlas(url, storage_options=options | {"secret": "mistyped"})
    assert "mistyped" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [sp.csr_matrix, sp.csc_matrix])
def test_with_a_cache_an_object_is_read_once_until_it_is_replaced(s3, proxy, layout, monkeypatch):
    url = upload(s3, write(Path("a.h5ad"), layout(counts()), compression="gzip"))
    list(DirectLoader(Atlas(url, cache="cache")))
    monkeypatch.setattr(proxy, "delayed", b"Range: bytes=")
    proxy.most_held = 0
    assert (np.array_equal(in_order(DirectLoader(Atlas(url, cache="cache"))), counts()), proxy.most_held) == (True, 0)
    s3.files.put(write("b.h5ad", layout(counts(seed=1)), compression="gzip"), url)
    assert np.array_equal(in_order(DirectLoader(Atlas(url, cache="cache"))), counts(seed=1))
    assert proxy.most_held


@pytest.mark.slow
def test_objects_that_mark_folders_are_no_files(s3, proxy, cache):
    url = upload(s3, write(Path("a.zarr"), sp.csr_matrix(counts())))
    folder = url.rpartition("/")[0]
    for marked in (folder, url, f"{url}/X", f"{url}/X/data"):
        s3.files.call_s3("put_object", Bucket="atlas", Key=marked.removeprefix("s3://atlas/") + "/", Body=b"")
    assert np.array_equal(in_order(DirectLoader(folder)), counts())
    assert np.array_equal(Files(folder, stream=False).source(cache).take(np.arange(40)).toarray(), counts())


@pytest.mark.slow
def test_one_object_needs_no_right_to_list_its_bucket(s3, proxy, cache, monkeypatch):
    url = upload(s3, write(Path("a.h5ad"), counts()))
    monkeypatch.setitem(fsspec.config.conf, "s3", fsspec.config.conf["s3"] | {"key": READER})
    with pytest.raises(PermissionError):
        fsspec.filesystem("s3").ls("atlas")
    assert np.array_equal(in_order(DirectLoader(url)), counts())
    assert np.array_equal(Files(url, stream=False).source(cache).take(np.arange(40)), counts())


@pytest.mark.slow
def test_a_folder_is_copied_between_disks_and_buckets_whatever_its_names_and_rights(s3, proxy):
    contents = {"zarr.json": b"{}", "obs/dose [uM]/c/0": b"12", "obs/a*/c/0": b"3", "empty": b""}
    original = Path("a [1].zarr").absolute()
    for name, content in contents.items():
        (original / name).parent.mkdir(parents=True, exist_ok=True)
        (original / name).write_bytes(content)
    (original / "obs").symlink_to((original / "obs").rename("elsewhere").absolute())
    original.chmod(0o555)
    near, far = (locate(f"s3://atlas/{uuid.uuid4().hex}") for _ in range(2))
    Path("disk").mkdir()
    [staged] = copy_all([original], Path("disk"))
    list(copy_all([staged], near))  # As an upload that was interrupted leaves it.
    [uploaded] = copy_all([staged], near)
    [moved] = copy_all([uploaded], far)
    [back] = copy_all([moved], Path("disk"))
    assert {str(file.relative_to(back)): file.read_bytes() for file in back.rglob("*") if file.is_file()} == contents
    assert staged.stat().st_mode & stat.S_IWUSR  # Or `bench cache` could not remove it.


def test_without_any_credentials_a_public_bucket_is_read_as_lamin_would(s3, launch):
    s3.files.mkdir("public")
    s3.files.put(write("a.h5ad", counts()), "public/a.h5ad")
    nobody = {"AWS_ENDPOINT_URL": s3.environment["AWS_ENDPOINT_URL"], "AWS_ACCESS_KEY_ID": "", "HOME": str(Path.cwd())}
    outcome = launch("prepare", "dataset=files", "dataset.path=s3://public/a.h5ad", **nobody).finish()
    assert (outcome.status, "a.h5ad as zarr_shuffled" in outcome.out) == (0, True), outcome.err


def test_a_server_that_stops_in_mid_trial_fails_that_case_alone(launch, tmp_path_factory):
    command = [
        "dataset=tiny",
        "repeats=1",
        "n_samples=1e9",
        "max_seconds=8",
        "timeout_seconds=15",
        "hydra.sweep.dir=out",
    ]
    with running_s3(tmp_path_factory.mktemp("stopped")) as s3:
        sweep = launch(*command, "store_url=s3://atlas/stores,null", "-m", **s3.environment)
        until(Path("out/0/artifacts").exists)
    outcome = sweep.finish()
    assert outcome.statuses[0] in ("failed", "timeout")
    assert (outcome.statuses[1], outcome.status) == ("ok", 1)
    assert SECRET not in outcome.out + outcome.err + Path("out/0/case.log").read_text()


FORKING = """
import multiprocessing, sys
from bench.direct import DirectLoader

loader = DirectLoader(sys.argv[1], 50)
total = sum(batch.x.values().numpy().sum() for batch in loader)

def check():
    assert sum(batch.x.values().numpy().sum() for batch in loader) == total > 0

child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
child.start()
child.join(60)
sys.exit(child.exitcode != 0)
"""


@pytest.mark.parametrize("name", ["h5ad/a.h5ad", "zarr/a.zarr", "lzf.h5ad"])
def test_a_forked_child_reads_a_bucket_through_connections_of_its_own(s3, name):
    s3.files.put(write("lzf.h5ad", sp.csr_matrix(counts(200, 50)), compression="lzf"), "atlas/lzf.h5ad")
    command = [sys.executable, "-c", FORKING, f"s3://atlas/{name}"]
    done = subprocess.run(command, env=os.environ | s3.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
