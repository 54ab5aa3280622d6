"""A release's MLflow database and its unfinished campaign can be carried on with."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from bench import load_results
from bench.results.claims import has_short_window, has_small_sample
from bench.results.folder import CaseFolder
from bench.tracking.tracker import Tracker
from released import DATABASE, HOME, OF_SPEED, V1, V3, V3_COMMANDS, read_json, replace_in_files, restore, unpack
from support import runs_of
from support.planning import planned


def tables():
    with closing(sqlite3.connect("mlflow.db")) as database:
        names = ("experiments", "runs", "tags", "params", "metrics")
        return {name: {*database.execute(f"SELECT * FROM {name}")} for name in names}


def runs_in(folder):
    """The runs of the campaign in this folder, in the restored database."""
    return runs_of(CaseFolder(Path(folder, "0")).read().campaign, database_uri())


def database_uri():
    """Absolute, since MLflow keeps one connection for each URI."""
    return f"sqlite:///{Path.cwd()}/mlflow.db"


def test_a_campaign_that_was_logged_is_not_logged_again(bench):
    restore(V1)
    before = tables()
    outcome = bench("sync", "campaign", "--tracking-uri", DATABASE)
    assert outcome.status == 0, outcome.err
    assert "Logged 0 new" in outcome.out
    assert tables() == before


def test_a_saved_campaign_is_logged_with_all_that_the_release_logged(bench):
    restore(V1)
    released = {run.info.run_id: run for run in runs_in("campaign")}
    assert bench("sync", "campaign", "--tracking-uri", DATABASE, "--experiment", "today").status == 0
    today = {run.data.tags["case_key"]: run for run in runs_in("campaign") if run.info.run_id not in released}
    assert len(today) == len(released) == len(list(Path("campaign").glob("*/result.json")))
    for old in released.values():
        new = today[old.data.tags["case_key"]]
        assert new.info.status == old.info.status
        for kind in ("tags", "params"):
            assert getattr(new.data, kind).items() >= {
                one for one in getattr(old.data, kind).items() if one[1] != "auto"
            }
        same = {name: value for name, value in old.data.metrics.items() if not OF_SPEED.search(name)}
        assert new.data.metrics.keys() >= old.data.metrics.keys()
        assert new.data.metrics.items() >= same.items()


def test_the_ui_finds_its_pages_in_the_database():
    restore(V1)
    [latest] = runs_in("unfinished")
    pages = Tracker(DATABASE, "loaderbench").links().pages
    assert f"experiments/{latest.info.experiment_id}/runs" in pages["Runs"]
    assert f"viewStateShareKey={latest.data.tags['campaign']}" in pages["Comparison"]


def test_an_unfinished_campaign_is_read_reported_and_closed(bench):
    restore(V1)
    done = read_json(Path("unfinished/0/result.json"))
    table = load_results("unfinished")
    assert list(table["loader.block_size"]) == [2, 4]
    assert (table["status"][0], table["samples_per_sec"][0]) == ("ok", done["metrics"]["samples_per_sec"])

    assert bench("report", "unfinished").status == 0
    assert all(f"block_size={size}" in Path("unfinished/report.html").read_text() for size in (2, 4))

    outcome = bench("sync", "unfinished", "--tracking-uri", DATABASE)
    assert (outcome.status, outcome.statuses) == (1, ["failed"]), outcome.err
    assert "resume=true" in outcome.results[0]["reason"]
    assert sorted(run.data.tags["status"] for run in runs_in("unfinished")) == ["failed", "ok"]


@pytest.mark.parametrize(("loader", "key"), [("direct", "c968b6abffda2a7f"), ("annbatch", "c9dcbce60c3428e0")])
def test_a_loader_that_has_gained_settings_keeps_the_key_by_which_its_cases_resume(loader, key):
    [case] = planned("dataset=tiny", "hardware=cpu", "repeats=1", "n_samples=100", f"loader={loader}")
    assert case.result.key == key


def test_resuming_runs_only_the_unfinished_case_and_records_all_that_the_release_did(bench):
    restore(V1)
    done, pending = read_json(Path("unfinished/0/result.json")), read_json(Path("unfinished/1/pending.json"))
    [old] = runs_in("unfinished")

    outcome = bench(*read_json(V1 / "unfinished.json"), "resume=true", f"mlflow.tracking_uri={DATABASE}")
    [result] = outcome.all_ok(1)
    assert (result["key"], result["campaign"]) == (pending["key"], pending["campaign"])
    assert [read_json(file) for file in sorted(Path("unfinished").glob("*/result.json"))] == [done, result]
    assert result.keys() >= done.keys()
    for name in ("conditions", "dataset", "audit", "config"):
        assert result[name].keys() >= done[name].keys()
    assert yaml.safe_load(Path("unfinished/1/.hydra/config.yaml").read_text())["loader"]["block_size"] == 4

    [new] = [run for run in runs_in("unfinished") if run.info.run_id != old.info.run_id]
    for kind in ("tags", "params", "metrics"):
        assert getattr(new.data, kind).keys() >= getattr(old.data, kind).keys()


def test_what_warnings_said_of_a_window_and_a_sample_still_holds(bench):
    result = CaseFolder(V3 / "untrusted/1").read()
    assert (has_short_window(result), has_small_sample(result)) == (True, True)
    assert "No rate can be trusted yet" in bench("report", V3 / "untrusted", "--output", "out").out


def test_a_campaign_under_a_model_is_reported_and_run_again_with_its_saved_genes(bench):
    report = bench("report", V3 / "campaign", "--output", "out")
    assert (report.status, "keeps the model busy" in report.out) == (0, True)
    assert int(re.search(r"page_cache=out_of_core dataset.n_obs=(\d+)", report.out)[1]) > 100_000
    again = bench("rerun", V3 / "campaign", "repeats=1")
    assert [result["conditions"]["job"][:7] for result in again.all_ok(2)] == ["3 genes"] * 2
    assert [result["varied"] for result in again.results] == [{}, {}]
    assert not re.search(r"\[\d/2\] \w+ genes=", again.err)  # The saved file is not part of a case's name.


def test_a_campaign_of_three_repeats_by_default_resumes_from_its_trials(bench):
    unpack(V3 / "data.tar.gz")
    shutil.copytree(V3 / "unfinished", "unfinished")
    replace_in_files(Path("unfinished"), HOME, str(Path.cwd()))
    pending = [read_json(file) for file in sorted(Path("unfinished").glob("*/pending.json"))]
    results = bench(*V3_COMMANDS["unfinished"], "resume=true").all_ok(2)
    assert [result["key"] for result in results] == [case["key"] for case in pending]
    assert min(len(result["trials"]) for result in results) >= 3
