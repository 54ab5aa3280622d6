"""A planned case as a Hydra job. The job carries its whole config, so that it never reads the YAML again."""

import copy
import functools
import itertools
import math
import os
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import TaskFunction
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import DictConfig, OmegaConf, open_dict

from bench.campaign.app import HydraApp
from bench.campaign.build import Config, build_case
from bench.campaign.case_config import CaseConfig, needs_resolving
from bench.campaign.overrides import key_of
from bench.campaign.search_path import make_importable
from bench.console import explained
from bench.datasets.cut import Cut
from bench.datasets.files import Files
from bench.datasets.lamin import Lamin
from bench.datasets.outline import Outline
from bench.plan import Plan, PlannedCase
from bench.redact import redact
from bench.results.folder import CaseFolder
from bench.results.turns import rounds
from bench.trial.tasks import Tasks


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
    config = OmegaConf.create({"hydra": hydra, **_without_tracking(planned.config)})
    config.hydra.job.num = planned.number
    config.hydra.job.id = planned.number  # A launcher that has ids of its own replaces this.
    config.hydra.sweeper.turn = turn
    return config


def make_launcher(app: HydraApp, config: DictConfig, folder: CaseFolder, task: TaskFunction) -> Launcher:
    """The launcher that the config names, set up to run this one job in this folder."""
    config.hydra.sweep.dir = str(folder.path)
    config.hydra.sweep.subdir = "."
    config.hydra.output_subdir = None  # `folders.begin` has saved those files, without the credentials in them.
    loader: Any = _FrozenConfigLoader(_Importable(app))
    context = replace(app.context, config_loader=loader)
    if config.hydra.sweeper.turn is not None:
        hooks: Any = _HooksOfTheCase(app.context.callbacks, folder)
        context = replace(context, callbacks=hooks)
    return Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)


def measuring_job(app: HydraApp, plan: Plan, planned: PlannedCase) -> Callable[[], object]:
    """The call that hydra-submitit-launcher would submit for this case."""
    return functools.partial(_call, _launcher_on_a_node(app, plan, planned), Singleton.get_state())


def job_of_turns(app: HydraApp, plan: Plan, cases: Sequence[PlannedCase]) -> Callable[[], object]:
    """One call that measures all these cases, by turns."""
    launchers = {plan.folder(planned): _launcher_on_a_node(app, plan, planned, turn=0) for planned in cases}
    return functools.partial(_take_turns, launchers, Singleton.get_state())


def reopen_if_requeued(folders: Sequence[CaseFolder]) -> None:
    """As the job was ended, it may have seen a trial or another task die, and called that a case's result."""
    if "SLURM_RESTART_COUNT" in os.environ:
        for folder in folders:
            folder.reopen()


def preparing_job(
    app: HydraApp, stores: Sequence[tuple[PlannedCase, Sequence[CaseFolder]]]
) -> Callable[[], str | None]:
    """A call that writes each case's store. `stores` also gives the folders of the cases that wait for it."""
    configs = [(_without_tracking(_for_a_node(planned, downloads=True)), waiting) for planned, waiting in stores]
    return functools.partial(_prepare, _Importable(app), configs)


def die_when_cancelled() -> None:
    """submitit ignores SIGTERM, so a cancelled job would hold its node until SLURM's SIGKILL."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _launcher_on_a_node(app: HydraApp, plan: Plan, planned: PlannedCase, turn: int | None = None) -> Launcher:
    on_a_node = replace(planned, config=_for_a_node(planned, downloads=False))
    return make_launcher(app, job_config(on_a_node, turn), plan.folder(planned), app.task)


def _call(launcher: Any, hydras_state: Any) -> Any:
    return launcher([], "hydra.sweep.dir", launcher.config.hydra.job.num, "", hydras_state)


def _take_turns(launchers: Mapping[CaseFolder, Any], hydras_state: Any) -> None:
    """Each of the job's tasks runs this. The leader says whose turn it is, since it writes the results."""
    folders = list(launchers)
    tasks = Tasks.of_this_job(folders[0], math.inf, on_slurm=True)
    tasks.scratch.mkdir(exist_ok=True)
    if tasks.is_leader:
        reopen_if_requeued(folders)
    schedule = (folders.index(folder) for _, own in rounds(folders) for folder in own)
    for turn in itertools.count(1):
        position = tasks.gather(f"turn{turn}", next(schedule, None) if tasks.is_leader else None, time_limit=False)[0]
        if position is None:
            return
        launcher = copy.copy(launchers[folders[position]])
        launcher.config = copy.deepcopy(launcher.config)  # Hydra makes a job's config read-only.
        launcher.config.hydra.sweeper.turn = turn
        try:
            _call(launcher, hydras_state).return_value  # noqa: B018 (this raises what the task raised)
        except Exception as error:
            if not tasks.is_leader:
                raise
            traceback.print_exc()
            folders[position].end_without_result("failed", explained(error))


def _prepare(importable: object, stores: Sequence[tuple[Config, Sequence[CaseFolder]]]) -> str | None:
    """A store that cannot be written ends the cases that wait for it, and its problem is returned."""
    die_when_cancelled()
    problem = None
    for config, waiting in stores:
        try:
            build_case(config).data.prepare()
        except Exception as error:
            traceback.print_exc()
            problem = explained(error)
            for folder in waiting:
                folder.end_without_result("failed", f"Its data could not be prepared: {problem}")
    return problem


def _for_a_node(planned: PlannedCase, *, downloads: bool) -> Config:
    """The config, with a dataset for which a node needs no LaminDB, and no bucket once its files are downloaded.

    `downloads` says that this job is the one that downloads them if need be.
    """
    data = planned.case.data
    dataset = data.dataset.uncut if isinstance(data.dataset, Cut) else data.dataset
    files = dataset.files() if isinstance(dataset, Lamin) else dataset
    if type(files) is not Files:
        return planned.config
    section = asdict(files) | {"_target_": "bench.datasets.files.Files"}
    download = _download_of(files)
    if download and (not downloads or data.cache.find(download[0])):
        copy = {"files": asdict(files), "entry": download[0], "planned": asdict(download[1])}
        section = copy | {"_target_": "bench.datasets.downloaded.Downloaded"}
    return planned.config | {"dataset": section}


@functools.cache
def _download_of(files: Files) -> tuple[str, Outline] | None:
    """The name of their copy, and their outline. Both take requests, and many cases share them."""
    return (recipe.name, files.outline()) if (recipe := files.recipe()) else None


def _without_tracking(config: Config) -> Config:
    """Only the launching side logs, so a job need not carry a tracking server's credentials."""
    return {key: value for key, value in config.items() if key not in ("mlflow", "lamin")}


class _Importable:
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

    def __init__(self, importable: _Importable) -> None:
        self._importable = importable

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: Sequence[str]) -> DictConfig:
        return master_config  # Each job has a launcher of its own, which was set up with that job's config.
