"""The scripts that `bench tune` prints really run, and give the rows of the data."""

import ast
import inspect
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import scipy.sparse as sp
import torch
from upath import UPath

from bench import Request, Stored
from bench.datasets.files import Files
from bench.datasets.generated import Generated
from bench.loaders import annbatch
from bench.loaders.base import Loader
from bench.stores.prepare import Data
from bench.system.redact import redact
from bench.writers.cache import Cache
from support import CONF, EVERY_LOADER, counts, write
from support.loading import LOADERS, built, loader_named
from support.s3 import SECRET, running_s3

pytestmark = pytest.mark.slow

X = counts(100, 12) + (counts(100, 12, seed=1) == 0)
X[:, 0] = range(1, 101)  # So each row is unlike the others, and none is empty.
REQUEST = Request(batch_size=32)
SKETCH = Stored((Path("/data/a"),), X.shape, row_bytes=48)


@pytest.fixture(scope="module")
def stored_as(tmp_path_factory):
    """Gives `X` in a format, from a sparse or a dense file with an awkward name. Each store is written once."""
    folder = tmp_path_factory.mktemp("snippets")
    files = {
        "sparse": write(folder / "it's sparse.h5ad", sp.csr_matrix(X), kind=["a", "b"] * 50),
        "dense": write(folder / "it's dense.h5ad", X, kind=["a", "b"] * 50),
    }

    def prepare(store, layout="sparse"):
        dataset = Files(str(files[layout]), label="kind")
        return Data(dataset, built("store", store), Cache(folder / "cache")).prepare().stored

    return prepare


def script_of(loader, stored, request=REQUEST):
    return loader.resolve(stored, request).snippet(stored, request)


def last_batch(script):
    """Run the script in this process, check that it writes no file, and return its `x` as a dense tensor."""
    Path("train.py").write_text(script)
    before = set(Path().iterdir())
    x = runpy.run_path("train.py", run_name="__main__")["x"]
    assert set(Path().iterdir()) == before
    assert x.device == torch.device("cpu")
    return x.to_dense()


def assert_rows_of_x(batch):
    assert len(batch) > 0
    assert batch.tolist() == X[batch[:, 0].long().numpy() - 1].tolist()


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("layout", ["sparse", "dense"])
@pytest.mark.parametrize("name", LOADERS)
def test_each_script_runs_on_local_files(name, layout, stored_as):
    loader = loader_named(name)
    assert_rows_of_x(last_batch(script_of(loader, stored_as(loader.formats[0], layout))))


def test_each_streaming_loaders_script_reads_a_bucket(stored_as, tmp_path):
    """All in one new process, since libraries keep their first connection."""
    loaders = {name: loader_named(name) for name in LOADERS if loader_named(name).streams}
    scripts = []
    with running_s3(tmp_path) as (environment, bucket):
        for name, loader in loaders.items():
            for layout in ("sparse", "dense"):
                stored = stored_as(loader.formats[0], layout)
                urls = [f"s3://atlas/{name}/{layout}/{path.name}" for path in stored.paths]
                for path, url in zip(stored.paths, urls, strict=True):
                    bucket.put(str(path), url, recursive=path.is_dir())
                remote = replace(stored, paths=tuple(map(UPath, urls)), remote=True)
                scripts.append(Path(f"train_{name}_{layout}.py"))
                scripts[-1].write_text(script_of(loader, remote))
        run_each = (
            "import runpy, sys, torch\n"
            "for script in sys.argv[1:]:\n"
            "    torch.save(runpy.run_path(script, run_name='__main__')['x'].to_dense(), script + '.pt')"
        )
        run_python("-c", run_each, *scripts, **environment)
    for script in scripts:
        assert SECRET not in script.read_text()
        assert_rows_of_x(torch.load(f"{script}.pt"))


@pytest.mark.parametrize("name", EVERY_LOADER)
def test_each_script_names_the_device(name):
    script = script_of(loader_named(name), SKETCH, replace(REQUEST, device="cuda:0"))
    constants = {node.value for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Constant)}
    assert "cuda:0" in constants
    assert "cpu" not in constants


def test_annbatchs_script_is_the_measured_code_and_runs_spawned_workers_without_this_project(stored_as):
    loader = loader_named("annbatch", chunk_size=16, use_torch_loader=True, num_workers=1)
    script = script_of(loader, stored_as("zarr_shuffled"))
    assert inspect.getsource(annbatch.build_loader) in script
    Path("train.py").write_text(f"import sys\nsys.modules['bench'] = None\n{script}\n    print(x.shape[1])")
    assert run_python("train.py") == "12\n"


def test_the_default_script_finds_a_users_plain_class_and_hides_its_secret(cache, monkeypatch):
    stored = Data(Generated(100, 12), built("store", "h5ad"), cache).prepare().stored
    with monkeypatch.context() as patch:
        patch.syspath_prepend(CONF)
        from faulty import Faulty

    script = Loader.snippet(Faulty(delay_ms=1, api_token=SECRET), stored, REQUEST)
    assert SECRET not in script
    assert redact(script) == script
    assert "delay_ms=1," in script
    monkeypatch.delitem(sys.modules, "faulty")
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder != CONF])
    Path("opened").touch()  # This loader keeps a log there.
    assert last_batch(script).shape == (100 % 32, 12)


def test_the_default_script_is_short_lines_without_defaults_or_signatures():
    url = UPath(f"https://127.0.0.1/a.h5ad?signature={SECRET}")
    stored = replace(SKETCH, paths=(url,), label="kind", categories=tuple(f"kind {n}" for n in range(200)))
    script = script_of(loader_named("scdataset"), stored)
    assert max(map(len, script.splitlines())) <= 120
    assert not [text for text in (SECRET, "world_size", "item_shape", "details") if text in script]


def test_the_base_class_imports_no_array_library():
    code = "import sys, bench.loaders.base; print(*{'numpy', 'pandas', 'torch'} & sys.modules.keys())"
    assert run_python("-c", code).strip() == ""
