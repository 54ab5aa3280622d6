"""What people type and save, and what they are told when it is wrong."""

from pathlib import Path

import pytest
import torch

from bench.campaign.composer import open_composer
from bench.campaign.expand import expand
from support import CONF, EVERY_LOADER, QUICK, ROOT, counts, write
from support.planning import planned


def names(*arguments, **options):
    return [case.result.name for case in planned(*arguments, **options)]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("loader=anbatch", ["Did you mean annbatch?"]),
        ("loader.chunk_sise=3", ["Did you mean loader.chunk_size?"]),
        ("+loader.chunk_sise=3", ["Did you mean loader.chunk_size?"]),
        ("batchsize=3", ["Did you mean batch_size?"]),
        ("chunk_size=3", ["Did you mean loader.chunk_size?"]),
        ("hardware.rank=2", ["hardware.rank", "Did you mean ranks?"]),
        ("batch_size=many", ["batch_size=many", "integer"]),
        ("batch_size=true", ["batch_size", "number"]),
        ("batch_size=1.5", ["batch_size=1.5"]),
        ("loader.chunk_size=64,0 -m", ["loader.chunk_size=0", "greater than 0"]),
        ("page_cache=hot", ["'warm'"]),
        ("n_samples=0", ["-1"]),
        ("max_seconds=inf", ["finite"]),
        ("n_samples=2,000,000", ["n_samples=2000000"]),
        ("n_samples=2,000,000 -m", ["n_samples=2000000"]),
        ("batch_size=1,2", ["Add -m"]),
        ("batch_size = 2", ["key=value"]),
        ("dataset=files", ["dataset.path="]),
        ("dataset.path=a.h5ad", ["dataset=files"]),
        ("dataset=a.h5ad", ["dataset=files dataset.path=a.h5ad"]),
        ("store=zarr store.compressor=lzf", ["store.compressor=lzf", "'zstd'"]),
        ("store.shard_size=100", ["multiple", "128"]),
        ("sweep=annbatch loader=scdataset", ["only for loader=annbatch"]),
        ("hardware.partition=gpu", ["hardware=slurm_gpu"]),
        ("hardware.stage_dir=${TMPDIR}", ["$NAME"]),
        ("loader=anndata_backed store.shard_size=64", ["h5ad", "store.shard_size"]),
        ("+batchsize=3", ["Did you mean batch_size?"]),
        ("note=x", ["no setting note", "+note="]),
        ("tune.budget_seconds=5", ["no setting tune.budget_seconds"]),
        ("resume=true", ["hydra.sweep.dir"]),
        ("detach=true", ["slurm"]),
        ("dry_run=true,false -m", ["cannot be swept"]),
        ("mlflow.tracking_uri=./mlruns", ["sqlite"]),
        ("--config-dir absent", ["not a folder"]),
        ("dataset=tahoe_like dataset.n_obs=2e6 loader=scdataset", ["GB"]),
    ],
)
def test_a_wrong_command_is_refused_before_any_work(bench, command, words):
    assert bench(*command.split(), "data_dir=data").refused(*words)
    assert not Path("data").exists()
    assert not Path("multirun").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_an_absent_gpu_is_an_error_and_auto_says_that_it_took_the_cpu(bench):
    assert bench(*QUICK, "hardware=gpu").refused("GPU", "hardware=cpu")
    outcome = bench(*QUICK)
    assert outcome.all_ok(1)[0]["conditions"]["device"] == "cpu"
    assert "CPU figures" in outcome.out


def test_loose_spellings_are_understood(bench):
    outcome = bench("dataset=tiny", "loader=scDataset,MappedCollection", "-m", "n_samples=2e6", "dry_run=true")
    assert [line.split()[0] for line in outcome.out.splitlines()[:2]] == ["scdataset", "mapped_collection"]
    [case] = planned("n_samples=2e6")
    assert repr(case.config["n_samples"]) == "2000000"


@pytest.mark.parametrize(
    "name", ["a b.h5ad", "données/é.h5ad", "a(1).h5ad", "x[1].h5ad", "plate=3/a.h5ad", "a,b.h5ad", "it's.h5ad"]
)
def test_a_path_needs_no_quotes(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(name).parent.mkdir(exist_ok=True)
    write(name, counts())
    for typed in (name, f"~/{name}"):
        assert planned("dataset=files", f"dataset.path={typed}")[0].result.dataset.n_obs == 40


def test_a_plain_path_stays_unquoted_in_the_command_that_runs_the_case_again():
    write("a.h5ad", counts())
    assert planned("dataset=files", "dataset.path=a.h5ad")[0].result.arguments[-1] == "dataset.path=a.h5ad"


def test_paths_can_be_listed_or_swept():
    write("é.h5ad", counts()), write("a (2).h5ad", counts(10))
    assert [c.result.dataset.n_obs for c in planned("dataset=files", "dataset.path=[é.h5ad, a (2).h5ad]")] == [50]
    assert [c.result.dataset.n_obs for c in planned("dataset=files", "dataset.path=é.h5ad,a (2).h5ad")] == [40, 10]


@pytest.mark.parametrize(("encoding", "suffix"), [("utf-8-sig", "yaml"), ("utf-8", "yml")])
def test_yaml_saved_on_windows_keeps_its_package_line(encoding, suffix):
    Path("mine/experiment").mkdir(parents=True)
    Path(f"mine/experiment/big.{suffix}").write_bytes("# @package _global_\r\nbatch_size: 77\r\n".encode(encoding))
    assert planned("+experiment=big", config_dir="mine")[0].config["batch_size"] == 77


@pytest.mark.parametrize(
    ("file", "argument"),
    [("experiment/big.yaml", "+experiment=big"), ("loader/big.yml", "loader=big"), ("big.yaml", "--config-name=big")],
)
def test_yaml_in_utf_16_is_refused_with_the_cure_and_only_if_it_is_used(bench, file, argument):
    Path("mine", file).parent.mkdir(parents=True)
    Path("mine", file).write_text("# @package _global_\nbatch_size: 77\n", encoding="utf-16")
    assert bench("--config-dir", "mine", argument).refused("not in UTF-8", "Save")
    assert planned(config_dir="mine")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("annbatch", "chunk_size: 1", ["built-in", "Rename"]),
        ("own", "_target_: nowhere.Loader", ["Cannot import", "nowhere"]),
        ("own", "chunk_size: 1", ["_target_"]),
        ("own", "_target_: [", ["own.yaml"]),
        ("own", "_target_: bench.loaders.annbatch.Annbatch\nchunk_sise: 1", ["Did you mean chunk_size?"]),
        ("own", "_target_: fractions.Fraction", ["subclass of bench.Loader"]),
    ],
)
def test_a_wrong_file_of_ones_own_is_refused(bench, name, content, words):
    Path("mine/loader").mkdir(parents=True)
    Path(f"mine/loader/{name}.yaml").write_text(content)
    assert bench("--config-dir", "mine", f"loader={name}").refused(*words)


@pytest.mark.parametrize("file", sorted((ROOT / "conf").glob("*/*.yaml")), ids=lambda f: f"{f.parent.name}={f.stem}")
def test_every_config_composes(file):
    choice = f"{file.parent.name}={file.stem}"
    needs_data = choice in ("dataset=files", "dataset=tiledb", "dataset=lamin", "dataset=tahoe100m")
    if needs_data:
        with open_composer() as composer:
            assert expand(composer, [choice])
    elif file.parent.name == "best":  # The standard run reads these.
        assert planned("sweep=standard", f"loader={file.stem}", "hardware=cpu")
    else:
        assert planned(choice)


def test_a_setting_goes_to_the_loaders_that_have_it():
    assert names("loader=annbatch,anndata_backed", "loader.chunk_size=64,256") == [
        "annbatch chunk_size=64",
        "annbatch chunk_size=256",
        "anndata_backed",
    ]


def test_a_stores_setting_goes_to_the_stores_that_have_it():
    cases = planned("loader=annbatch,anndata_backed", "store.shard_size=128")
    assert [case.config["store"].get("shard_size") for case in cases] == [128, None]


@pytest.mark.parametrize(
    ("file", "choice", "words"), [("config", "seed=1", "--config-name"), ("sweep/own", "sweep=own", "no grids")]
)
def test_a_file_that_would_have_no_effect_is_refused(bench, file, choice, words):
    Path("mine/sweep").mkdir(parents=True)
    Path(f"mine/{file}.yaml").touch()
    assert bench("--config-dir", "mine", choice).refused(words)


def test_overrides_narrow_a_sweep():
    narrowed = names("sweep=annbatch", "loader.chunk_size=64")
    assert narrowed == [f"annbatch preload_nchunks={count}" for count in (16, 32, 64, 128)]
    cases = planned("sweep=tahoe100m", "loader=scdataset", "batch_size=64")
    assert [(c.result.name, c.config["batch_size"], c.config["n_samples"]) for c in cases] == [
        ("scdataset store=h5ad", 64, 2_000_000),
        ("scdataset store=zarr", 64, 2_000_000),
    ]


def test_several_sweeps_make_one_campaign():
    cases = planned("sweep=annbatch,mapped_collection")
    assert [case.result.loader for case in cases] == ["annbatch"] * 20 + ["mapped_collection"] * 5
    assert len({case.result.campaign for case in cases}) == 1


def test_the_shootout_has_every_loader_and_ones_own():
    assert names("sweep=shootout", config_dir=CONF) == sorted(
        [*EVERY_LOADER, "absent", "clocked", "compiling", "faulty", "faulty_job", "mapping", "on_the_double"]
    )


def test_hydras_own_sweeper_params_are_never_ignored(bench):
    Path("mine/loader").mkdir(parents=True)
    Path("mine/loader/grid.yaml").write_text(
        "# @package _global_\nloader: {_target_: bench.loaders.annbatch.Annbatch}\n"
        "hydra: {sweeper: {params: {loader.chunk_size: '8,16'}}}"
    )
    assert names("loader=grid", config_dir="mine") == ["grid chunk_size=8", "grid chunk_size=16"]
    assert bench("--config-dir", "mine", "loader=grid,scdataset", "-m").refused("sweeper.params", "sweep/")


def test_a_sites_profile_is_one_yaml_and_a_dry_run_prints_its_script(bench):
    Path("site/hardware").mkdir(parents=True)
    Path("site/hardware/site.yaml").write_text(
        "defaults: [slurm_gpu, _self_]\npartition: gpu\naccount: lab\nqos: long\nconstraint: a100\nexclusive: true\n"
        "cpus: 6\nmem_gb: 50\ntimeout_min: 20\nmax_jobs: 2\nsetup: [module load cuda, export HF_TOKEN=hunter2]\n"
    )
    outcome = bench("--config-dir", "site", "hardware=site", "sweep=annbatch", "dry_run=true", "data_dir=data")
    preparing, measuring = outcome.out.split("#!/bin/bash")[1:]
    wanted = "partition=gpu account=lab qos=long constraint=a100 exclusive cpus-per-task=6 mem=50G time=20"
    wanted += " gres=gpu:1 array=0-19%2"
    assert all(f"#SBATCH --{flag}\n" in measuring for flag in wanted.split())
    assert "module load cuda" in measuring
    assert "hunter2" not in outcome.out
    assert "gres" not in preparing
    assert not Path("multirun").exists()


def test_a_job_that_is_too_short_for_its_case_is_refused(bench):
    assert bench("hardware=slurm_cpu", "hardware.timeout_min=1", "max_seconds=60", "dry_run=true").refused(
        "at least 4 minutes"
    )


@pytest.mark.parametrize(
    ("settings", "grows_to", "warmup"),
    [
        ("loader=direct", 120, 0.5),
        ("loader=slaf max_seconds=3", 0, 10),
        ("loader=slaf n_samples=9 workload.warmup_seconds=0", 0, 0),
        ("loader=direct hardware.ranks=2", 0, 0.5),
    ],
)
def test_only_a_default_window_of_one_rank_grows_and_a_loader_may_need_a_longer_warm_up(settings, grows_to, warmup):
    [one] = planned("dataset=tiny", *settings.split())
    assert (one.case.window.grows_to_seconds, one.case.warmup_seconds) == (grows_to, warmup)
