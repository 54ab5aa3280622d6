"""The layout of `result.json`. `upgrade.py` lists its versions, and turns each earlier one into this."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat

from bench.cells.job import TrainingJob, spelled
from bench.results.estimator import MOST_ROUNDS

SCHEMA_VERSION = 2
# The settings of a case with no training job.
NO_JOB: dict[str, Any] = {
    "genes": None,
    "where": {},
    "extras": [],
    "balance": None,
    "group_by": None,
    "cut_store": False,
}

type State = Literal["queued", "running", "ended"]
type Status = Literal["ok", "skipped", "invalid", "failed", "timeout"]


class Trial(BaseModel):
    """`samples` and `seconds` are the whole window. The rate covers `cycles` whole units of `basis` within it.

    `round` is the same for the trials of cases that took turns. `node` is the name of the host. `too_short`
    says that the window held too few cycles: its rate may be wrong by any factor, and the case gets no rank.
    """

    samples: int
    seconds: FiniteFloat
    seed: int
    basis: str
    cycles: int
    too_short: bool = False
    metrics: dict[str, FiniteFloat]
    round: str | None = None
    node: str | None = None
    warnings: list[str] = Field(default_factory=list)


def distinct_share(trial: Trial) -> float:
    """The share of a trial's rows that had to be read. Under `balance`, a repeat need not be read again."""
    return trial.metrics.get("distinct_share", 1)


class DatasetFacts(BaseModel):
    """`fingerprint` belongs to the files where they lie. `content` is the same for a copy of them."""

    name: str
    description: str
    fingerprint: str
    content: str | None = None
    n_obs: int
    n_vars: int
    n_files: int
    whole_n_obs: int | None = None  # If these rows are a sample, about how many the whole dataset has.
    can_grow: bool = False  # Whether it is generated, with as many rows as `dataset.n_obs` asks for.
    n_selected: int | None = None  # The rows that `where` keeps.

    @property
    def identity(self) -> str:
        return self.content or self.fingerprint

    @property
    def epoch_rows(self) -> int:
        return self.n_selected or self.n_obs

    @property
    def scale(self) -> float:
        """How many times as large the whole dataset is as the rows that were measured."""
        return (self.whole_n_obs or self.n_obs) / self.n_obs


class Conditions(BaseModel):
    """What happened, as opposed to what the config asked for. `loader_settings` has the automatic ones filled in."""

    store: str
    in_place: bool | None = None
    writer_stood_in_for: str | None = None  # The library whose own converter was not the one that wrote the store.
    holds_dataset: bool | None = None  # Whether the loader reads all the rows into memory.
    changes_values: bool | None = None  # Whether it does so on purpose, so that its values were not audited.
    staged: bool | None = None
    streamed: bool | None = None
    device: str | None = None
    layout: str | None = None
    default_output: str | None = None  # What `output=null` stood for, if that was not the usual one.
    page_cache: str | None = None
    holds_for_whole: bool | None = None  # Whether the rate is known to be that of an epoch of the whole dataset.
    least_n_obs: int | None = None  # The fewest rows that can stand for a dataset larger than memory.
    route: str | None = None  # For a loader with several ways to read a file, the one that it took.
    transfer: str | None = None  # To a GPU: "pinned", "sync", or "loader" if the batches were there already.
    densifier: str | None = None  # What made sparse batches dense, if anything did: "triton" or "torch".
    loader_settings: dict[str, Any] = Field(default_factory=dict)
    job: str | None = None  # From `describe_job`.
    job_methods: dict[str, str] = Field(default_factory=dict)  # How each part of it was done.


class Result(BaseModel):
    """One case, from the moment it is planned.

    Attributes
    ----------
    id, key
        `key` is the same for every attempt at the case, and `id` belongs to this attempt alone. Both are only compared.
    fewer_cpus_than
        If `bench tune` measured a point of its grid again with fewer CPUs, that point's key.
    repeat_of
        If `bench tune` measured a finalist again with this case, the finalist's key.
    state, status, reason
        How far it has come, and once it has ended, how it went and why.
    collected
        False for a SLURM job until the side that submitted it has seen it leave the queue. Only then is it known
        whether the scheduler ended it, and how many jobs overlapped with it.
    until_sure, settled
        Whether its number of trials depends on what they show, and whether it has been found to need no more.
    versions, versions_are_exact
        Those of the code that it ran, and whether they tell apart two builds with one number.
    varied, arguments
        The settings that set it apart within its campaign, and the command line that runs it alone.
    """

    schema_version: int = SCHEMA_VERSION
    id: str
    key: str
    campaign: str
    fewer_cpus_than: str | None = None
    repeat_of: str | None = None
    state: State = "ended"
    status: Status | None
    reason: str | None = None
    collected: bool = True
    until_sure: bool = False
    settled: bool = False
    loader: str
    workload: str = "epoch"
    varied: dict[str, Any] = Field(default_factory=dict)
    arguments: list[str] = Field(default_factory=list)
    metrics: dict[str, FiniteFloat] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    conditions: Conditions
    dataset: DatasetFacts
    audit: dict[str, int] = Field(default_factory=dict)
    trials: list[Trial] = Field(default_factory=list)
    config: dict[str, Any]
    host: dict[str, str | int] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)
    versions_are_exact: bool = True
    commit: str | None = None
    job_id: str | None = None
    overlapping_jobs: int | None = None
    started: float | None = None
    ended: float | None = None

    def ended_as(self, status: Status, reason: str | None) -> Self:
        metrics = self.metrics if status == "ok" else {}  # A case that is under way has those of its trials so far.
        return self.model_copy(update={"state": "ended", "status": status, "reason": reason, "metrics": metrics})

    def forget_trials(self) -> None:
        self.trials, self.audit, self.metrics, self.warnings = [], {}, {}, []

    @property
    def point(self) -> str:
        """The key of the point in a search's grid for which it stands."""
        return self.fewer_cpus_than or self.key

    @property
    def most_trials(self) -> int:
        return int(self.config["repeats"] or MOST_ROUNDS)

    @property
    def has_all_trials(self) -> bool:
        return self.settled or len(self.trials) >= self.most_trials

    @property
    def is_complete(self) -> bool:
        """A case that was interrupted between two trials is ok, and yet has trials to come."""
        return self.status == "ok" and self.has_all_trials

    @property
    def outcome(self) -> str:
        """The status, or the state if there is no status yet."""
        return self.status or self.state

    def variation(self, besides: str = "") -> str:
        """What sets this case apart from the others of its campaign, other than its loader."""
        keys = [key for key, value in self.varied.items() if key != besides and (key, value) not in NO_JOB.items()]
        return " ".join(f"{key.removeprefix('loader.')}={self.spelled(key)}" for key in keys)

    def spelled(self, key: str) -> str:
        """The value of a varied setting, as text. One that was left automatic reads "27 (auto)", or "auto"."""
        asked, value = self.varied.get(key), self.came_to(key)
        if value is not None:
            return as_typed(value) if value == asked else f"{as_typed(value)} (auto)"
        return "auto" if key.startswith(("loader.", "store.", "output", "hardware.cpus")) else "none"

    def came_to(self, key: str) -> Any:
        """The value of a varied setting. If it was left automatic, the value that was chosen, where that is known."""
        asked = self.varied.get(key)
        if asked not in (None, "auto"):
            return asked
        if key == "output":
            return self.conditions.layout
        chosen = self.parameters.get(key)
        return asked if chosen is None else chosen

    @property
    def standard(self) -> dict[str, Any]:
        """Its `version`, `job` and `settings` if it is a case of the standard run, and otherwise nothing."""
        notes = self.config.get("standard")
        return notes if isinstance(notes, dict) and {"version", "job", "settings"} <= notes.keys() else {}

    @property
    def name(self) -> str:
        if self.standard:
            return f"{self.loader} {self.standard['job']} {self.standard['settings']}"
        return f"{self.loader} {self.variation()}".strip()

    @property
    def parameters(self) -> dict[str, Any]:
        """The config under dotted keys, with the groups' names, and with what the automatic settings came to."""
        found = self.conditions
        asked = {
            key: value
            for key, value in self.config.items()
            if key not in ("mlflow", "lamin", "resume", "dry_run", "detach")
        }
        names = {"loader": self.loader, "workload": self.workload, "dataset": self.dataset.name, "store": found.store}
        reached = {"device": found.device, "layout": found.layout, "page_cache_reached": found.page_cache}
        optional = {"route": found.route, "transfer": found.transfer, "densifier": found.densifier}
        optional["values_not_audited"] = "true" if found.changes_values else None
        optional |= {"job": found.job, **flatten(found.job_methods, "job_methods.")}
        reached |= {name: value for name, value in optional.items() if value}
        asked = {key: value for key, value in asked.items() if (key, value) not in NO_JOB.items()}
        settings: dict[str, Any] = names | flatten(asked) | flatten(found.loader_settings, "loader.")
        chosen: dict[str, Any] = {"page_cache": found.page_cache, "hardware.device": found.device}
        if "cpus" in self.host:
            chosen["hardware.cpus"] = int(self.host["cpus"]) // settings.get("hardware.ranks", 1)
        settings |= {key: value for key, value in chosen.items() if value and settings.get(key) in (None, "auto")}
        return settings | reached

    @property
    def rates(self) -> list[float]:
        return [trial.metrics["samples_per_sec"] for trial in self.trials]


def exit_status(results: Iterable[Result]) -> int:
    """0 if something was measured and nothing failed."""
    statuses = {result.status for result in results}
    return 0 if "ok" in statuses and statuses <= {"ok", "skipped"} else 1


def describe_job(job: TrainingJob) -> str | None:
    """A short text that is the same only for the same job, or None if it asks for nothing."""
    words = []
    if isinstance(job.genes, int):
        words.append(f"{job.genes:,} genes")
    elif job.genes is not None:
        words.append(f"{len(job.genes):,} genes #{hashlib.sha256(repr(job.genes).encode()).hexdigest()[:6]}")
    words += [f"{name} in {as_typed(sorted(values, key=str))}" for name, values in sorted(job.where.items())]
    words += sorted(job.extras)
    if job.balance is not None:
        words.append(f"balance {spelled(job.balance)}")
    if job.group_by is not None:
        words.append(f"group by {spelled(job.group_by)}")
    return " + ".join(words) or None


def as_typed(value: object) -> str:
    """A setting as one would write it on the command line."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_typed(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool):
        return "true" if value else "false"
    return "null" if value is None else str(value)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys. `where` is one setting, whose keys are the user's."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and f"{prefix}{key}" != "where":
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def grouped[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items under each value of `key`. Both keep the order in which they first came."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_loader(results: Iterable[Result]) -> dict[str, list[Result]]:
    return grouped(results, lambda result: result.loader)
