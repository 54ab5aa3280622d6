import csv
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from bench import load_results
from bench.cli import main
from bench.report.figures import pareto_front
from support import QUICK, need_isolation, need_module, runs_of
from support.browser import looked_at
from support.results import made_up, saved

mlflow = need_module("mlflow")

SCRIPT = "</script><script>alert(1)</script><a href='x'>"


@pytest.mark.slow
def test_a_campaign_ends_with_a_report_that_draws_offline_and_goes_to_mlflow(bench):
    grid = [
        "loader=annbatch,scdataset",
        "loader.chunk_size=64,256",
        "loader.preload_nchunks=16,32",
        "loader.block_size=4,64",
    ]
    results = bench(*QUICK, *grid, "repeats=2", "page_cache=asis", "hydra.sweep.dir=out", "-m").all_ok(6)

    def download(page):
        for name, start in (("SVG", b"<svg"), ("PNG", b"\x89PNG")):
            with page.expect_download() as pending:
                page.get_by_role("button", name=name).first.click()
            assert Path(pending.value.path()).read_bytes().startswith(start)

    text, figures = looked_at("out/report.html", download)
    assert {
        "ranking",
        "speed-mixing",
        "speed-memory",
        "by-loader-block_size",
        "map-annbatch",
        "batch-time",
        "latency",
        "memory",
    } <= {*figures}
    assert all(words in text for words in ("the fastest", "out_of_core", results[0]["versions"]["torch"]))

    frame = load_results("out")
    assert frame["samples_per_sec"].tolist() == [result["metrics"]["samples_per_sec"] for result in results]
    assert frame["loader.chunk_size"].tolist()[:4] == [64, 64, 256, 256]
    for table in (pd.read_parquet("out/results.parquet"), pd.read_csv("out/results.csv")):
        assert table["samples_per_sec"].tolist() == pytest.approx(frame["samples_per_sec"].tolist())
    [carrier] = [run for run in runs_of(results[0]["campaign"]) if "report" in run.data.tags]
    assert "campaign/report.html" in [
        file.path for file in mlflow.MlflowClient().list_artifacts(carrier.info.run_id, "campaign")
    ]

    [again] = bench(*frame["command"][0].split()[1:]).all_ok(1)
    assert again["key"] == results[0]["key"]


@pytest.mark.slow
def test_names_stay_text_and_no_target_is_run(bench):
    hostile = [
        made_up([10, 11], loader=name, varied={"loader.chunk_size": size})
        for name in (SCRIPT, "=1+1")
        for size in (SCRIPT, "@x")
    ]
    hostile.append(made_up([], status="failed", reason=f"-2+3 {SCRIPT} | x"))
    for result in hostile:
        result.arguments = []  # A command stands in a block of code, where nothing needs escaping.
        result.config["loader"]["_target_"], result.config["dataset"]["label"] = "os.abort", "${oc.env:HOME}"
    saved("out", hostile)
    assert bench("report", "out", "--format", "md,json", "--format", "yaml").status == 0

    def no_links(page):
        assert page.locator(".figure a").count() == 0
        assert "<script>alert(1)" in page.locator("#ranking").text_content()

    assert SCRIPT in looked_at("out/report.html", no_links)[0]
    with Path("out/results.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {"'=1+1", "'@x", "${oc.env:HOME}"} <= {*cells}
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert "<script>" not in Path("out/report.md").read_text()
    records = json.loads(Path("out/results.json").read_text())
    assert records == yaml.safe_load(Path("out/results.yaml").read_text())
    assert records[2]["loader"] == "=1+1"


@pytest.mark.parametrize("damage", ['{"status": "ok", "tri', "[]", "", "\0\0\0"], ids=repr)
def test_a_damaged_result_is_named_and_passed_over(capfd, damage):
    saved("out", [made_up([1, 2]), made_up([3, 4])])
    Path("out/0/result.json").write_text(damage)
    Path("out/1/trial-0.npz").write_text(damage)
    assert main(["report", "out"]) == 0
    assert "0/result.json is damaged" in capfd.readouterr().err
    assert len(pd.read_csv("out/results.csv")) == 1


@pytest.mark.slow
def test_a_campaign_where_everything_failed_says_so_and_why(bench):
    saved(
        "out",
        [made_up([], status=status, reason=f"because it {status}") for status in ("failed", "skipped", "invalid")],
    )
    assert "Nothing was measured (1 failed, 1 skipped, 1 invalid)" in bench("report", "out").out
    text, figures = looked_at("out/report.html")
    assert figures == []
    assert all(f"because it {status}" in text for status in ("failed", "skipped", "invalid"))


def test_the_pareto_front_holds_the_cases_that_none_beats_in_both():
    cases = [
        made_up([rate], metrics={"peak_memory_mb": memory})
        for rate, memory in [(9, 50), (8, 60), (7, 20), (6, 20), (5, 10)]
    ]
    assert [result.rates[0] for result in pareto_front(cases, "peak_memory_mb")] == [9, 7, 5]


def test_figures_export_as_files(launch):
    need_isolation()
    saved("out", [made_up([1, 2]), made_up([3, 4], loader="other")])
    assert launch("report", "out", "--format", "svg,png").finish().status == 0
    assert "other" in Path("out/figures/01-ranking.svg").read_text()
    assert "batch 1024, cache warm" in Path("out/figures/01-ranking.svg").read_text()
    assert Path("out/figures/02-speed-mixing.png").read_bytes().startswith(b"\x89PNG")


def test_wrong_input_is_refused(bench):
    Path("empty").mkdir()
    assert bench("report", "absent").refused("absent is not a folder")
    assert bench("report", "empty").refused("no results")
    assert bench("report", "empty", "--format", "jsno").refused("Did you mean json?")


@pytest.mark.slow
def test_report_and_compare_import_neither_torch_nor_hydra():
    saved("out", [made_up([1, 1.01, 1])])
    code = (
        "import sys; from bench.cli import main; assert main(['report', 'out']) == main(['compare', 'out', 'out']) == "
        "0;"
        "sys.exit(sorted({'torch', 'hydra', 'omegaconf', 'mlflow', 'anndata'} & sys.modules.keys()) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""
