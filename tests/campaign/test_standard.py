"""`bench sweep=standard`: its cases, and the folder that it leaves."""

import getpass
import json
import platform
from pathlib import Path

import pytest

from bench import allocation
from bench.campaign import standard
from bench.campaign.composer import open_composer, searching
from bench.campaign.expand import expand
from bench.cells.errors import InputError
from bench.results.standard import JOBS, load_runs
from bench.trial.machine import Cuda
from support import EVERY_LOADER, ROOT
from support.pbmc import put_counts


def cases(*arguments, config_dir=None):
    """By loader, job and kind of settings."""
    with searching(config_dir=config_dir and Path(config_dir).absolute()), open_composer() as composer:
        configs = expand(composer, ["sweep=standard", *arguments])
    return {
        (config.choices["loader"], *(config.settings["standard"][key] for key in ("job", "settings"))): config
        for config in configs
    }


def test_the_leaders_do_every_job_at_their_defaults_and_with_their_best_settings():
    found = cases("hardware=cpu")
    assert {(loader, job) for loader, job, kind in found if kind == "defaults"} == {
        (loader, job) for loader in ("direct", "annbatch", "scdataset", "scvi") for job in JOBS
    }
    assert not any("changed" in config.settings["standard"] for config in found.values())
    assert [found["annbatch", "one_pass", kind].settings["loader"]["chunk_size"] for kind in ("defaults", "best")] == [
        256,
        1024,
    ]
    assert [found["annbatch", job, "defaults"].choices["store"] for job in ("one_pass", "converted")] == [
        "auto",
        "zarr_compact",
    ]
    assert ("direct", "converted", "best") not in found  # It would be the same case again.


def test_every_file_of_best_settings_is_for_a_loader_that_has_those_settings():
    with_best = {loader for loader, _, kind in cases("hardware=cpu", "loader=glob(*)") if kind == "best"}
    files = {file.stem for file in (ROOT / "conf/best").glob("*.yaml")}
    assert files <= set(EVERY_LOADER)
    assert with_best >= {"annbatch", "scdataset", "cellstream"}


@pytest.mark.parametrize(
    ("arguments", "cpus", "gpus", "copies", "ranks"),
    [
        ([], 2, 0, 36, 2),
        ([], 16, 1, 64, 1),
        ([], 256, 8, 80, 8),
        (["hardware=cpu"], 16, 8, 64, 2),
        (["hardware=slurm_gpu", "hardware.gpus=4", "hardware.cpus=12"], 256, 0, 48, 4),
    ],
)
def test_it_fits_the_machine(monkeypatch, arguments, cpus, gpus, copies, ranks):
    monkeypatch.setattr(allocation, "limits", lambda: allocation.Limits(cpus, 10**10, None))
    monkeypatch.setattr(standard, "probe_cuda", lambda: Cuda(("A GPU",) * gpus))
    node = cases("loader=direct", *arguments)["direct", "node", "defaults"].settings
    assert (node["dataset"]["copies"], node["hardware"]["ranks"]) == (copies, ranks)
    assert "changed" not in node["standard"]


def test_a_users_own_data_does_the_jobs_and_is_marked_as_a_change():
    found = cases("hardware=cpu", "loader=direct", "dataset=tiny", "batch_size=64", "data_dir=elsewhere")
    assert {config.choices["dataset"] for config in found.values()} == {"tiny"}
    assert {config.settings["standard"]["changed"] for config in found.values()} == {"batch_size dataset"}


@pytest.mark.parametrize(
    ("best", "message"),
    [
        ("one_pas: {store: zarr}", "one_pas, which is no job. Did you mean one_pass"),
        ("one_pass: {batch_size: 65536}", "may set only loader.NAME"),
        ("one_pass: {loader.num_workers: [1, 2]}", "several values for loader.num_workers"),
    ],
)
def test_best_settings_cannot_change_a_job_or_be_a_search(best, message):
    for name, text in {"loader": "defaults: [scdataset]", "best": best}.items():
        Path("mine", name).mkdir(parents=True)
        Path("mine", name, "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        cases("hardware=cpu", "loader=mine", config_dir="mine")


@pytest.mark.slow
def test_it_runs_leaves_a_folder_that_names_no_place_or_person_and_resumes(bench, cache, tmp_path):
    put_counts(cache)
    command = ["sweep=standard", "loader=direct", "hardware=cpu", f"data_dir={cache.root}", "hydra.sweep.dir=out"]
    command += ["dataset.copies=1", "dataset.studies=2", "repeats=1", "max_seconds=0.3", "batch_size=64"]
    outcome = bench(*command)
    results = outcome.all_ok(5)
    assert {result["config"]["standard"]["version"] for result in results} == {1}
    assert all(result["audit"]["rows_checked_for_values"] for result in results)
    assert "Use dataset.copies=" in outcome.out
    assert "cannot be published, since it departs from the standard in: batch_size" in outcome.out

    [(folder, run)] = load_runs([Path("out")]).items()
    assert [file.name for file in folder.iterdir()] == ["run.json"]
    text = (folder / "run.json").read_text()
    assert not any(word in text for word in (str(tmp_path), str(ROOT), f'"{platform.node()}"', getpass.getuser()))
    [corpus], [node] = run.table("corpus", "best"), run.table("node", "best")
    assert (corpus.figures.job_n_obs, corpus.figures.converting_seconds, node.figures.ranks) == (3000, 0, 2)

    again = bench(*command, "resume=true")
    assert (again.status, again.results) == (0, [])
    assert json.loads((folder / "run.json").read_text()) == json.loads(text)
