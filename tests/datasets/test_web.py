"""Files on a real web server."""

import functools
import http.server
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from fsspec.implementations.http import HTTPFileSystem

from bench.cells.errors import InputError
from bench.datasets.files import Files
from bench.direct import DirectLoader
from bench.stores.prepare import Data
from bench.system.redact import redact
from support import QUICK, counts, free_port, write
from support.formats import in_order
from support.loading import built
from support.web import serving

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:These files are read in chunks")]

X = counts(200, 50)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "both").mkdir()
    for name in ("a.h5ad", "a.zarr", "both/a.h5ad", "both/b.zarr"):
        write(folder / name, sp.csr_matrix(X), layers={"twice": 2 * X}, kind=pd.Categorical(["a", "b"] * 100))
    for layers in folder.glob("**/*.zarr/zarr.json"):  # Without this, only index pages say what a group holds.
        layers.write_text('{"zarr_format": 3, "node_type": "group"}')
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with serving(folder, free_port()) as url:
        yield url


@pytest.mark.parametrize(
    "path", ["plain/a.h5ad", "plain/a.h5ad?v=2", "plain/a.zarr", "plain/a.zarr/", "indexed/a.zarr"]
)
def test_direct_reads_a_file_or_a_zarr_with_or_without_index_pages(url, path):
    assert np.array_equal(in_order(DirectLoader(f"{url}/{path}", label="kind")), X)
    assert np.array_equal(in_order(DirectLoader(f"{url}/{path}", layer="twice")), 2 * X)


def test_a_folder_with_an_index_page_is_listed_and_a_collection_needs_none(url, folder, cache):
    assert DirectLoader(f"{url}/indexed/both/").shape == (400, 50)
    [part] = Data(Files(str(folder / "a.h5ad")), built("store", "zarr_shuffled"), cache).prepare().stored.paths
    part.parent.rename(folder / "collection.zarr")
    assert DirectLoader(f"{url}/plain/collection.zarr").shape == (200, 50)


def test_a_campaign_streams_or_downloads_them(url, bench):
    paths = f"dataset.path={url}/plain/a.h5ad,{url}/plain/a.zarr"
    streamed = bench(*QUICK, "dataset=files", paths, "loader=scdataset", "loader.num_workers=0", "-m").all_ok(2)
    assert [result["conditions"]["streamed"] for result in streamed] == [True, True]
    download = [*QUICK, "dataset=files", "dataset.stream=false", "loader=direct"]
    bench(*download, f"dataset.path={url}/plain/a.h5ad").all_ok(1)
    assert bench(*download, f"dataset.path={url}/plain/a.zarr").refused("dataset.stream=true")


def test_an_absent_file_and_a_server_without_ranges_are_named(url, folder):
    with pytest.raises(InputError, match=r"404.*Check the address"):
        DirectLoader(f"{url}/plain/absent.h5ad")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(InputError, match="does not send parts of a file"):
            DirectLoader(f"http://127.0.0.1:{server.server_port}/a.h5ad")
        server.shutdown()


def test_a_file_is_not_searched_for_links_which_can_mean_reading_all_of_it(url, monkeypatch):
    monkeypatch.setattr(HTTPFileSystem, "_ls_real", None)
    assert DirectLoader(f"{url}/indexed/a.h5ad").shape == X.shape


def test_azures_container_is_no_credential():
    """It gets as far as asking for the package that reads it."""
    url = "abfs://container@account.dfs.core.windows.net/a.h5ad"
    assert redact(url) == url
    with pytest.raises(InputError, match="Install its fsspec package"):
        Files(url).outline()
    assert redact("abfs://me:hunter2@account/a") == "abfs://***@account/a"
