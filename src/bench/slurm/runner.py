"""The runner for SLURM: one job that prepares the data, and then job arrays that measure.

It submits through submitit itself, because hydra-submitit-launcher's `launch` hides the job ids, cannot return before
its jobs end, and hangs if a job dies on a cluster without accounting.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from bench.console import say
from bench.contracts import InputError, Unsupported
from bench.interrupts import ctrl_c_held_back
from bench.io.disk import digest
from bench.plan import Plan, PlannedCase, Resources
from bench.report.terminal import outcome
from bench.results.folder import CaseFolder
from bench.runner import Runner
from bench.slurm import collect, commands, resources, sbatch
from bench.slurm.job_state import ask_queue, how_it_ended, is_alive

type Job = Callable[[], Any]  # It is pickled, and called on a compute node.
type StoresAndWaiters = Sequence[tuple[PlannedCase, Sequence[CaseFolder]]]

_MOST_IN_AN_ARRAY = 1000  # SLURM's default MaxArraySize.


class SlurmRunner(Runner):
    """Each submission waits for the one before it, so that `hardware.max_jobs` holds for the whole campaign."""

    def __init__(
        self, measuring_job: Callable[[Plan, PlannedCase], Job], preparing_job: Callable[[StoresAndWaiters], Job]
    ) -> None:
        self._measuring_job = measuring_job
        self._preparing_job = preparing_job
        self._submitted: list[str] = []

    def check(self, cases: Sequence[PlannedCase]) -> list[PlannedCase]:
        checked = []
        for planned in cases:
            sbatch.check_launcher_settings(planned)
            try:
                checked.append(replace(planned, resources=resources.for_case(planned)))
            except Unsupported as refusal:
                checked.append(planned.ended_as("skipped", str(refusal)))
        return checked

    def describe(self, plan: Plan, *, measuring: bool) -> list[str]:
        blocks = []
        if plan.to_prepare("slurm"):
            script = sbatch.script(_preparing_options(plan), _logs(plan))
            blocks.append(f"Preparing the data, without a GPU (hardware.prepare_partition says where):\n{script}")
        for cases, asked in _arrays(plan) if measuring else ():
            script = sbatch.script(sbatch.for_measuring(cases[0], asked), _logs(plan), len(cases))
            blocks.append(f"Measuring {len(cases)} of the cases:\n{script}")
        return blocks

    def prepare(self, plan: Plan) -> str | None:
        job = self._submit_preparing(plan, waiting=[])
        say(f"Submitted job {job.job_id}, which prepares the data. Its log: {job.paths.stdout}")
        if plan.settings.detach:
            return None
        try:
            for queue in collect.watch_queue():
                if not is_alive(job.job_id, queue):
                    break
        except KeyboardInterrupt:
            commands.cancel([job.job_id])
            raise
        if job.paths.result_pickle.exists():
            return job.result()
        return how_it_ended(job.job_id, ask_queue(), job.paths.folder).reason

    def start(self, plan: Plan) -> None:
        self._submitted = []
        with ctrl_c_held_back():  # So that no job is submitted whose id is not known.
            if plan.to_prepare("slurm"):
                job = self._submit_preparing(plan, waiting=plan.to_run("slurm"))
                say(f"Submitted job {job.job_id}, which prepares the data.")
            for cases, asked in _arrays(plan):
                calls = [self._measuring_job(plan, planned) for planned in cases]
                jobs = self._submit(plan, sbatch.for_measuring(cases[0], asked), calls)
                for planned, job in zip(cases, jobs, strict=True):
                    plan.folder(planned).record_job(job.job_id)
                size = f"{asked.cpus} CPUs, {asked.mem_gb} GB, {asked.minutes} min"
                say(f"Submitted job {self._submitted[-1]} for {len(cases)} of the cases ({size}).")

    def finish(self, plan: Plan) -> Iterator[CaseFolder]:
        """This also waits for the jobs that an earlier command submitted. With `detach` it waits for none."""
        if plan.settings.detach:
            return
        folders = [folder for folder in map(plan.folder, plan.cases) if folder.job_id and not folder.read().collected]
        for position, folder in enumerate(collect.follow(folders), 1):
            result = folder.read()
            say(f"[{position}/{len(folders)}] {result.name} (job {result.job_id}) {outcome(result)}")
            yield folder

    def cancel(self, plan: Plan) -> None:
        unfinished = [folder for folder in map(plan.folder, plan.cases) if not folder.ended]
        if jobs := [*self._submitted, *(folder.job_id for folder in unfinished if folder.job_id)]:
            commands.cancel(jobs)
            say("\nCancelled the campaign's jobs.")

    def _submit_preparing(self, plan: Plan, waiting: Sequence[PlannedCase]) -> submitit.Job[str | None]:
        waiters: dict[str | None, list[CaseFolder]] = {}
        for planned in waiting:
            waiters.setdefault(_missing_store(planned), []).append(plan.folder(planned))
        stores = [(planned, waiters.get(_missing_store(planned), [])) for planned in plan.to_prepare("slurm")]
        [job] = self._submit(plan, _preparing_options(plan), [self._preparing_job(stores)])
        return job

    def _submit(self, plan: Plan, options: sbatch.Options, calls: Sequence[Job]) -> list[submitit.Job[Any]]:
        if after := self._submitted[-1:] or sorted(set(map(_array_of, plan.live_jobs))):
            extra = options["additional_parameters"]
            ours = ":".join(["afterany", *after])
            extra["dependency"] = f"{extra['dependency']},{ours}" if extra.get("dependency") else ours
        executor = submitit.SlurmExecutor(_logs(plan))
        executor.update_parameters(**options)
        try:
            jobs = executor.submit_array(calls)
        except FailedJobError as error:
            raise InputError(
                f"SLURM refused the job: {' '.join(str(error).split())} Check the settings under hardware."
            ) from None
        self._submitted.append(_array_of(jobs[0].job_id))
        return jobs


def _arrays(plan: Plan) -> Iterator[tuple[list[PlannedCase], Resources]]:
    """Cases with the same hardware and CPUs share an array, which gets the most memory and time that any needs."""
    groups: dict[str, dict[PlannedCase, Resources]] = {}
    for planned in plan.to_run("slurm"):
        assert planned.resources is not None
        group = digest(planned.config["hardware"], planned.launcher_settings, planned.resources.cpus)
        groups.setdefault(group, {})[planned] = planned.resources
    for needs in groups.values():
        most = Resources(
            cpus=max(need.cpus for need in needs.values()),
            mem_gb=max(need.mem_gb for need in needs.values()),
            minutes=max(need.minutes for need in needs.values()),
        )
        cases = list(needs)
        for start in range(0, len(cases), _MOST_IN_AN_ARRAY):
            yield cases[start : start + _MOST_IN_AN_ARRAY], most


def _preparing_options(plan: Plan) -> sbatch.Options:
    cases = plan.to_prepare("slurm")
    return sbatch.for_preparing(cases[0], resources.for_preparing(cases))


def _missing_store(planned: PlannedCase) -> str | None:
    missing = planned.case.data.missing()
    return missing[-1].name if missing else None


def _array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def _logs(plan: Plan) -> Path:
    return plan.root / collect.LOGS / "%j"
