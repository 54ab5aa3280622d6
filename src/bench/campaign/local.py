"""The runner for this machine. The cases take turns, and it gives Hydra's launcher one turn at a time."""

import dataclasses
import functools
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.types import TaskFunction
from omegaconf import DictConfig
from submitit.core.utils import UncompletedJobError

from bench import allocation
from bench.campaign.jobs import HydraApp, job_config, make_launcher
from bench.campaign.overrides import key_of
from bench.cells.errors import InputError
from bench.contracts import Unsupported
from bench.plan.campaign import Plan, PlannedCase, Runner, rounds
from bench.report.formatting import duration, rate
from bench.report.terminal import outcome
from bench.results.estimator import MOST_ROUNDS
from bench.results.folder import SCRATCH, CaseFolder
from bench.results.schema import Result
from bench.system.console import explained, say
from bench.system.redact import redact
from bench.trial.machine import lock_folder, probe_cuda, usable_gpus
from bench.trial.server import SERVER

_A_YEAR_IN_MINUTES = 525_600


class LocalRunner(Runner):
    def __init__(self, app: HydraApp) -> None:
        self._app = app

    def check(self, cases: Sequence[PlannedCase]) -> list[PlannedCase]:
        for planned in cases:
            _refuse_slurm_settings(planned)
            if "hydra.launcher." in " ".join(planned.hydra["overrides"]["hydra"]):
                make_launcher(self._app, job_config(planned), CaseFolder(Path()), self._app.task)  # It may refuse them.
        on_gpus = [planned for planned in cases if planned.case.hardware.device == "cuda"]
        if on_gpus:
            _start_server(cases)  # Asking about the GPUs would start it without their libraries.
        for planned in on_gpus:
            usable_gpus(planned.case, needed=planned.case.hardware.ranks)
        if cases:
            lock_folder()

        @functools.cache
        def has_gpu() -> bool:
            _start_server(cases)
            return bool(probe_cuda().gpus)

        limits = allocation.limits()
        return [_skipped_if_unsupported(planned, limits, has_gpu) for planned in cases]

    def describe(self, plan: Plan, *, measuring: bool) -> list[str]:
        return []

    def prepare(self, plan: Plan) -> None:
        for planned in plan.to_prepare("local"):
            planned.case.data.prepare()

    def start(self, plan: Plan) -> None:
        if cases := plan.to_run("local"):
            _start_server(cases)

    def finish(self, plan: Plan) -> Iterator[CaseFolder]:
        cases = {plan.folder(planned): planned for planned in plan.to_run("local")}
        by_turns = len(plan.cases) > 1
        others = [plan.folder(planned) for planned in plan.cases if planned.kept]
        turn_seconds: dict[CaseFolder, float] = {}
        for number, folders, settled in rounds(list(cases), others):
            if settled:
                for folder in folders:
                    self._run(cases[folder], folder, turn=number)
                yield from folders
                continue
            if by_turns and max(planned.least_trials for planned in cases.values()) > 1:
                say(_title_of_round(number, {folder: cases[folder] for folder in folders}, turn_seconds))
            for position, folder in enumerate(folders, 1):
                counter = f"[{position}/{len(folders)}] " if len(cases) > 1 else ""
                say(f"{counter}{redact(cases[folder].result.name)} ", end="")
                started = time.monotonic()
                self._run(cases[folder], folder, turn=number if by_turns else None)
                turn_seconds[folder] = time.monotonic() - started
                say(f" {_outcome_of_turn(folder.read()) if by_turns else outcome(folder.read())}")
                if folder.ended:
                    yield folder

    def cancel(self, plan: Plan) -> None:
        """There is nothing to do, since a trial's processes die with this one."""

    def _run(self, planned: PlannedCase, folder: CaseFolder, turn: int | None) -> None:
        shutil.rmtree(folder.path / SCRATCH, ignore_errors=True)
        config, task = job_config(planned, turn), self._app.task
        if config.hydra.launcher._target_.endswith(".LocalLauncher"):  # This is hydra/launcher=submitit_local.
            task = functools.partial(_with_gpus_visible, os.environ.get("CUDA_VISIBLE_DEVICES"), task)
            if "hydra.launcher.timeout_min" not in map(key_of, planned.hydra["overrides"]["hydra"]):
                config.hydra.launcher.timeout_min = _A_YEAR_IN_MINUTES  # `timeout_seconds` guards against a hang.
        launcher = make_launcher(self._app, config, folder, task)
        try:
            [job] = launcher.launch([planned.hydra["overrides"]["task"]], initial_job_idx=planned.number)
            job.return_value  # noqa: B018 (this raises what the job raised)
            if turn is not None and folder.read().state == "running":
                return
            reason = "Its job ended without a result."
        except UncompletedJobError:
            reason = "Its job was killed before it could write a result."
        except Exception as error:
            reason = explained(error)
        if not folder.ended:
            folder.end_without_result("failed", reason)


def write_stores(plan: Plan) -> Plan:
    """Write the data that local cases need. A store that cannot be written fails its cases, if any others are left."""
    for planned in plan.to_prepare("local"):
        if planned not in plan.to_run():  # Its dataset could not be generated for an earlier store.
            continue
        try:
            planned.case.data.prepare()
        except InputError as error:
            unwritten = {recipe.name for recipe in planned.case.data.missing()[:1]}
            local = plan.to_run("local")
            lost = [other for other in local if any(r.name in unwritten for r in other.case.data.missing())]
            # These two may mean a full disk, after which HDF5 can crash in any later call.
            if isinstance(error.__cause__, OSError | RuntimeError) or not lost or lost == local:
                raise
            cases = [other.ended_as("failed", str(error)) if other in lost else other for other in plan.cases]
            plan = replace(plan, cases=tuple(cases))
    return plan


def _title_of_round(
    number: int, cases: Mapping[CaseFolder, PlannedCase], turn_seconds: Mapping[CaseFolder, float]
) -> str:
    """Once each case has had a turn, it says how long the rest will take. A plan cannot know how long opening takes."""
    planned_rounds = max(planned.least_trials for planned in cases.values())
    if number >= planned_rounds:
        return f"Round {number + 1} of at most {MOST_ROUNDS}, for the cases that are too close to call"
    title = f"Round {number + 1} of {planned_rounds}"
    if not cases.keys() <= turn_seconds.keys():
        return title
    seconds_left = sum(turn_seconds[folder] * max(1, case.least_trials - number) for folder, case in cases.items())
    return f"{title}, with about {duration(seconds_left)} to go"


def _outcome_of_turn(result: Result) -> str:
    if not result.metrics:
        return result.outcome
    first = result.trials[-1].metrics.get("first_epoch_samples_per_sec")
    return f"{rate(result.rates[-1])} samples/s" + (f", after a first epoch at {rate(first)}" if first else "")


def _refuse_slurm_settings(planned: PlannedCase) -> None:
    hardware = planned.case.hardware
    if planned.case.settings.detach:
        raise InputError("detach=true needs hardware=slurm_gpu or slurm_cpu.")
    for field in dataclasses.fields(hardware):
        is_for_slurm = field.default is not dataclasses.MISSING
        if is_for_slurm and getattr(hardware, field.name) != field.default:
            raise InputError(f"hardware.{field.name} is a setting for SLURM. Add hardware=slurm_gpu or slurm_cpu.")


def _refusal(planned: PlannedCase, limits: allocation.Limits, *, gpu: bool) -> str | None:
    try:
        planned.case.on(limits, gpu=gpu)
    except Unsupported as refusal:
        return str(refusal)
    return None


def _skipped_if_unsupported(
    planned: PlannedCase, limits: allocation.Limits, has_gpu: Callable[[], bool]
) -> PlannedCase:
    """Asking for the GPUs takes seconds, so for `auto` that is done only if it decides the matter."""
    device = planned.case.hardware.device
    refusal = _refusal(planned, limits, gpu=device == "cuda")
    if device == "auto" and (on_gpu := _refusal(planned, limits, gpu=True)) != refusal and has_gpu():
        refusal = on_gpu
    return planned if refusal is None else planned.ended_as("skipped", refusal)


def _start_server(cases: Sequence[PlannedCase]) -> None:
    """In the background, with the first case's variables and every case's libraries."""
    SERVER.set_variables(cases[0].hydra["job"]["env_set"])  # If they hold a ${...}, the job restarts it.
    SERVER.start(module for planned in cases for module in planned.case.preload)


def _with_gpus_visible(visible: str | None, task: TaskFunction, config: DictConfig) -> Any:
    """submitit's local jobs start with CUDA_VISIBLE_DEVICES blank. This puts back the launcher's value."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]
        if visible is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return task(config)
