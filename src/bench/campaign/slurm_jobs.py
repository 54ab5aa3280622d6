"""The calls that are pickled for SLURM's nodes: to measure one case, to measure many by turns, and to write stores."""

import copy
import functools
import itertools
import math
import os
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from hydra.core.singleton import Singleton
from hydra.plugins.launcher import Launcher

from bench.campaign.build import Config, build_case
from bench.campaign.jobs import HydraApp, Importable, job_config, make_launcher, without_tracking
from bench.datasets.base import Outline
from bench.datasets.files import Files
from bench.datasets.lamin import Lamin
from bench.plan.campaign import Plan, PlannedCase, rounds
from bench.results.folder import CaseFolder
from bench.system.console import explained
from bench.trial.protocol import Tasks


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
    configs = [(without_tracking(_for_a_node(planned, downloads=True)), waiting) for planned, waiting in stores]
    return functools.partial(_prepare, Importable(app), configs)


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
    schedule = (folders.index(folder) for own in rounds(folders) for folder in own.folders)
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
    dataset = data.dataset.uncut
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
