"""What a Hydra user expects of any Hydra application."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from bench.campaign.folders import begin
from bench.campaign.jobs import job_config
from bench.results.folder import CaseFolder
from support import CONF, QUICK, RECORDED, ROOT, counts, need_module, results_in, runs_of, write
from support.planning import planned

CHEAP = [*QUICK, "loader=faulty", "hardware=cpu"]


def events():
    return [json.loads(line) for line in Path("events").read_text().splitlines()]


def case_folders(root):
    return sorted(str(file.parent.relative_to(root)) for file in Path(root).rglob("result.json"))


def peeking(name, expression, preload=()):
    """Write a loader that prints `expression` to its case's log, and return the arguments that choose it."""
    Path("mine/loader").mkdir(parents=True, exist_ok=True)
    Path(f"mine/loader/{name}.yaml").write_text(f"_target_: {name}.Peek")
    Path(f"mine/{name}.py").write_text(
        "import os\nfrom bench.loaders.anndata_backed import AnndataBacked\n"
        f"class Peek(AnndataBacked):\n    preload = {preload!r}\n"
        "    def open(self, stored, request):\n"
        f"        print('sees', {expression})\n"
        "        return super().open(stored, request)\n"
    )
    return ["--config-dir", "mine", f"loader={name}", "hardware=cpu"]


def test_nothing_imports_hydras_internals():
    assert not [file for file in (ROOT / "src").rglob("*.py") if "hydra._internal" in file.read_text()]


def test_the_plugin_costs_other_hydra_programs_no_import_of_ours():
    code = (
        "import sys; from hydra.core.plugins import Plugins; Plugins.instance(); "
        "print('hydra_plugins.loaderbench' in sys.modules, 'bench' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


def test_info_shows_the_users_folder_and_no_credentials(launch):
    outcome = launch("--info", "--config-dir", CONF, "loader=faulty", "loader.api_token=hunter2").finish()
    assert outcome.status == 0
    assert all(text in outcome.out for text in ("CampaignSweeper", f"file://{CONF}", "loader/faulty", "api_token"))
    assert "hunter2" not in outcome.out


def test_hydras_help_lists_its_flags(bench):
    outcome = bench("--hydra-help")
    assert outcome.status == 0
    assert "--shell-completion" in outcome.out


@pytest.mark.slow
def test_bash_completes_options_and_keys():
    script = """
        eval "$(bench -sc install=bash)"
        for COMP_LINE in "bench loader=scd" "bench loader=scdataset loader.bl"; do
            words=($COMP_LINE)
            COMP_POINT=${#COMP_LINE} COMP_CWORD=$((${#words[@]} - 1)) hydra_bash_completion
            echo "${COMPREPLY[@]}"
        done
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    lines = subprocess.check_output(["bash", "-c", script], env=environment, text=True).splitlines()
    assert [line.split() for line in lines] == [["loader=scdataset", "loader=scdl"], ["loader.block_size="]]


def test_each_case_of_a_sweep_can_be_shown(bench):
    outcome = bench("loader=annbatch,scDataset", "-m", "loader.chunk_size=8", "--cfg", "job", "-p", "loader")
    annbatch, scdataset = map(yaml.safe_load, outcome.out.split("# @package loader\n")[1:])
    assert (annbatch["chunk_size"], "chunk_size" in scdataset) == (8, False)


def test_a_config_path_comes_before_the_built_in_configs(bench):
    Path("mine/dataset").mkdir(parents=True)
    Path("mine/experiment.yaml").write_text("defaults: [config, _self_]\nbatch_size: 77\n")
    Path("mine/dataset/tiny.yaml").write_text("defaults: [small, _self_]\nn_obs: 500\nn_vars: 20\nnnz_per_row: 5\n")
    [result] = bench("-cp", "mine", "-cn", "experiment", *QUICK, "loader=anndata_backed", "hardware=cpu").all_ok(1)
    assert (result["config"]["batch_size"], result["dataset"]["n_obs"]) == (77, 500)
    assert result["arguments"][:4] == ["--config-path", str(Path("mine").absolute()), "--config-name", "experiment"]


def test_a_saved_config_replays_as_the_same_case(bench):
    command = [*QUICK, "loader=scdataset", "loader.num_workers=0", "hardware=cpu", "+note=first"]
    [first] = bench(*command, "hydra.run.dir=first").all_ok(1)
    outcome = bench("--config-path", "first/.hydra", "--config-name", "config")
    [again] = outcome.all_ok(1)
    assert (again["key"], again["config"], again["loader"]) == (first["key"], first["config"], "scdataset")
    assert "HYDRA" not in outcome.out
    assert "batch_size: 64" in bench("--config-dir", "first/.hydra", "batch_size=64", "--cfg", "job").out


def test_a_replay_asks_for_the_credentials_that_were_not_saved(mine):
    mine(*CHEAP, "loader.api_token=hunter2", "hydra.run.dir=first").all_ok(1)
    assert mine("-cp", "first/.hydra").refused("loader.api_token=")
    assert mine("-cp", "first/.hydra", "loader.api_token=hunter2", "dry_run=true").out.startswith("faulty")


def test_a_slurm_case_replays_on_slurm_with_its_setup_and_its_variables(bench):
    settings = ["hardware.partition=cpu", r'hardware.setup=["export X=\${Y}"]', "hydra.launcher.comment=again"]
    [case] = planned("dataset=tiny", "hardware=slurm_cpu", "detach=true", "+hydra.job.env_set.A=b", *settings)
    begin(case, CaseFolder(Path("first")))
    script = bench("-cp", "first/.hydra", "dry_run=true").out
    assert all(text in script for text in ("--partition=cpu", "export X=${Y}", "--comment=again"))
    assert "A: b" in bench("-cp", "first/.hydra", "--cfg", "hydra", "-p", "hydra.job.env_set").out


def test_variables_tell_cases_apart_and_notes_do_not():
    Path("mine/sweep").mkdir(parents=True)
    Path("mine/sweep/threads.yaml").write_text("grids: [+hydra.job.env_set.THREADS: 1, +hydra.job.env_set.THREADS: 4]")
    one, four = (case.result for case in planned("sweep=threads", config_dir="mine"))
    assert [one.name, four.name] == [f"annbatch hydra.job.env_set.THREADS={count}" for count in (1, 4)]
    [plain], [noted] = planned(), planned("+note=x", "+api_token=hunter2")
    assert plain.result.key == noted.result.key not in (one.key, four.key)
    assert "hunter2" not in repr(job_config(noted))


def test_the_run_dir_can_be_named_for_all_overrides_and_a_sweep_can_be_added(mine):
    command = [*CHEAP, "hydra.run.dir=runs/${hydra.job.override_dirname}", "batch_size=6000"]
    mine(*command).all_ok(1)
    assert case_folders("runs") == [",".join(sorted([*CHEAP, "batch_size=6000"]))]
    assert "20 cases" in mine("dataset=tiny", "+sweep=annbatch", "dry_run=true").err


def test_sweeper_params_can_be_typed(bench):
    assert "2 cases" in bench("dataset=tiny", "+hydra.sweeper.params.seed='3,4'", "dry_run=true").err


def test_a_note_is_kept_logged_and_usable_in_other_settings(mine):
    [result] = mine(*CHEAP, "+note=after the upgrade", "+size=50", "batch_size=${size}").all_ok(1)
    assert (result["config"]["note"], result["config"]["batch_size"]) == ("after the upgrade", 50)
    assert runs_of(result["campaign"])[0].data.params["note"] == "after the upgrade"
    assert mine(*result["arguments"], "dry_run=true").status == 0


def test_a_sweep_calls_the_hooks_and_numbers_its_jobs_even_if_one_fails(mine):
    outcome = mine(*CHEAP, "loader.fault=null,raise", "hydra.mode=MULTIRUN", RECORDED)
    assert (outcome.statuses, outcome.status) == (["ok", "failed"], 1)
    [root] = Path("multirun").absolute().glob("*/*")
    rate = outcome.results[0]["metrics"]["samples_per_sec"]
    assert events() == [["multirun_start"], ["job_end", 0, rate], ["job_end", 1, None], ["multirun_end", str(root)]]


def test_a_single_run_calls_the_hooks_of_a_run_too(mine):
    [result] = mine(*CHEAP, "--run", RECORDED).all_ok(1)
    assert [event[0] for event in events()] == ["multirun_start", "run_start", "job_end", "run_end", "multirun_end"]
    assert events()[3][1] == result["metrics"]["samples_per_sec"]


def test_the_mode_and_the_run_dir_may_come_from_a_config(mine, bench):
    Path("mine").mkdir()
    Path("mine/sweeping.yaml").write_text("defaults: [config, _self_]\nhydra: {mode: MULTIRUN}")
    Path("mine/placed.yaml").write_text("defaults: [config, _self_]\nhydra: {run: {dir: here}, output_subdir: saved}")
    assert "2 cases" in bench("-cd", "mine", "-cn", "sweeping", "seed=0,1", "dry_run=true").err
    bench("-cd", "mine", "-cn", "placed", *QUICK, "loader=anndata_backed", "hardware=cpu").all_ok(1)
    assert Path("here/result.json").exists()
    assert Path("here/saved/config.yaml").exists()


def test_subdir_names_the_folders_and_the_campaign_still_resumes_and_syncs(mine, bench):
    command = [*CHEAP, "hydra.sweep.dir=out", "hydra.sweep.subdir=size${batch_size}/${hydra.job.num}", "-m"]
    mine(*command, "batch_size=100,200").all_ok(2)
    mine(*command, "batch_size=200,300", "resume=true").all_ok(1)
    assert case_folders("out") == ["size100/0", "size200/1", "size300/2"]
    Path("out/report.html").unlink()
    assert "Report: out/report.html" in bench("sync", "out").out
    assert len({result["campaign"] for result in results_in("out")}) == 1


def test_override_dirname_has_the_cases_values_and_no_credentials(mine):
    exclude = "hydra.job.config.override_dirname.exclude_keys=[dataset,repeats,n_samples,workload.warmup_seconds]"
    subdir = ["hydra.sweep.dir=out", "hydra.sweep.subdir=${hydra.job.override_dirname}", exclude]
    mine(*CHEAP, "loader.api_token=hunter2", "seed=7", *subdir).all_ok(1)
    assert case_folders("out") == ["hardware=cpu,loader.api_token=***,loader=faulty,seed=7"]


def test_chdir_moves_the_trial_and_leaves_relative_paths_their_meaning(bench):
    write("a.h5ad", counts())
    data = [*QUICK[1:3], "dataset=files", "dataset.path=a.h5ad", "hydra.job.chdir=true"]
    bench(*peeking("peek_cwd", "os.getcwd()"), *data, "hydra.run.dir=out").all_ok(1)
    assert f"sees {Path('out').absolute()}\n" in Path("out/case.log").read_text()
    bench(*data, "workload=write", "store=zarr").all_ok(1)


def test_env_set_reaches_what_libraries_read_on_import(launch):
    loader = peeking("peek_env", "os.environ['WHO'], __import__('early').WHO", preload=("early",))
    Path("mine/early.py").write_text("import os\nWHO = os.environ.get('WHO')")
    command = [*loader, *QUICK, "seed=1,2", "-m", "+hydra.job.env_set.WHO=case${hydra.job.num}", "hydra.sweep.dir=out"]
    launch(*command, path=["mine"]).finish().all_ok(2)
    assert "sees case0 case0" in Path("out/0/case.log").read_text()
    assert "sees case1 case1" in Path("out/1/case.log").read_text()


def test_the_joblib_launcher_runs_one_case_at_a_time(launch):
    need_module("hydra_plugins.hydra_joblib_launcher")
    command = ["--config-dir", CONF, *CHEAP, "seed=0,1", "-m", "hydra/launcher=joblib", RECORDED]
    first, second = launch(*command).finish().all_ok(2)
    assert first["ended"] <= second["started"]
    assert [event[1] for event in events() if event[0] == "job_end"] == [0, 1]


@pytest.mark.slow
def test_submitit_local_runs_one_case_at_a_time_with_the_gpus_in_sight(bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    loader = peeking("peek_gpus", "os.environ['CUDA_VISIBLE_DEVICES']")
    first, second = bench(*loader, *QUICK, "hydra/launcher=submitit_local", "seed=0,1", "-m").all_ok(2)
    assert first["ended"] <= second["started"]
    assert [log.read_text().count("sees 3,5") for log in Path().rglob("case.log")] == [1, 1]


def test_a_launchers_setting_reaches_cases_whose_hardware_is_swept(bench):
    outcome = bench("dataset=tiny", "hardware=slurm_cpu,slurm_gpu", "hydra.launcher.comment=x", "-m", "dry_run=true")
    assert [script.count("--comment=x") for script in outcome.out.split("Measuring")[1:]] == [1, 1]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("hydra/sweeper=optuna -m", ["hydra/sweeper=optuna", "bench tune"]),
        ("hydra.sweeper.max_batch_size=2", ["hardware.max_jobs"]),
        ("--run -m", ["only one"]),
        ("--run sweep=annbatch", ["only one"]),
        ("--run seed=0,1", ["Add -m"]),
        ("--experimental-rerun config.pickle", ["-cp"]),
        ("-cp absent", ["not a folder"]),
        ("seed=0,1 -m hydra.sweep.subdir=same", ["both", "hydra.job.num"]),
        ("hydra.sweep.subdir=../x", ["outside"]),
        ("hydra.sweep.subdir=${absent}", ["Cannot resolve", "absent"]),
        ("hydra.sweep.subdir=" + "x" * 300, ["255 bytes"]),
        ("hardware=slurm_cpu sweep=direct dry_run=true hydra.launcher.coment=x", ["coment"]),
        ("hardware=slurm_cpu dry_run=true +hydra.launcher.coment=x", ["Did you mean comment?"]),
        ("sweep=direct hydra.launcher.comment=x", ["comment"]),
        ("hardware=slurm_cpu dry_run=true hydra.launcher.comment=${nope}", ["nope"]),
        ("hydra.job.env_copy=[NOT_SET_ANYWHERE]", ["NOT_SET_ANYWHERE"]),
        ("seed=${nope} --cfg job --resolve", ["nope"]),
        ("+tune.budget_seconds=5", ["tune.KEY=VALUE"]),
        ("+hydra.callbacks.mine._target_=nowhere.Callback", ["nowhere.Callback"]),
    ],
)
def test_what_cannot_be_honoured_is_refused(bench, command, words):
    assert bench("dataset=tiny", *command.split()).refused(*words)
    assert not Path("multirun").exists()


@pytest.mark.parametrize(("argument", "words"), [("hydra/sweeper=basic", "same grid"), ("--resolve", "no effect")])
def test_what_is_harmless_but_not_done_gets_a_warning(bench, argument, words):
    outcome = bench("dataset=tiny", "seed=0,1", "-m", "dry_run=true", argument)
    assert (outcome.status, words in outcome.err, "2 cases" in outcome.err) == (0, True, True)


def test_a_sweeper_that_a_config_chooses_is_refused_too(bench):
    Path("mine/hydra/sweeper").mkdir(parents=True)
    Path("mine/hydra/sweeper/other.yaml").write_text("_target_: hydra_plugins.other.Sweeper")
    Path("mine/search.yaml").write_text("defaults:\n- config\n- _self_\n- override hydra/sweeper: other")
    assert bench("-cd", "mine", "-cn", "search", "-m").refused("hydra/sweeper=other")
