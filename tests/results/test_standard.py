"""The folder of a standard run: how it ranks, what it leaves out, and the page that is made of several."""

import json
import re
from pathlib import Path

import pytest

from bench.report.answers import answers
from bench.results.standard import JOBS, Check, load_runs, run_of
from support import ROOT
from support.results import by_turns, findings_of, in_place, made_up


def case(loader, rate, job="one_pass", settings="defaults", converting=None, **more):
    metrics = {"conversion_seconds": converting or 0, "mixing": 1} | more.pop("metrics", {})
    result = made_up([0.99 * rate, rate, 1.01 * rate], loader, {"epochs": 1}, metrics=metrics, **more)
    result.config["standard"] = {"version": 1, "job": job, "settings": settings}
    return result if converting or result.status != "ok" else in_place(result)


def whole_run(**host):
    results = by_turns(*(case(loader, rate, job) for job in JOBS for loader, rate in {"a": 900, "b": 100}.items()))
    for result in results:
        result.host |= host
    return run_of(results)


def ranks(run, kind):
    return [(entry.rank, entry.loader) for entry in run.table("one_pass", kind)]


def test_the_whole_job_decides_and_best_settings_are_ranked_apart():
    run = run_of(
        by_turns(
            case("in_place", 1000),
            case("converts", 9000, converting=10**4),
            case("tuned", 100),
            case("tuned", 5000, settings="best"),
            case("in_order", 10**6, metrics={"mixing": 0}),
            case("absent", 1, status="skipped"),
        )
    )
    unranked, absent = (None, "in_order"), (None, "absent")
    assert ranks(run, "defaults") == [unranked, ("1", "in_place"), ("2", "tuned"), ("3", "converts"), absent]
    assert ranks(run, "best") == [unranked, ("1", "tuned"), ("2", "in_place"), ("3", "converts"), absent]


def test_a_job_of_one_epoch_does_not_show_the_rate_of_kept_rows():
    [entry] = run_of([case("a", 9000, metrics={"first_epoch_samples_per_sec": 50})]).table("one_pass", "best")
    assert (entry.figures.samples_per_sec, entry.figures.rates) == (50, [50] * 3)


def test_the_advice_for_too_few_copies_is_a_setting_that_their_dataset_has():
    result = made_up([99, 100, 101])
    result.config["dataset"]["copies"], result.dataset.whole_n_obs = 2, 10**8
    result.conditions.least_n_obs = 3 * result.dataset.n_obs
    [command] = [point.command for point in answers(findings_of(result))[0].points if point.topic == "At scale"]
    assert "dataset.copies=6" in command.split()
    assert "n_obs" not in command


def test_paths_and_hosts_stay_behind():
    result = case("a", 100, reason="/home/ada/x failed", warnings=["node17 was busy"])
    result.host["name"], result.trials[0].node, result.config["data_dir"] = "node17", "node17", "/home/ada"
    result.arguments += ["--config-dir", "/home/ada", "loader.cache=/home/ada", "hardware.account=ada", "loader.n=4"]
    result.config["loader"] |= {"cache": "/home/ada", "n": 4}
    run = run_of([result])
    assert not re.search(r"\bada\b|node17", run.model_dump_json())
    assert run.entries[0].settings == "cache=... n=4"


def test_only_a_whole_unchanged_run_can_be_published():
    run = whole_run()
    assert run.problems() == []
    assert run.model_copy(update={"entries": run.entries[:-1]}).problems() == ["the best table of node is not whole"]
    brief = case("a", 100)
    del brief.trials[1:]
    assert "a has too few trials in one_pass" in run_of([brief]).problems()
    elsewhere = case("b", 100)
    elsewhere.host["cpu"] = "Another"
    assert "several kinds of machine" in run_of([case("a", 100), elsewhere]).problems()[0]


def test_two_runs_on_one_machine_and_day_get_folders_of_their_own():
    runs = [run_of([case("a", 100, campaign=campaign)]) for campaign in ("morning", "evening", "evening")]
    assert len({run.save(Path()) for run in runs}) == 2


def test_machines_stay_apart_on_the_page_and_their_names_stay_text(bench):
    with_gpu = whole_run(gpu="<b>Made-up</b> GPU", cpus=64)
    checks = with_gpu.model_copy(update={"entries": [], "checks": [Check(check="the kernel", found="61%", met=True)]})
    for run in (whole_run(), with_gpu, checks):
        run.save(Path("results"))
    outcome = bench("report", "results", "--format", "markdown")
    assert outcome.status == 0, outcome.err
    page = Path("results/report.html").read_text()
    sections = page.split("<section")[1:]
    assert sorted(("Made-up" in own, "the kernel" in own, own.count("<table")) for own in sections) == [
        (False, False, 5),
        (True, True, 6),
    ]
    assert "<b>Made-up" not in page + Path("results/report.md").read_text()


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "version 2 of the standard"), ({"host": "node17"}, "is damaged (host")]
)
def test_an_unknown_version_or_field_is_refused(bench, change, message):
    file = whole_run().save(Path("results")) / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    outcome = bench("report", "results")
    assert (outcome.status, message in outcome.err) == (2, True)


def test_each_published_folder_is_one_whole_run():
    folders = [path for path in (ROOT / "results").iterdir() if path.is_dir()]
    runs = load_runs([ROOT / "results"])
    assert folders
    assert {folder: run.problems() for folder, run in runs.items()} == {folder: [] for folder in folders}
    assert {file.name for folder in folders for file in folder.iterdir()} == {"run.json"}


def test_the_manual_shows_what_is_published(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import publish

    stale = [path.name for path, content in publish.files().items() if path.read_text() != content]
    assert stale == [], "Run: python benchmarks/publish.py"
