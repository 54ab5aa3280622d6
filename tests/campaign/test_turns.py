"""The cases of a campaign take turns, and one that is cut short loses no trial."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench.campaign import local
from bench.plan.campaign import in_order
from bench.results.findings import Findings
from bench.results.folder import CaseFolder, load_cases
from support import CONF, QUICK, RECORDED, results_in, runs_of, until
from support.results import made_up

pytestmark = pytest.mark.slow

CLOCKED = [*QUICK, "loader=clocked", "hardware=cpu", "repeats=3", "hydra.sweep.dir=out", "-m"]

STEP_OF_A_CLOCKED_MODEL = """
import clocked

def make(n_genes, n_classes, device, seconds_per_row):
    return lambda batch: clocked.pass_time(len(batch.x) * seconds_per_row)
"""


def turns():
    return "".join(Path("turns").read_text().split()) if Path("turns").exists() else ""


@pytest.mark.parametrize("n_cases", [2, 3, 4, 7, 20])
def test_each_round_has_every_case_once_and_in_another_order_than_the_last(n_cases):
    orders = [in_order(range(n_cases), number) for number in range(6)]
    assert orders[0] == list(range(n_cases))
    assert all(sorted(order) == orders[0] for order in orders)
    assert all(orders[number] != orders[number + 1] for number in range(5))


def test_equal_cases_tie_on_a_machine_that_slows_by_6_percent_in_each_trial(mine):
    results = mine(*CLOCKED, "loader.name=a,b,c,d", "loader.drift=0.06", RECORDED).all_ok(4)
    assert turns() == "abcd" + "bcda" + "cdab"
    rates = [result["metrics"]["samples_per_sec"] for result in results]
    assert max(rates) / min(rates) == pytest.approx(1.06, rel=0.001)
    [group] = Findings(load_cases([Path("out")])).groups
    assert list(group.ranks.values()) == ["1="] * 4
    events = map(json.loads, Path("events").read_text().splitlines())
    assert sorted(event[1:] for event in events if event[0] == "job_end") == list(map(list, enumerate(rates)))


@pytest.mark.parametrize(("wobble", "n_trials"), [(0.001, 3), (0.06, 5), (0.5, 10)])
def test_by_default_only_cases_that_are_too_close_to_call_get_more_rounds(mine, wobble, n_trials):
    command = [*CLOCKED, "repeats=null", "loader.name=a,b,c", f"loader.wobble={wobble}"]
    outcome = mine(*command, RECORDED)
    results = outcome.all_ok(3)
    assert [len(result["trials"]) for result in results[:2]] == [n_trials] * 2
    assert len(results[2]["trials"]) == (3 if wobble < 0.5 else 5)
    assert ("too noisy to tell" in outcome.out) == (n_trials == 10)
    events = [json.loads(line) for line in Path("events").read_text().splitlines()]
    rates = [[number, result["metrics"]["samples_per_sec"]] for number, result in enumerate(results)]
    assert sorted(event[1:] for event in events if event[0] == "job_end") == rates
    assert len(runs_of(results[0]["campaign"])) == 3
    assert not mine(*command, "resume=true").results


def test_a_number_of_repeats_is_kept_however_noisy(mine):
    results = mine(*CLOCKED, "repeats=4", "loader.name=a,b", "loader.wobble=0.5").all_ok(2)
    assert [len(result["trials"]) for result in results] == [4, 4]


@pytest.mark.parametrize(("wobble", "n_trials", "tag"), [(0.001, 3, "false"), (20, 10, "unknown")])
def test_a_case_alone_goes_on_while_its_waiting_is_open(mine, wobble, n_trials, tag):
    Path("train.py").write_text(STEP_OF_A_CLOCKED_MODEL)
    seconds = 1e-5 if tag == "false" else 2e-2
    model = ["workload.model=train.make", f"workload.model.seconds_per_row={seconds}"]
    [result] = mine(*CLOCKED, "repeats=null", f"loader.wobble={wobble}", *model).all_ok(1)
    [run] = runs_of(result["campaign"])
    assert (len(result["trials"]), run.data.tags["keeps_model_busy"]) == (n_trials, tag)


def test_a_case_leaves_the_rounds_when_it_fails_or_has_its_repeats(mine):
    outcome = mine(*CLOCKED, "loader=faulty", "loader.fault=raise,null", "repeats=1,2")
    assert outcome.statuses == ["failed", "ok", "failed", "ok"]
    assert [line.split()[0] for line in Path("opened").read_text().splitlines()] == ["raise", "None"] * 2 + ["None"]
    assert [len(result["trials"]) for result in outcome.results] == [0, 1, 0, 2]


def test_later_rounds_say_how_long_the_rest_will_take(mine, monkeypatch):
    monkeypatch.setattr(local, "time", SimpleNamespace(monotonic=lambda: 600 * len(turns())))
    printed = mine(*CLOCKED, "repeats=2,3").err.splitlines()
    assert [line for line in printed if line.startswith("Round")] == [
        "Round 1 of 3",
        "Round 2 of 3, with about 30 min to go",
        "Round 3 of 3, with about 10 min to go",
    ]


def test_starting_over_removes_the_trials_files_and_none_of_the_users():
    folder = CaseFolder(Path("run"))
    users = [folder.path / name for name in ("trial-notes.npz", "trial-1-edited.npz", "artifacts/trial-1-rank-0.txt")]
    folder.artifacts(1, 0).mkdir(parents=True)
    for file in (*users, folder.trial_arrays(0), folder.trial_arrays(1)):
        file.touch()
    folder.begin(made_up([10]))
    kept = {*users, folder.trial_arrays(0), folder.path / "artifacts", folder.path / "pending.json"}
    assert set(folder.path.rglob("*")) == kept


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_campaign_that_is_stopped_in_a_round_shows_its_trials_and_goes_on_from_them(launch, mine, bench, stop):
    command = [*CLOCKED, "loader.name=a,b,c", "loader.waits_in_turn=4"]
    launcher = launch(*command, "--config-dir", CONF)
    until(lambda: turns() == "abc" + "bc")
    assert bench("sync", "out").out.count("running (10,000 so far)") == 3
    launcher.send_signal(stop)
    printed = launcher.finish().out + bench("sync", "out").out
    before = results_in("out")
    assert [(result["status"], len(result["trials"])) for result in before] == [("ok", 1), ("ok", 2), ("ok", 1)]
    assert all(text in printed for text in ("10,000", "interrupted. Complete it with resume=true"))

    after = mine(*command, "resume=true").all_ok(3)
    assert turns() == "abc" + "bc" + "ca" + "cab"
    for old, new, folder in zip(before, after, sorted(Path("out").glob("[012]")), strict=True):
        assert (new["trials"][: len(old["trials"])], len(new["trials"])) == (old["trials"], 3)
        assert len(list(folder.glob("trial-*.npz"))) == 3
        assert "interrupted" not in str(new["warnings"])
    assert len(runs_of(after[0]["campaign"])) == 3


def test_trials_from_another_kind_of_machine_are_not_gone_on_from(mine):
    command = [*CLOCKED, "loader.name=a,b", "repeats=2"]
    mine(*command).all_ok(2)
    for number, processor in enumerate(["Another processor", None]):
        folder = CaseFolder(Path("out", str(number)))
        result = folder.read()
        result.trials.pop()
        result.trials[0].node = "elsewhere"
        result.host["cpu"] = processor or result.host["cpu"]
        folder.save(result)
    other_kind, same_kind = mine(*command, "resume=true").all_ok(2)
    assert "elsewhere" not in str(other_kind)
    assert "Its trials ran on elsewhere and " in str(same_kind["warnings"])
