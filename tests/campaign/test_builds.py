"""A result names the code that ran, and two builds with one version number are never taken for one."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest

from bench import load_results
from bench.system.host import Versions
from support import CONF, QUICK, ROOT, results_in

pytestmark = pytest.mark.slow

ON = "+hydra.job.env_set.PYTHONPATH="
PACED = [*QUICK, "loader=paced", "hardware=cpu", "repeats=2", "--config-dir", "mine"]


def build(folder, seconds):
    """A library `pace` with the version 1.0."""
    Path(folder, "pace").mkdir(parents=True, exist_ok=True)
    Path(folder, "pace/__init__.py").write_text(f"__version__ = '1.0'\nSECONDS = {seconds}\n")


@pytest.fixture
def paced():
    """A loader whose rate is set by that library."""
    Path("mine/loader").mkdir(parents=True)
    shutil.copy(Path(CONF, "clocked.py"), "mine")
    Path("mine/loader/paced.yaml").write_text("_target_: paced_loader.Paced")
    Path("mine/paced_loader.py").write_text(
        "from clocked import Clocked\nclass Paced(Clocked):\n"
        "    def seconds_per_row(self):\n        import pace\n        return pace.SECONDS\n"
    )


def test_the_manuals_recipe_runs_each_build_of_a_real_library_and_fails_the_slow_one(launch, bench):
    """The working folder has a third copy, as a checkout does."""
    installed = Path(importlib.util.find_spec("annbatch").origin).parent
    for folder in ("release", "branch", "."):
        shutil.copytree(installed, Path(folder, "annbatch"))
    with Path("annbatch/__init__.py").open("a") as file:
        file.write("\nraise RuntimeError('neither build')\n")
    with Path("branch/annbatch/__init__.py").open("a") as file:
        file.write(
            "\nimport time\n_quick = Loader.__iter__\n"
            "def _slow(self):\n    for batch in _quick(self):\n        time.sleep(0.4)\n        yield batch\n"
            "Loader.__iter__ = _slow\n"
        )
    recipe = (ROOT / "docs/compare.md").read_text()
    measure, compare = (line.split()[1:] for line in re.findall(r"run: (bench .*)", recipe))
    outcome = launch(*measure, *QUICK, "hardware=cpu", "repeats=3").finish()
    release, branch = outcome.all_ok(2)
    assert release["versions"]["annbatch"] == Versions().of(["annbatch"])["annbatch"] != branch["versions"]["annbatch"]
    assert release["versions"]["annbatch"].partition("+")[0] == branch["versions"]["annbatch"].partition("+")[0]
    assert all(f"version.annbatch={result['versions']['annbatch']}" in outcome.out for result in (release, branch))
    assert "Compare: bench compare builds\n" in outcome.out

    judged = bench(*(word.replace('"$GITHUB_STEP_SUMMARY"', "summary.md") for word in compare))
    assert (judged.status, "different code, and took turns" in judged.out) == (1, True)
    assert re.match(r"\*\*.* annbatch.* \d+% slower.*\*\*\n\n\| case \| old \|", Path("summary.md").read_text())


def test_builds_of_two_campaigns_stay_apart_and_an_unchanged_copy_passes(launch, bench, paced):
    for folder, seconds in {"release": 1e-4, "copy": 1e-4, "branch": 2e-4}.items():
        build("lib", seconds)
        shutil.rmtree("lib/pace/__pycache__", ignore_errors=True)
        assert launch(*PACED, f"{ON}lib", f"hydra.sweep.dir=runs/{folder}").finish().status == 0
    branch, copy, release = (result["versions"] for result in results_in("runs"))
    assert release == copy != branch
    assert (release["pace"].startswith("1.0+files."), release["paced_loader"].startswith("files.")) == (True, True)

    assert bench("report", "runs", "--format", "markdown").status == 0
    rows = re.findall(r"\| paced \| version.pace=(\S+) .*?\| ([\d,]+) \|", Path("runs/report.md").read_text())
    assert rows == [(release["pace"], "10,000"), (branch["pace"], "5,000")]

    unchanged = bench("compare", "runs/release", "runs/copy")
    assert (unchanged.status, "the same code" in unchanged.out) == (0, True)
    assert bench("compare", "runs/release", "runs/branch", "--json", "verdict.json").status == 1
    verdict = json.loads(Path("verdict.json").read_text())
    [case] = verdict["cases"]
    assert (verdict["passed"], verdict["same_code"], case["verdict"]) == (False, False, "slower")
    assert (case["ratio"], case["new"]["versions"]) == (pytest.approx(0.5), branch)
    assert bench("compare", "runs", "runs/copy").refused("two builds of pace")
    assert bench("compare", "runs/copy").refused("exactly two builds")


def test_a_resume_after_an_edit_to_the_step_measures_anew_and_keeps_the_earlier_result(mine):
    command = [*QUICK, "hardware=cpu", "workload.model=train.make", "hydra.sweep.dir=out"]
    command += ["loader=faulty", "resume=true"]
    Path("train.py").write_text("def make(n_genes, n_classes, device):\n    return lambda batch: batch.x.sum()\n")
    [first] = mine(*command).all_ok(1)
    assert mine(*command).results == []
    Path("train.py").write_text("def make(n_genes, n_classes, device):\n    return lambda batch: batch.x.mean()\n")
    outcome = mine(*command)
    [second] = outcome.all_ok(1)
    assert "The code of train has changed" in outcome.err
    assert results_in("out") == [first, second]
    assert all(f"version.train={result['versions']['train']}" in outcome.out for result in (first, second))
    assert mine(*command).results == []
    assert load_results("out")["version.train"].nunique() == 2


def test_an_edit_between_two_trials_fails_the_case_and_a_resume_starts_it_over(mine):
    Path("train.py").write_text(
        "import pathlib\ndef make(n_genes, n_classes, device):\n    if not pathlib.Path('edited').exists():\n"
        "        pathlib.Path('edited').touch()\n        with open(__file__, 'a') as file:\n"
        "            file.write('# An edit.')\n    return lambda batch: batch.x.sum()\n"
    )
    command = [*QUICK, "loader=faulty", "hardware=cpu", "workload.model=train.make", "repeats=2", "hydra.sweep.dir=out"]
    [failed] = mine(*command).results
    assert (failed["status"], len(failed["trials"])) == ("failed", 1)
    assert "The code of train changed between its trials" in failed["reason"]
    [again] = mine(*command, "resume=true").all_ok(1)
    assert (again["versions"]["train"] != failed["versions"]["train"], again["trials"][0] != failed["trials"][0]) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        ("good,absent", ["absent", "does not exist"]),
        ("good,checkout", ["annbatch lies in", "checkout/src"]),
        ("good/annbatch", ["annbatch lies in"]),
    ],
)
def test_a_folder_that_would_leave_the_installed_build_to_run_is_refused(bench, folders, words):
    for package in ("good/annbatch", "checkout/src/annbatch"):
        Path(package).mkdir(parents=True)
        Path(package, "__init__.py").touch()
    assert bench(*QUICK, f"{ON}{folders}", "-m").refused(*words)
