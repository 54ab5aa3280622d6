"""Which cases are the same, which may be compared, and which settings set them apart."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

from bench.cells.listing import digest
from bench.results.folder import GENES
from bench.results.schema import Result, as_typed, by_loader, flatten, grouped
from bench.results.upgrade import as_first_keyed
from bench.system.host import ALWAYS_RECORDED, changed

type Describe = Callable[[Result], str]
type Settings = dict[str, Any]

VERSION = "version."  # In a case's name, before a package of which the cases ran several builds.

# These say how a campaign is run, not what is measured. A resumed campaign may change them.
OF_THE_CAMPAIGN = (
    "resume",
    "dry_run",
    "detach",
    "mlflow.tracking_uri",
    "mlflow.experiment",
    "lamin.instance",
    "lamin.project",
    "lamin.key",
)
_OF_THE_JOB = (
    "timeout_min",
    "mem_gb",
    "max_jobs",
    "by_turns",
    "setup",
    "account",
    "qos",
    "prepare_partition",
    "prepare_qos",
)
INCIDENTAL = frozenset([*OF_THE_CAMPAIGN, "data_dir", "timeout_seconds", *(f"hardware.{key}" for key in _OF_THE_JOB)])
# The conditions have what these came to. And more repeats are only more trials.
_MAY_DIFFER_IN_A_POOL = ("page_cache", "output", "hardware.device", "repeats")


def _workload(result: Result) -> str:
    return f"{result.workload} {result.config['workload'].get('pattern', '')}".strip()


def _data(result: Result) -> str:
    return f"{result.dataset.name} ({result.dataset.n_obs:,} x {result.dataset.n_vars:,})"


def _output(result: Result) -> str:
    default = "dense" if result.conditions.device == "cuda" or result.config["workload"].get("model") else "native"
    output = result.config["output"] or result.conditions.default_output
    return "default" if output in (None, default) else str(output)


def _step(result: Result) -> str:
    step_ms, model = result.config["step_ms"], result.config["workload"].get("model")
    if isinstance(model, dict):
        arguments = [f"{key}={as_typed(value)}" for key, value in sorted(model.items()) if not key.startswith("_")]
        model = " ".join([model["_target_"], *arguments])
    return " + ".join(filter(None, [model, f"{step_ms:g} ms" if step_ms else None])) or "none"


# Two rates are comparable only if all of these are the same, and the data's identity too.
CONDITIONS: dict[str, Describe] = {
    "workload": _workload,
    "data": _data,
    "job": lambda result: result.conditions.job or "plain",
    "epochs": lambda result: str(result.config["epochs"] or "any"),
    "output": _output,
    "step": _step,
    "device": lambda result: str(result.host.get("gpu", "CPU")),
    "processor": lambda result: str(result.host.get("cpu", "")),
    "ranks": lambda result: str(result.config["hardware"]["ranks"]),
    "batch": lambda result: str(result.config["batch_size"]),
    "cache": lambda result: result.conditions.page_cache or "",
}
_USUAL = {"workload": "epoch", "job": "plain", "epochs": "any", "output": "default", "step": "none", "ranks": "1"}


@dataclass(frozen=True)
class Identity:
    """All that makes a case the one that it is. Two cases are the same for a purpose if its method returns the same.

    Attributes
    ----------
    settings
        What was asked for that bears on the figures, with the names of the loader, dataset and store.
    conditions
        What it ran under, by the names in `CONDITIONS`.
    files, data
        The dataset where it lies, and as any copy of it has it.
    job
        The training job, in which a file of genes counts by the names in it.
    code
        The loader's class, the versions and the commit.
    """

    settings: Settings
    conditions: dict[str, str]
    files: str
    data: str
    job: str | None
    code: tuple[str | None, dict[str, str], str | None]

    @classmethod
    def of(cls, result: Result) -> Self:
        asked = {
            key: value
            for key, value in flatten(result.config).items()
            if key not in INCIDENTAL and key.partition(".")[2] != "_target_"
        }
        names = {"loader": result.loader, "dataset": result.dataset.name, "store": result.conditions.store}
        return cls(
            settings=names | asked,
            conditions={name: describe(result) for name, describe in CONDITIONS.items()},
            files=result.dataset.fingerprint,
            data=result.dataset.identity,
            job=result.conditions.job,
            code=(result.config["loader"].get("_target_"), result.versions, result.commit),
        )

    def to_resume(self, notes: Container[str]) -> str:
        """The case's key. It is known before the case runs, and leaves out the user's `notes`."""
        settings = {key: value for key, value in self.settings.items() if key not in notes}
        settings["dataset.path"] = self.files  # However the path is spelled.
        settings["hardware.partition"] = None  # Leaving a partition is a common reason to resume.
        if self.job:
            settings["genes"] = self.job
        return digest(as_first_keyed(settings))

    def to_rank(self, besides: str = "") -> Hashable:
        """Equal for cases whose rates are comparable, or would be but for the condition `besides`."""
        return self.data, *(value for name, value in self.conditions.items() if name != besides)

    def to_pool(self) -> Hashable:
        """Equal for cases whose trials may count as one case's."""
        settings = {key: value for key, value in self.settings.items() if key not in _MAY_DIFFER_IN_A_POOL}
        return self.to_rank(), repr([sorted(settings.items()), self.code, self.files])

    def to_match(self, keys: Sequence[str], *, portable: bool) -> Hashable:
        """Equal for cases with the same loader and values of `keys`. If `portable`, files count by what they hold."""
        settings = dict(self.settings)
        if portable:
            settings["dataset.path"] = self.data
            if isinstance(settings["genes"], str):
                settings["genes"] = self.job
        return repr([settings.get(key) for key in ("loader", *keys)])


def variant_key(key: str, variant: str) -> str:
    """The key of a further case that `variant` sets apart from the one with this key.

    Saved campaigns resume by these keys, but nothing reads a variant back from one: the result's fields tell it.
    """
    return f"{key}-{variant}"


def differing(results: Sequence[Result]) -> dict[str, Describe]:
    """The conditions that are not the same for all these cases, with how each is written."""
    found = {name: describe for name, describe in CONDITIONS.items() if len(set(map(describe, results))) > 1}
    datasets = {(_data(result), result.dataset.identity) for result in results}
    if len({described for described, _ in datasets}) < len(datasets):  # Two would look alike.
        found["data"] = lambda result: f"{_data(result)} #{result.dataset.identity[:4]}"
    elif len({result.dataset.name for result in results}) == len(datasets) > 1:  # Their names are enough.
        found["data"] = lambda result: result.dataset.name
    return found


def worth_saying(result: Result, besides: Iterable[str] = ()) -> dict[str, str]:
    """A case's conditions, without those that have their usual value."""
    values = {name: describe(result) for name, describe in CONDITIONS.items() if name not in ("processor", *besides)}
    return {name: value for name, value in values.items() if value != _USUAL.get(name)}


def listed(conditions: dict[str, str]) -> str:
    """Such as "batch 1024, cache warm"."""
    return ", ".join(f"{name} {value}" for name, value in conditions.items())


def varying(cases: Sequence[Settings]) -> list[Settings]:
    """For each case, its settings that have another value in some other case.

    A setting of a group, such as `loader.num_workers`, is compared only among the cases with the same choice of that
    group. So two loaders whose defaults differ do not make it vary.
    """

    def scope(case: Settings, key: str) -> tuple[str, object]:
        group, dot, _ = key.partition(".")
        return key, case.get(group) if dot else None

    values: dict[tuple[str, object], set[str]] = {}
    for case in cases:
        for key, value in case.items():
            values.setdefault(scope(case, key), set()).add(repr(value))
    return [
        {key: value for key, value in case.items() if key != "loader" and len(values[scope(case, key)]) > 1}
        for case in cases
    ]


def with_gene_lists(cases: Sequence[Settings], results: Sequence[Result]) -> list[Settings]:
    """Copies in which files with the same genes have one name: the first that a user gave, or else a digest."""
    lists = [
        str(result.conditions.job).partition(" + ")[0] if isinstance(case.get("genes"), str) else None
        for case, result in zip(cases, results, strict=True)
    ]
    names: dict[str, str] = {}
    for case, genes in zip(cases, lists, strict=True):
        if genes and not case["genes"].endswith(GENES):
            names.setdefault(genes, case["genes"])
    return [
        case | {"genes": names.get(genes, genes)} if genes else case for case, genes in zip(cases, lists, strict=True)
    ]


def renamed(results: Sequence[Result]) -> list[Result]:
    """Copies that are named by what varies among them, which matters when they come from several campaigns."""
    stores = {loader: {result.conditions.store for result in own} for loader, own in by_loader(results).items()}
    copies, other_code = [], _differing_code(results)
    for result, varied in zip(
        results, varying(with_gene_lists([Identity.of(result).settings for result in results], results)), strict=True
    ):
        if len(stores[result.loader]) == 1:  # The store has its own column, and does not tell these cases apart.
            varied.pop("store", None)
        builds = {f"{VERSION}{name}": result.versions[name] for name in other_code if name in result.versions}
        copies.append(result.model_copy(update={"varied": varied | builds}))
    return copies


def told_apart(results: Sequence[Result], campaigns: Mapping[str, str]) -> list[Result]:
    """Copies in which cases that had the same name also name their loader's class, or else their campaign."""
    namesakes = grouped(results, lambda result: result.name)
    more: dict[str, Settings] = {}
    for alike in (alike for alike in namesakes.values() if len(alike) > 1):
        classes = {result.id: result.config["loader"].get("_target_") for result in alike}
        by_class = len(set(classes.values())) == len(alike)
        for case in alike:
            more[case.id] = {"class": classes[case.id]} if by_class else {"campaign": campaigns[case.campaign]}
    return [
        result.model_copy(update={"varied": result.varied | more[result.id]}) if result.id in more else result
        for result in results
    ]


def _differing_code(results: Sequence[Result]) -> list[str]:
    """The fewest packages, or nearly, whose versions tell apart the builds that these cases ran.

    A loader's own library and the user's modules come first, since they are the likeliest to be meant.
    """
    builds = list({repr(result.versions): result.versions for result in results}.values())
    names: list[str] = []
    for one, other in combinations(builds, 2):
        if (differing := changed(one, other)) and not set(differing) & set(names):
            names.append(next((name for name in differing if name not in ("python", *ALWAYS_RECORDED)), differing[0]))
    return names
