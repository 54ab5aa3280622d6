"""The runner for SLURM: one job that prepares the data, and then job arrays that measure.

It submits through submitit itself, because hydra-submitit-launcher's `launch` hides the job ids, cannot return before
its jobs end, and hangs if a job dies on a cluster without accounting.
"""

import io
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from bench.cells.errors import InputError
from bench.cells.listing import digest
from bench.contracts import Unsupported
from bench.plan.campaign import Plan, PlannedCase, Resources, Runner
from bench.report.terminal import outcome
from bench.results.folder import CaseFolder
from bench.slurm import commands, sbatch
from bench.slurm.collect import LOGS, ask_queue, cluster_of, follow, how_it_ended, is_alive, record_cluster, watch_queue
from bench.slurm.commands import Queue, array_of
from bench.system.console import ctrl_c_held_back, say

type Job = Callable[[], Any]  # It is pickled, and called on a compute node.
type StoresAndWaiters = Sequence[tuple[PlannedCase, Sequence[CaseFolder]]]

_MOST_IN_AN_ARRAY = 1000  # SLURM's default MaxArraySize.
_TOO_MANY = re.compile(r"MaxSubmit|GrpSubmit|Invalid job array specification")  # In sbatch's refusal.


class _TooManyJobs(InputError):
    """SLURM limits how many jobs a user may have in the queue, or an array may hold."""


@dataclass(frozen=True)
class _Preparing:
    """The job that prepares the data. Unlike a case's job, it has no folder that says when it was submitted."""

    job: submitit.Job[str | None]
    submitted_at: float

    def is_alive(self, queue: Queue) -> bool:
        age_seconds = time.monotonic() - self.submitted_at
        has_result = self.job.paths.result_pickle.exists()
        return is_alive(self.job.job_id, queue, age_seconds=age_seconds, has_result=has_result)


class SlurmRunner(Runner):
    """Each submission waits for the one before it, so that `hardware.max_jobs` holds for the whole campaign."""

    def __init__(
        self,
        measuring_job: Callable[[Plan, PlannedCase], Job],
        job_of_turns: Callable[[Plan, Sequence[PlannedCase]], Job],
        preparing_job: Callable[[StoresAndWaiters], Job],
    ) -> None:
        self._job_of_turns = job_of_turns
        self._measuring_job = measuring_job
        self._preparing_job = preparing_job
        self._submitted: list[str] = []
        self._preparing: _Preparing | None = None
        self._unsubmitted: list[tuple[list[PlannedCase], Resources]] = []

    def check(self, cases: Sequence[PlannedCase]) -> list[PlannedCase]:
        if len(set(map(sbatch.cluster_name, cases))) > 1:
            raise InputError("A campaign's jobs wait for each other, so they must go to one cluster. Name only one.")
        if cases:
            sbatch.warn_of_ignored(sbatch.for_measuring(cases[0], Resources(1, 1, 1)))
        checked = []
        for planned in cases:
            sbatch.check_launcher_settings(planned)
            for options in (sbatch.for_measuring, sbatch.for_preparing):
                sbatch.check_text(options(planned, Resources(1, 1, 1)), Path())
            try:
                checked.append(replace(planned, resources=sbatch.resources_for_case(planned)))
            except Unsupported as refusal:
                checked.append(planned.ended_as("skipped", str(refusal)))
        return checked

    def describe(self, plan: Plan, *, measuring: bool) -> list[str]:
        blocks = []
        if plan.to_prepare("slurm"):
            script = sbatch.script(_preparing_options(plan), _logs(plan))
            blocks.append(f"Preparing the data, without a GPU (hardware.prepare_partition says where):\n{script}")
        for cases, asked in _arrays(plan) if measuring else ():
            by_turns = cases[0].case.hardware.by_turns
            script = sbatch.script(sbatch.for_measuring(cases[0], asked), _logs(plan), 1 if by_turns else len(cases))
            blocks.append(f"Measuring {len(cases)} of the cases{', by turns' if by_turns else ''}:\n{script}")
        return blocks

    def prepare(self, plan: Plan) -> str | None:
        preparing = self._submit_preparing(plan, waiting=[])
        job = preparing.job
        say(f"Submitted job {job.job_id}, which prepares the data. Its log: {job.paths.stdout}")
        if plan.settings.detach:
            return None
        try:
            for queue in watch_queue(plan.root, [job.job_id]):
                if not preparing.is_alive(queue):
                    break
        except KeyboardInterrupt:
            commands.cancel(cluster_of(plan.root), [job.job_id])
            raise
        if job.paths.result_pickle.exists():
            return job.result()
        return how_it_ended(job.job_id, ask_queue(plan.root, [job.job_id]), job.paths.folder).reason

    def start(self, plan: Plan) -> None:
        self._submitted, self._preparing, self._unsubmitted = [], None, list(_arrays(plan))
        if plan.to_prepare("slurm"):
            with ctrl_c_held_back():  # So that no job is submitted whose id is not known.
                self._preparing = self._submit_preparing(plan, waiting=plan.to_run("slurm"))
            say(f"Submitted job {self._preparing.job.job_id}, which prepares the data.")
        if self._submit_what_fits(plan):
            count = sum(len(cases) for cases, _ in self._unsubmitted)
            later = "Repeat this with resume=true later" if plan.settings.detach else "They follow as room is made"
            say(f"SLURM takes no more jobs for now, so {count} of the cases are not submitted. {later}.")

    def finish(self, plan: Plan) -> Iterator[CaseFolder]:
        """This also waits for the jobs that an earlier command submitted. With `detach` it waits for none."""
        if plan.settings.detach:
            return
        count, position = len(_uncollected(plan)) + sum(len(cases) for cases, _ in self._unsubmitted), 0
        while position < count and (folders := _uncollected(plan) or self._submit_next(plan)):
            for folder in follow(plan.root, folders):
                result, position = folder.read(), position + 1
                say(f"[{position}/{count}] {result.name} (job {result.job_id}) {outcome(result)}")
                yield folder

    def cancel(self, plan: Plan) -> None:
        unfinished = [folder for folder in map(plan.folder, plan.cases) if not folder.ended]
        if jobs := [*self._submitted, *(folder.job_id for folder in unfinished if folder.job_id)]:
            commands.cancel(cluster_of(plan.root), jobs)
            say("\nCancelled the campaign's jobs.")

    def _submit_preparing(self, plan: Plan, waiting: Sequence[PlannedCase]) -> _Preparing:
        waiters: dict[str | None, list[CaseFolder]] = {}
        for planned in waiting:
            waiters.setdefault(_missing_store(planned), []).append(plan.folder(planned))
        stores = [(planned, waiters.get(_missing_store(planned), [])) for planned in plan.to_prepare("slurm")]
        [job] = self._submit(plan, _preparing_options(plan), [self._preparing_job(stores)])
        return _Preparing(job, time.monotonic())

    def _submit_what_fits(self, plan: Plan) -> _TooManyJobs | None:
        """Submit arrays, and halve one that is too large. Returns SLURM's refusal if not even one more case fits."""
        while self._unsubmitted:
            cases, asked = self._unsubmitted[0]
            options, by_turns = sbatch.for_measuring(cases[0], asked), cases[0].case.hardware.by_turns
            try:
                with ctrl_c_held_back():
                    if by_turns:
                        jobs = self._submit(plan, options, [self._job_of_turns(plan, cases)]) * len(cases)
                    else:
                        jobs = self._submit(plan, options, [self._measuring_job(plan, planned) for planned in cases])
                    for planned, job in zip(cases, jobs, strict=True):
                        plan.folder(planned).record_job(job.job_id)
            except _TooManyJobs as refusal:
                if by_turns or not (half := len(cases) // 2):
                    return refusal
                self._unsubmitted[:1] = (cases[:half], asked), (cases[half:], asked)
                continue
            del self._unsubmitted[0]
            memory = f"{asked.mem_gb} GB, " if asked.mem_gb else ""
            size = f"{asked.cpus} CPUs, {memory}{asked.minutes} min"
            say(f"Submitted job {self._submitted[-1]} for {len(cases)} of the cases ({size}).")
        return None

    def _submit_next(self, plan: Plan) -> list[CaseFolder]:
        """Submit more cases as soon as SLURM takes any, and return them. Only this user's other jobs are waited for."""
        queues = watch_queue(plan.root, [self._preparing.job.job_id] if self._preparing else [])
        while self._unsubmitted:
            is_busy = self._has_live_jobs(next(queues))  # First, since a job may end just after a refusal.
            refusal = self._submit_what_fits(plan)
            if folders := _uncollected(plan):
                return folders
            if refusal and not is_busy:
                raise refusal
        return []

    def _has_live_jobs(self, queue: Queue) -> bool:
        """Whether any job of this user's may still take up room in the queue."""
        alive = {job_id: is_alive(job_id, queue) for job_id in queue}
        if self._preparing:
            alive[self._preparing.job.job_id] = self._preparing.is_alive(queue)
        return any(alive.values())

    def _submit(self, plan: Plan, options: sbatch.Options, calls: Sequence[Job]) -> list[submitit.Job[Any]]:
        extra = options["additional_parameters"]
        if plan.live_jobs and extra.get("clusters") != cluster_of(plan.root):
            raise InputError("This campaign still has jobs on another cluster. Wait for them, or resume it there.")
        if after := self._submitted[-1:] or sorted(set(map(array_of, plan.live_jobs))):
            ours = ":".join(["afterany", *after])
            extra["dependency"] = f"{extra['dependency']},{ours}" if extra.get("dependency") else ours
        sbatch.check_text(options, _logs(plan))
        record_cluster(plan.root, extra.get("clusters"))
        executor = submitit.SlurmExecutor(_logs(plan))
        executor.update_parameters(**options)
        try:
            with sbatch.options_hold(options), redirect_stderr(io.StringIO()):  # submitit prints what it raises.
                jobs = executor.submit_array(calls)
        except FailedJobError as error:
            refusal = f"SLURM refused the job: {' '.join(str(error).split())}"
            if _TOO_MANY.search(refusal):
                raise _TooManyJobs(f"{refusal} Try again when fewer jobs are queued.") from None
            if options["job_name"] == "bench-prepare":
                raise InputError(f"{refusal} Check hardware.prepare_partition and hardware.prepare_qos.") from None
            raise InputError(f"{refusal} Check the settings under hardware.") from None
        self._submitted.append(array_of(jobs[0].job_id))
        return jobs


def _uncollected(plan: Plan) -> list[CaseFolder]:
    return [folder for folder in map(plan.folder, plan.cases) if folder.job_id and not folder.read().collected]


def _arrays(plan: Plan) -> Iterator[tuple[list[PlannedCase], Resources]]:
    """Cases with the same hardware and CPUs share an array. To take turns in one job, the hardware is enough."""
    groups: dict[str, list[PlannedCase]] = {}
    for planned in plan.to_run("slurm"):
        assert planned.resources is not None
        cpus = None if planned.case.hardware.by_turns else planned.resources.cpus
        groups.setdefault(digest(planned.config["hardware"], planned.launcher_settings, cpus), []).append(planned)
    for cases in groups.values():
        most = len(cases) if cases[0].case.hardware.by_turns else _MOST_IN_AN_ARRAY
        for start in range(0, len(cases), most):
            yield cases[start : start + most], sbatch.resources_for_all(cases)


def _preparing_options(plan: Plan) -> sbatch.Options:
    cases = plan.to_prepare("slurm")
    return sbatch.for_preparing(cases[0], sbatch.resources_for_preparing(cases))


def _missing_store(planned: PlannedCase) -> str | None:
    missing = planned.case.data.missing()
    return missing[-1].name if missing else None


def _logs(plan: Plan) -> Path:
    return plan.root / LOGS / "%j"
