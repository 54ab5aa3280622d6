"""The workloads that time a store itself."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bench import Request
from bench.contracts import Invalid
from bench.datasets.generated import Generated
from bench.stores.h5ad import H5ad
from bench.stores.prepare import Data
from bench.workloads.write import Write
from support import need_deeplake, own_warnings

pytestmark = pytest.mark.slow

BRIEF = ["repeats=1", "n_samples=-1", "batch_size=100", "hydra.sweep.dir=out", "-m"]
STORES = "store=h5ad,zarr,zarr_shuffled,tiledb,deeplake"


def test_each_store_is_read_and_written_and_reported_in_its_own_units(bench):
    need_deeplake()
    command = ["dataset=tiny", "dataset.n_obs=450", "workload=read,write", "workload.pattern=full,sequential,random"]
    outcome = bench(*command, STORES, "workload.warmup_seconds=0", "data_dir=data", *BRIEF)
    for result in outcome.all_ok(20):
        metrics = result["metrics"]
        assert result["trials"][0]["samples"] == 450
        assert metrics["mb_per_sec"] / metrics["samples_per_sec"] == pytest.approx(800 / 1e6, rel=0.1)
        assert metrics["store_size_mb"] > 0.01
        assert "mixing" not in metrics
        assert not own_warnings(result)
    assert not list(Path("data").glob("write-*"))
    assert all("MB/s" in text and "workload write" in text for text in [Path("out/report.html").read_text()])
    assert set(pd.read_csv("out/results.csv")["workload"]) == {"read", "write"}


def test_a_store_that_does_not_read_back_is_invalid(cache):
    @dataclass(frozen=True)
    class Lossy(H5ad):
        def write(self, source, columns, folder, advance):
            return super().write(Generated(50, 20, seed=1).source(cache), columns, folder, advance)

    data = Data(Generated(50, 20), Lossy(), cache, converts=False)
    with (
        pytest.raises(Invalid, match="read back"),
        Write().open(data, data.prepare().stored, Request(batch_size=8)) as epochs,
    ):
        list(epochs(0))


def test_images_are_compressed_read_and_iterated(bench):
    need_deeplake()
    images = ["dataset=images", "dataset.n_obs=120", "dataset.size=32", *BRIEF]
    results = bench(*images, "workload=write,read", "store=png,deeplake").all_ok(4)
    assert results[0]["metrics"]["store_size_mb"] < 0.95 * 120 * 32 * 32 * 3 / 1e6
    iterated = bench(*images, "loader=deeplake", "loader.framework=pytorch,tensorflow", "hydra.sweep.dir=other").all_ok(
        2
    )
    assert [result["conditions"]["store"] for result in iterated] == ["deeplake", "deeplake_dense"]


def test_a_folder_of_images_is_labelled_by_its_subfolders(bench, cache):
    from bench.datasets.images import Images

    for index, (kind, mode) in enumerate([("cat", "RGB"), ("cat", "L"), ("dog", "RGBA")]):
        Path("pets", kind).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9 + index, 7), (80 * index,) * 3).convert(mode).save(f"pets/{kind}/{index}.png")
    source = Images("pets", size=4).source(cache)
    assert list(source.labels) == ["cat", "cat", "dog"]
    assert source.take(np.arange(3)).mean(axis=1).tolist() == [0, 80, 160]
    Path("pets/dog/3.png").write_text("broken")
    assert bench("dataset=images", "dataset.path=pets", "workload=write", "store=png").refused("3.png")
