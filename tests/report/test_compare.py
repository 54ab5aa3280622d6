import json
import shlex
from pathlib import Path

import pytest

from support import QUICK
from support.results import by_turns, made_up, saved


@pytest.mark.slow
def test_a_loader_that_was_slowed_on_purpose_is_flagged(mine, bench):
    common = ["loader=faulty", *QUICK, "repeats=3", "batch_size=500"]
    mine(*common, "loader.delay_ms=20", "hydra.sweep.dir=old").all_ok(1)
    mine(*common, "loader.delay_ms=60", "hydra.sweep.dir=new").all_ok(1)
    slower = bench("compare", "old", "new")
    assert (slower.status, "Regression: faulty is" in slower.out) == (1, True)
    assert "loader.delay_ms: 20 -> 60" in slower.out
    assert bench("compare", "old", "new", "--threshold", "90%").status == 0
    faster = bench("compare", "new", "old")
    assert (faster.status, "faster" in faster.out) == (0, True)


def test_cases_match_by_their_settings_and_one_that_broke_fails_the_gate(bench):
    def case(size, **fields):
        return made_up([size, size + 0.01], varied={"loader.chunk_size": size}, **fields)

    saved("old", [case(8), case(64, versions={"annbatch": "1"}), case(256)])
    saved("new", [case(256, status="invalid", reason="Wrong labels"), case(64, versions={"annbatch": "2"})])
    outcome = bench("compare", "old", "new")
    assert outcome.status == 1
    assert "no clear difference" in next(line for line in outcome.out.splitlines() if "chunk_size=64" in line)
    for line in (
        "Lost: annbatch chunk_size=8",
        "version.annbatch: 1 -> 2",
        "chunk_size=256 is now invalid: Wrong labels",
    ):
        assert line in outcome.out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (made_up([1_001_825]), made_up([10_151]), "bench loader=annbatch repeats=5"),
        (made_up([100]), made_up([100]), "bench loader=annbatch repeats=5"),
        (made_up([1000, 3000]), made_up([400, 1100]), "seems 62% slower"),
        (made_up([1000, 3000]), made_up([1000, 3000]), "could be 96% slower"),
        (made_up([1000, 1010]), made_up([940, 950]), "seems 6% slower"),
        (made_up([100, 101]), made_up([900, 901], too_short=True), "window was too short"),
        (made_up([100, 101], cache="cold"), made_up([900, 901]), "cache cold against warm"),
    ],
    ids=[
        "a fall with one trial",
        "one trial",
        "a fall amid noise",
        "only noise",
        "near the threshold",
        "a short window",
        "unlike conditions",
    ],
)
def test_a_gate_that_cannot_judge_does_not_pass(bench, old, new, words):
    saved("old", [old]), saved("new", [new])
    outcome = bench("compare", "old", "new")
    assert (outcome.status, words in outcome.out, "No case was" in outcome.out) == (3, True, False), outcome.out


def test_a_case_matches_whatever_its_automatic_setting_came_to(bench):
    for folder, came_to in ("old", 16), ("new", 32):
        cases = [made_up([100, 101], varied={"loader.preload_nchunks": asked}) for asked in (None, 8)]
        cases[0].conditions.loader_settings = {"preload_nchunks": came_to}
        saved(folder, cases)
    outcome = bench("compare", "old", "new")
    assert (outcome.status, "Only in" in outcome.out, "preload_nchunks: 16 -> 32" in outcome.out) == (0, False, True)


def test_wrong_input_is_refused(bench):
    saved("old", [made_up([1, 2])]), saved("other", [made_up([1, 2], loader="scdataset")])
    assert bench("compare", "old", "other").refused("No case is in both")
    assert bench("compare", "old", "old", "--threshold", "10").refused("10%")


@pytest.mark.parametrize(
    ("side", "harm", "status", "words"),
    [
        ("new", Path.unlink, 1, "Lost: other has no result in new"),
        ("new", lambda file: file.write_text("{}"), 1, "new/1: its result is damaged"),
        ("old", lambda file: file.write_text("{}"), 3, "old/1: its result is damaged"),
        ("old", Path.unlink, 0, "Only in new: other"),
    ],
    ids=["missing", "damaged", "its baseline damaged", "added"],
)
def test_a_case_that_was_lost_never_passes(bench, side, harm, status, words):
    for folder in "old", "new":
        saved(folder, [made_up([100, 100.1]), made_up([50, 50.1], "other")])
    harm(Path(side, "1/result.json"))
    outcome = bench("compare", "old", "new", "--json", "gate.json")
    assert (outcome.status, words in outcome.out) == (status, True), outcome.out
    assert json.loads(Path("gate.json").read_text())["passed"] == (status == 0)


def test_the_command_that_would_settle_two_builds_measures_both_by_turns(bench):
    def build(name, rates):
        variables = {"hydra": {"job": {"env_set": {"PYTHONPATH": name}}}}
        arguments = ["--config-dir", "a=b", "loader=annbatch", f"+hydra.job.env_set.PYTHONPATH={name}", "repeats=3"]
        return made_up(rates, varied=variables, arguments=arguments)

    saved("builds", by_turns(build("release", [100, 110, 90]), build("branch", [110, 90, 95])))
    outcome = bench("compare", "builds", "--threshold", "10%", "--json", "gate.json")
    gate = json.loads(Path("gate.json").read_text())
    assert (outcome.status, gate["outcome"], gate["commands_to_settle"][0] in outcome.out) == (3, "unknown", True)
    assert shlex.split(*gate["commands_to_settle"])[1:] == [
        *("--config-dir", "a=b", "loader=annbatch", "+hydra.job.env_set.PYTHONPATH=release,branch", "repeats=17", "-m")
    ]


def test_the_ends_of_an_interval_have_the_same_decimals_and_differ(bench):
    saved("old", [made_up([1000, 1000.5, 1001])]), saved("new", [made_up([1000, 1000.5, 1001])])
    assert " 0.999-1.001 " in bench("compare", "old", "new").out


def test_sides_that_differ_in_a_setting_each_get_their_own_command_to_settle_it(bench):
    for side, size in ("old", 256), ("new", 64):
        saved(side, [made_up([100, 150], arguments=[f"loader.chunk_size={size}"], campaign=side)])
    commands = bench("compare", "old", "new").out.splitlines()[-2:]
    assert [command.split()[1] for command in commands] == ["loader.chunk_size=256", "loader.chunk_size=64"]
