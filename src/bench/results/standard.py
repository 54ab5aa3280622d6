"""What a standard run leaves for publishing: `run.json`, in a folder of its own.

It is built from named fields and never from a copy of a result, so that no path, host or user can get into it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from bench.cells.errors import InputError
from bench.cells.listing import digest
from bench.results.claims import MIN_MIXING, has_short_window, has_small_sample, shuffle_fault
from bench.results.estimator import LEAST_ROUNDS
from bench.results.metrics import jobs_of
from bench.results.ranking import WINDOW_TOO_SHORT, Group
from bench.results.schema import Result, Status, as_typed, grouped
from bench.system.disk import write_atomically

VERSION = 1
RUN = "run.json"
type Kind = Literal["defaults", "best"]
DEFAULTS: Kind = "defaults"
BEST: Kind = "best"


class Job(NamedTuple):
    title: str
    description: str


JOBS = {
    "one_pass": Job("One pass", "gzip plates that exceed memory, all genes, one epoch"),
    "many_epochs": Job("Many epochs", "the same plates, 2,000 variable genes, a VAE, 100 epochs"),
    "corpus": Job("A corpus", "gzip CSC files with their own genes, a fixed vocabulary, one epoch"),
    "converted": Job("Converted", "each loader's best store, which exceeds memory, all genes, 10 epochs"),
    "node": Job("A node", "as one pass, with a rank for each GPU, or else two"),
}
_SHOWN_METRICS = ("job_seconds", "mixing", "peak_memory_mb", "wait_share")


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Machine(_Record):
    cpu: str
    cpus: int
    memory_gb: int
    gpu: str | None = None

    @classmethod
    def of(cls, host: Mapping[str, str | int]) -> Self:
        gpu = str(host["gpu"]) if host.get("gpu") else None
        return cls(
            cpu=str(host["cpu"]), cpus=int(host["cpus"]), memory_gb=round(int(host["memory_mb"]) / 1000), gpu=gpu
        )

    def __str__(self) -> str:
        return f"{self.gpu or 'No GPU'}, {self.cpus} CPUs ({self.cpu}), {self.memory_gb} GB"


class Figures(_Record):
    """`job_seconds` is for `job_n_obs` cells, of which `n_obs` were measured. `rates` are those of the trials.

    If the job has one epoch and the loader keeps its rows, the rates are those of that epoch, with opening.
    """

    job_seconds: PositiveFloat
    converting_seconds: float
    samples_per_sec: PositiveFloat
    rates: list[PositiveFloat]
    mixing: float | None = None
    peak_memory_mb: float | None = None
    wait_share: float | None = None
    n_obs: int
    job_n_obs: int
    ranks: int


class Entry(_Record):
    """A row of one job's table. A loader with no best settings has its defaults in both tables."""

    job: str
    kind: Kind
    loader: str
    settings: str
    store: str
    status: Status
    rank: str | None = None
    figures: Figures | None = None
    shuffles_poorly: bool = False
    doubts: list[str] = Field(default_factory=list)


class Check(_Record):
    """One finding of benchmarks/gpu.py. `met` is None if it has no target."""

    check: str
    found: str
    target: str = ""
    met: bool | None = None


class Run(_Record):
    """`id` tells apart the runs of one day. `changed` says how it departs from the standard, as by an override."""

    version: int = VERSION
    id: str
    date: date
    machine: Machine
    commit: str | None
    versions: dict[str, str]
    changed: list[str] = Field(default_factory=list)
    entries: list[Entry] = Field(default_factory=list)
    checks: list[Check] = Field(default_factory=list)

    def table(self, job: str, kind: Kind) -> list[Entry]:
        return [entry for entry in self.entries if (entry.job, entry.kind) == (job, kind)]

    def save(self, parent: Path) -> Path:
        """Write it to a folder that is named for its machine, date and id, and return that."""
        words = f"{self.machine.gpu or self.machine.cpu} {self.machine.cpus}cpus {self.date} {self.id}"
        words += " checks" if self.checks else ""
        folder = parent / "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)", "", words.lower())))
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / RUN, self.model_dump_json(indent=1) + "\n")
        return folder

    def problems(self) -> list[str]:
        """Why it is not a whole standard run, or nothing."""
        problems = [f"it departs from the standard in: {', '.join(self.changed)}"] if self.changed else []
        loaders = {entry.loader for entry in self.entries}
        if not loaders and not self.checks:
            problems.append("it is empty")
        for job, kind in product(JOBS if loaders else (), (DEFAULTS, BEST)):  # A run of checks has no tables.
            table = self.table(job, kind)
            if sorted(entry.loader for entry in table) != sorted(loaders) or not any(e.figures for e in table):
                problems.append(f"the {kind} table of {job} is not whole")
        for entry in self.entries:
            if entry.figures and len(entry.figures.rates) < LEAST_ROUNDS:
                problems.append(f"{entry.loader} has too few trials in {entry.job}")
        return list(dict.fromkeys(problems))


def is_loaders_own(key: str) -> bool:
    """Whether a setting says how a loader does a job, and leaves the job as it is."""
    return key in ("store", "cut_store") or key.startswith(("loader.", "store."))


def run_of(results: Iterable[Result]) -> Run | None:
    """The standard run among a campaign's results, if they hold one and anything of it was measured."""
    ours = [result for result in results if result.standard.get("version") == VERSION and result.status]
    if not (measured := [result for result in ours if result.status == "ok"]):
        return None
    # If its code changed before a resume, a case was measured again.
    latest = {
        (result.standard["job"], result.standard["settings"], result.loader): result
        for result in sorted(ours, key=lambda result: result.started or 0)
    }
    entries = []
    for job in JOBS:
        defaults, best = (
            {loader: result for (*place, loader), result in latest.items() if place == [job, kind]}
            for kind in (DEFAULTS, BEST)
        )
        entries += _ranked(job, DEFAULTS, list(defaults.values())) + _ranked(job, BEST, [*(defaults | best).values()])
    machines = Counter(Machine.of(result.host) for result in measured)
    changed = {key for result in ours for key in result.standard.get("changed", "").split()}
    if len({(machine.cpu, machine.gpu) for machine in machines}) > 1:
        changed.add("several kinds of machine")
    return Run(
        id=digest(measured[0].campaign)[:4],
        date=datetime.fromtimestamp(max(result.started or 0 for result in measured), UTC).date(),
        machine=machines.most_common(1)[0][0],
        commit=measured[-1].commit,
        versions={name: number for result in measured for name, number in result.versions.items()},
        changed=sorted(changed),
        entries=entries,
    )


def load_runs(roots: Sequence[Path]) -> dict[Path, Run]:
    """The runs at or below these folders, by their own folders."""
    return {file.parent: _read(file) for root in roots for file in sorted(root.rglob(RUN))}


def by_machine(runs: Iterable[Run]) -> dict[Machine, list[Run]]:
    """Each machine's newest run comes first."""
    return grouped(sorted(runs, key=lambda run: run.date, reverse=True), lambda run: run.machine)


def _read(file: Path) -> Run:
    class Versioned(BaseModel):
        version: int

    try:
        if (version := Versioned.model_validate_json(file.read_bytes()).version) != VERSION:
            raise InputError(
                f"{file} is of version {version} of the standard, and this is {VERSION}. Upgrade to read it."
            )
        return Run.model_validate_json(file.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InputError(f"{file} is damaged ({where} {problem['msg']}). Copy it again from its campaign.") from None


def _ranked(job: str, kind: Kind, results: Sequence[Result]) -> list[Entry]:
    timed = [result for result in results if result.status == "ok" and "job_seconds" in result.metrics]
    group = Group(
        title="",
        cases=sorted(timed, key=lambda result: -result.metrics["samples_per_sec"]),
        barred={result.id: WINDOW_TOO_SHORT for result in timed if has_short_window(result)},
        shuffle_faults={result.id: fault for result in timed if (fault := shuffle_fault(result, MIN_MIXING))},
    )
    rows = sorted(timed, key=lambda result: result.metrics["job_seconds"])
    return [
        Entry(
            job=job,
            kind=kind,
            loader=result.loader,
            settings=_settings(result),
            store=result.conditions.store,
            status=result.status or "failed",
            rank=group.ranks.get(result.id),
            figures=_figures(result) if result in timed else None,
            shuffles_poorly=result.id in group.shuffle_faults,
            doubts=_doubts(result) if result.status == "ok" else [],
        )
        for result in [*rows, *(result for result in results if result not in timed)]
    ]


def _settings(result: Result) -> str:
    """Those that its command gave, besides the store. A value that may be a path is left out."""
    keys = [
        key for argument in result.arguments if is_loaders_own(key := argument.partition("=")[0]) and key != "store"
    ]
    values = {key.removeprefix("loader."): as_typed(result.parameters.get(key)) for key in keys}
    return " ".join(f"{key}={'...' if '/' in value else value}" for key, value in values.items())


def _figures(result: Result) -> Figures:
    def rounded(value: float) -> float:
        return float(f"{value:.4g}")

    first = "first_epoch_samples_per_sec"
    is_only_epoch = result.config["epochs"] == 1 and all(first in trial.metrics for trial in result.trials)
    rate = first if is_only_epoch else "samples_per_sec"
    return Figures(
        **{name: rounded(result.metrics[name]) for name in _SHOWN_METRICS if name in result.metrics},
        converting_seconds=rounded(jobs_of(result, 1)[0].converting),
        samples_per_sec=rounded(result.metrics[rate]),
        rates=[rounded(trial.metrics[rate]) for trial in result.trials],
        n_obs=result.dataset.n_obs,
        job_n_obs=result.dataset.whole_n_obs or result.dataset.n_obs,
        ranks=result.config["hardware"]["ranks"],
    )


def _doubts(result: Result) -> list[str]:
    asked, reached = result.config["page_cache"], str(result.conditions.page_cache)
    doubts = {
        "it was timed too briefly": has_short_window(result),
        "the sample is too small to stand for an atlas": reached.startswith("out_of_core") and has_small_sample(result),
        "the page cache was not in the right state": asked != "auto" and not reached.startswith(asked),
    }
    return [doubt for doubt, applies in doubts.items() if applies]
