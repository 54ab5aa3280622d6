"""The grids of `sweep=standard`: each job for each loader, at its defaults and at its best, fitted to the machine."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from bench import allocation
from bench.campaign.composer import Composer
from bench.campaign.jobs import uses_slurm
from bench.campaign.overrides import Axis, quote, value_of
from bench.cells.errors import InputError, suggest
from bench.datasets.pbmc import VARIABLE_GENES
from bench.results.standard import BEST, DEFAULTS, JOBS, is_loaders_own
from bench.trial.machine import probe_cuda

type Entry = dict[str, Any]  # As under `grids` in a sweep's file.

NAME = "standard"
_JOB, _SETTINGS, _CHANGED = "+standard.job", "+standard.settings", "+standard.changed"
# More CPUs mean more workers and buffers, and a sample must be larger than those. The most keeps all the leaders'
# stores below the size that needs `bench prepare`.
_COPIES_FOR_A_CPU, _FEWEST_COPIES, _MOST_COPIES = 4, 36, 80
_RANKS_WITHOUT_GPUS = 2
# These say who runs and where, and leave the jobs as they are.
_FREE = ("hardware", "data_dir", "timeout_seconds", "resume", "dry_run", "detach", "mlflow", "lamin", "hydra")


def entries(
    composer: Composer, config: DictConfig, jobs: Sequence[Entry], loaders: Sequence[str], typed: Mapping[str, Axis]
) -> Iterator[Entry]:
    """`config` is the one that was composed with the typed choices of groups."""
    changed = sorted(key for key in typed if _changes_the_jobs(key))
    hardware = {key: _first(typed, f"hardware.{key}", config.hardware.get(key)) for key in ("device", "cpus", "gpus")}
    on_slurm = uses_slurm(config.hydra)
    cpus = hardware["cpus"] or (1 if on_slurm else allocation.limits().cpus)
    for job in jobs:
        name, fitted = job[_JOB], dict(job)
        if changed:
            fitted[_CHANGED] = quote(" ".join(changed))
        if "dataset" in typed:  # The user's own data has none of the settings and genes of ours.
            fitted = {key: value for key, value in fitted.items() if not key.startswith("dataset.")}
        elif job["dataset"] == "pbmc":
            fitted["dataset.copies"] = min(max(_COPIES_FOR_A_CPU * cpus, _FEWEST_COPIES), _MOST_COPIES)
        if name == "many_epochs":
            fitted["genes"] = 2000 if "dataset" in typed else quote(str(VARIABLE_GENES))
        if name == "node":
            fitted["hardware.ranks"] = _count_gpus(hardware, on_slurm=on_slurm) or _RANKS_WITHOUT_GPUS
        for loader in loaders:
            best = best_settings(composer, loader).get(name, {})
            defaults = {key: value for key, value in best.items() if name == "converted" and key.startswith("store")}
            yield fitted | {"loader": loader, _SETTINGS: DEFAULTS} | defaults
            if best != defaults:
                yield fitted | {"loader": loader, _SETTINGS: BEST} | best


def best_settings(composer: Composer, loader: str) -> dict[str, Entry]:
    """By the job's name, from best/LOADER.yaml if there is one."""
    if loader not in composer.options("best"):
        return {}
    by_job: Any = OmegaConf.to_container(composer.group_config("best", loader))
    for job, settings in by_job.items():
        if job not in JOBS:
            raise InputError(f"best/{loader}.yaml names {job}, which is no job. {suggest(str(job), JOBS)}")
        if not isinstance(settings, dict) or not all(map(is_loaders_own, settings)):
            raise InputError(
                f"In best/{loader}.yaml, {job} may set only loader.NAME, store, store.NAME and cut_store, "
                "as in {loader.num_workers: 4}."
            )
        for key, value in settings.items():
            if isinstance(value, list) or "," in str(value):
                raise InputError(f"In best/{loader}.yaml, {job} has several values for {key}. Keep the best one.")
    return dict(by_job)


def _changes_the_jobs(key: str) -> bool:
    if key == "hardware.ranks" or key.startswith("hydra.job.env_set"):
        return True
    return key != "loader" and key.replace("/", ".").partition(".")[0] not in _FREE


def _first(typed: Mapping[str, Axis], key: str, default: Any) -> Any:
    return value_of(typed[key].values[0]) if key in typed else default


def _count_gpus(hardware: Mapping[str, Any], *, on_slurm: bool) -> int:
    """On SLURM they are those that a job asks for."""
    if hardware["device"] == "cpu":
        return 0
    return int(hardware["gpus"] or 0) if on_slurm else len(probe_cuda().gpus)
