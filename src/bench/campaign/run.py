"""A campaign from its plan to its last result."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.campaign import admit, resources
from bench.campaign.folders import Folders, begin
from bench.campaign.local import run_local
from bench.campaign.plan import Planned
from bench.campaign.submit import Array, Submitter, arrays
from bench.console import say
from bench.contracts import InputError
from bench.io.disk import human_size
from bench.redact import redact
from bench.report.terminal import outcome
from bench.results.folder import INTERRUPTED, CaseFolder
from bench.slurm import collect, commands
from bench.slurm.job_state import fate, is_alive
from bench.trial import server


class Campaign:
    """Making one checks everything, and writes nothing."""

    def __init__(self, cases: Sequence[Planned], config_dir: Path | None, folders: Folders | None = None) -> None:
        self.cases, self.settings, self._config_dir = cases, cases[0].case.settings, config_dir
        self.folders = folders or Folders(cases)
        earlier = self.folders.earlier()
        queue = (
            _queue()
            if any(folder.job_id and result.overlapping_jobs is None for folder, result in earlier.values())
            else {}
        )
        # A case is left alone if it is done, or if its job outlived the launcher that submitted it.
        kept = {
            key
            for key, (folder, result) in earlier.items()
            if result.status == "ok" or is_alive(folder.job_id or "", queue)
        }
        self._alive = [
            folder.job_id for folder, _ in earlier.values() if folder.job_id and is_alive(folder.job_id, queue)
        ]
        self._open = [planned for planned in cases if planned.result.key not in kept]
        self._modules = [m for p in self._open if not p.on_slurm for m in getattr(p.case.loader, "preload", ())]
        if any(not planned.on_slurm and planned.case.hardware.device == "cuda" for planned in self._open):
            server.start(self._modules)  # Checking for the GPU would start it without them.

        needs = []
        for planned in self._open:
            if not planned.on_slurm:
                if self.settings.detach:
                    raise InputError("detach=true needs hardware=slurm_gpu or slurm_cpu.")
                admit.admit_local(planned)
            elif needed := resources.for_case(planned):
                needs.append((planned, needed))
        self.runnable = [planned for planned in self._open if not planned.skipped]
        self._local = [planned for planned in self.runnable if not planned.on_slurm]
        self._arrays: list[Array] = arrays(needs)
        self.unprepared = admit.to_prepare(self.runnable)

    def part(self, cases: Sequence[Planned]) -> "Campaign":
        """Some of its cases, to run now, in the same folder."""
        if self._local:
            server.start(self._modules)
        return Campaign(cases, self._config_dir, self.folders)

    def describe(self, *, measuring: bool = True) -> str:
        """The plan, for a dry run."""
        lines = []
        for planned in self.cases:
            note = (
                f"skipped: {planned.result.reason}" if planned.skipped else f"store {planned.result.conditions.store}"
            )
            lines.append(f"{planned.result.name}  ({note if planned in self._open else 'done or queued'})")
        recipes = {recipe.name: recipe for planned in self.unprepared for recipe in planned.case.data.missing()}
        lines += [
            f"To write: {recipe.description}, up to about {human_size(recipe.estimated_bytes)}"
            for recipe in recipes.values()
        ]
        remote = [planned for planned in self.unprepared if planned.on_slurm]
        scripts = Submitter(self.folders.root, self._config_dir).scripts(remote, self._arrays if measuring else [])
        return str(redact("\n\n".join(["\n".join(lines), *scripts])))

    def prepare(self) -> str | None:
        """Only the data. Returns what went wrong in a job, if anything did."""
        for planned in self.unprepared:
            if not planned.on_slurm:
                planned.case.data.prepare()
        if not (remote := [planned for planned in self.unprepared if planned.on_slurm]):
            return None
        with self.folders.claim():
            job = Submitter(self.folders.root, self._config_dir).prepare(remote, [])
            say(f"Submitted job {job.job_id}, which prepares the data. Its log: {job.paths.stdout}")
            if self.settings.detach:
                return None
            try:
                collect.poll(lambda queue: not is_alive(job.job_id, queue))
            except KeyboardInterrupt:
                commands.cancel([job.job_id])
                raise
        if job.paths.result_pickle.exists():
            return job.result()
        return fate(job.job_id, _queue(), job.paths.folder).reason

    def run(self, on_start: Callable[[], None], on_end: Callable[[CaseFolder], None]) -> list[CaseFolder]:
        """`on_start` and `on_end` are called between measurements. Ctrl-C fails the cases that are left."""
        self.prepare_for_measuring()
        with self.folders.claim():
            folders = self.folders.assign(self.cases)
            folder_of = {planned.result.key: folder for planned, folder in zip(self.cases, folders, strict=True)}
            submitter = Submitter(
                self.folders.root, self._config_dir, tuple({job.partition("_")[0] for job in self._alive})
            )
            submitted: list[str] = []
            try:
                for planned in self._open:
                    begin(planned, folder_of[planned.result.key])
                with _uninterrupted():
                    self._submit(submitter, folder_of, submitted)
                if self._local:
                    server.start(self._modules)
                on_start()
                self._run_local(folder_of, on_end)
                if not self.settings.detach:
                    self._follow([folder for folder in folders if folder.job_id], on_end)
            except (KeyboardInterrupt, InputError) as error:
                with _uninterrupted():
                    _abandon(folders, submitted, INTERRUPTED if isinstance(error, KeyboardInterrupt) else str(error))
                raise
        return folders

    def prepare_for_measuring(self) -> None:
        """A store that cannot be written fails its own cases, if that leaves any others."""
        for planned in [planned for planned in self.unprepared if not planned.on_slurm]:
            self.unprepared.remove(planned)
            try:
                planned.case.data.prepare()
            except InputError as error:
                names = {recipe.name for recipe in planned.case.data.missing()[:1]}
                lost = [own for own in self._local if names & {recipe.name for recipe in own.case.data.missing()}]
                # These may mean a full disk, after which HDF5 can crash in any later call.
                if isinstance(error.__cause__, OSError | RuntimeError) or len(lost) in (0, len(self._local)):
                    raise
                for own in lost:
                    own.rule_out("failed", str(error))
                    self._local.remove(own)

    def _submit(self, submitter: Submitter, folder_of: dict[str, CaseFolder], submitted: list[str]) -> None:
        if remote := [planned for planned in self.unprepared if planned.on_slurm]:
            waiting = [(planned, folder_of[planned.result.key]) for array in self._arrays for planned in array.cases]
            submitted.append(submitter.prepare(remote, waiting).job_id)
            say(f"Submitted job {submitted[-1]}, which prepares the data.")
        for array in self._arrays:
            submitter.measure(array, [folder_of[planned.result.key] for planned in array.cases])
            submitted += submitter.after
            asked = f"{array.resources.cpus} CPUs, {array.resources.mem_gb} GB, {array.resources.minutes} min"
            say(f"Submitted job {submitted[-1]} for {len(array.cases)} of the cases ({asked}).")

    def _run_local(self, folder_of: dict[str, CaseFolder], on_end: Callable[[CaseFolder], None]) -> None:
        for number, planned in enumerate(self._local, 1):
            folder = folder_of[planned.result.key]
            say(f"[{number}/{len(self._local)}] " * (len(self._local) > 1) + f"{redact(planned.result.name)} ", end="")
            run_local(planned, folder, self.folders.root, self._config_dir)
            say(f" {outcome(folder.read())}")
            on_end(folder)

    def _follow(self, folders: list[CaseFolder], on_end: Callable[[CaseFolder], None]) -> None:
        waiting = [folder for folder in folders if folder.read().overlapping_jobs is None]
        ended = []

        def report(folder: CaseFolder) -> None:
            ended.append(result := folder.read())
            say(f"[{len(ended)}/{len(waiting)}] {result.name} (job {result.job_id}) {outcome(result)}")
            on_end(folder)

        if waiting:
            collect.follow(waiting, report)


def _queue() -> collect.Queue:
    try:
        return commands.queue()
    except commands.SlurmUnreachable as error:
        raise InputError(f"Cannot ask SLURM about this campaign's jobs: {error}.") from None


def _abandon(folders: Sequence[CaseFolder], submitted: Sequence[str], reason: str) -> None:
    unfinished = [folder for folder in folders if not folder.ended and folder.path.is_dir()]
    if jobs := [*submitted, *(folder.job_id for folder in unfinished if folder.job_id)]:
        commands.cancel(jobs)
        say("\nCancelled the campaign's jobs.")
    for folder in unfinished:
        with suppress(InputError):
            folder.end_without_result("failed", reason)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that no job is submitted whose id is not known. sbatch inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))  # Other threads may still take it.
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        signal.signal(signal.SIGINT, handler)
    if pressed:
        raise KeyboardInterrupt
