"""What Hydra hands to the sweeper, and a planned case as a job that is handed back to Hydra's launcher.

The job carries its whole config, so that it never reads the YAML again.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import DictConfig, OmegaConf, open_dict

from bench.campaign.build import Config
from bench.campaign.composer import CaseConfig, Composer, make_importable, needs_resolving
from bench.campaign.overrides import key_of, overrides_in
from bench.plan.campaign import PlannedCase
from bench.results.folder import CaseFolder
from bench.system.redact import redact

_FOR_THE_SWEEPER = (
    "hydra.mode",
    *(f"hydra.sweeper.{key}" for key in ("command", "single_run", "variables", "original")),
)


@dataclass
class HydraApp:
    """`task` is `bench.main.main`. `config` is composed from the whole command line, without the swept values."""

    context: HydraContext
    task: TaskFunction
    config: DictConfig

    @cached_property
    def composer(self) -> Composer:
        return Composer(self.context.config_loader, self.config.hydra.job.config_name)

    @property
    def hydra_overrides(self) -> list[str]:
        """The cases' overrides that start with `hydra`, which Hydra leaves out of a sweeper's arguments."""
        overrides = overrides_in(self.config.hydra.overrides.hydra)
        swept = overrides_in(self.config.hydra.sweeper.variables)
        return [override for override in overrides if key_of(override) not in _FOR_THE_SWEEPER] + swept

    @property
    def is_single_run(self) -> bool:
        return bool(self.config.hydra.sweeper.single_run)

    @property
    def original(self) -> Path | None:
        """The saved campaign whose cases the command is about, if it names one."""
        folder = self.config.hydra.sweeper.original
        return Path(folder) if folder else None

    def set_folder(self, root: Path) -> None:
        """Let callbacks find the campaign's folder where they expect it."""
        self.config.hydra.sweep.dir = str(root)

    def notify_run_start(self) -> None:
        """Every command is a multirun to Hydra. One without -m also gets the hooks of a single run."""
        if self.is_single_run:
            self.context.callbacks.on_run_start(config=self.config, config_name=self.config.hydra.job.config_name)

    def notify_run_end(self, samples_per_sec: float | None) -> None:
        if self.is_single_run:
            job_return = JobReturn(cfg=self.config, status=JobStatus.COMPLETED)
            job_return.return_value = samples_per_sec
            self.context.callbacks.on_run_end(
                config=self.config, config_name=self.config.hydra.job.config_name, job_return=job_return
            )

    def notify_multirun_end(self) -> None:
        self.context.callbacks.on_multirun_end(config=self.config, config_name=self.config.hydra.job.config_name)


def uses_slurm(hydra: Any) -> bool:
    return str(hydra.launcher._target_).endswith(".SlurmLauncher")


def hydra_settings(case: CaseConfig) -> dict[str, Any]:
    """The `hydra` section, with no credentials in the overrides that it lists."""
    overrides = redact(case.hydra["overrides"])
    job = case.hydra["job"] | {"override_dirname": override_dirname(case, overrides["task"])}
    return case.hydra | {"overrides": overrides, "job": job}


def override_dirname(case: CaseConfig, overrides: Sequence[str]) -> str:
    """`hydra.job.override_dirname` by Hydra's rules. Hydra works it out before a case's values have been set."""
    rules = case.hydra["job"]["config"]["override_dirname"]
    named = sorted(line for line in redact(overrides) if key_of(line) not in rules["exclude_keys"])
    return str(rules["item_sep"].join(named).replace("=", rules["kv_sep"]))


def slurm_launcher_settings(case: CaseConfig) -> dict[str, Any]:
    """What the user has changed under `hydra.launcher`, if that is SLURM's."""
    if not uses_slurm(case.composed.hydra):
        return {}
    stock = asdict(SlurmQueueConf())
    changed = {key: value for key, value in case.hydra["launcher"].items() if value != stock.get(key)}
    if not needs_resolving(changed):
        return changed
    resolved: Any = OmegaConf.to_container(case.in_full().hydra.launcher, resolve=True)
    return {key: resolved[key] for key in changed}


def job_config(planned: PlannedCase, turn: int | None = None) -> DictConfig:
    """Everything that the job's task sees, with Hydra's own section. With a `turn`, the job runs a single trial."""
    hydra = OmegaConf.structured(HydraConf)  # Hydra insists on this type, though its own configs add keys to it.
    with open_dict(hydra):
        hydra.merge_with(planned.hydra)
    config = OmegaConf.create({"hydra": hydra, **without_tracking(planned.config)})
    config.hydra.job.num = planned.number
    config.hydra.job.id = planned.number  # A launcher that has ids of its own replaces this.
    config.hydra.sweeper.turn = turn
    return config


def make_launcher(app: HydraApp, config: DictConfig, folder: CaseFolder, task: TaskFunction) -> Launcher:
    """The launcher that the config names, set up to run this one job in this folder."""
    config.hydra.sweep.dir = str(folder.path)
    config.hydra.sweep.subdir = "."
    config.hydra.output_subdir = None  # `folders.begin` has saved those files, without the credentials in them.
    loader: Any = _FrozenConfigLoader(Importable(app))
    context = replace(app.context, config_loader=loader)
    if config.hydra.sweeper.turn is not None:
        hooks: Any = _HooksOfTheCase(app.context.callbacks, folder)
        context = replace(context, callbacks=hooks)
    return Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)


def without_tracking(config: Config) -> Config:
    """Only the launching side logs, so a job need not carry a tracking server's credentials."""
    return {key: value for key, value in config.items() if key not in ("mlflow", "lamin")}


class Importable:
    """Unpickling this puts the user's folders on `sys.path`.

    A job in another process needs that before it unpickles the rest, which may hold the user's own callbacks.
    """

    def __init__(self, app: HydraApp) -> None:
        self._folders: list[Path] = list(app.composer.user_folders.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return make_importable, (self._folders,)


class _HooksOfTheCase:
    """Stands in for Hydra's callbacks in a turn, so that to them a case is still one job with one result."""

    def __init__(self, callbacks: Any, folder: CaseFolder) -> None:
        self._callbacks = callbacks
        self._folder = folder

    def on_job_start(self, **arguments: Any) -> None:
        if self._folder.read().state == "queued":
            self._callbacks.on_job_start(**arguments)

    def on_job_end(self, **arguments: Any) -> None:
        if self._folder.ended or arguments["job_return"].status != JobStatus.COMPLETED:
            self._callbacks.on_job_end(**arguments)


class _FrozenConfigLoader:
    """Stands in for Hydra's config loader, of which a launcher calls only this method."""

    def __init__(self, importable: Importable) -> None:
        self._importable = importable

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: Sequence[str]) -> DictConfig:
        return master_config  # Each job has a launcher of its own, which was set up with that job's config.
