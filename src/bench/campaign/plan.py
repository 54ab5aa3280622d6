"""Check every case of a campaign before any work, and give each its identity."""

import copy
import json
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from omegaconf import DictConfig

from bench.campaign.build import Config, build_case, build_dataset, choose_store, resolve
from bench.campaign.composer import Composer
from bench.campaign.expand import Point
from bench.case import Case
from bench.contracts import InputError
from bench.datasets.source import Outline
from bench.io.cache import Cache
from bench.io.disk import digest
from bench.results.schema import Conditions, DatasetFacts, Result, Status, flatten
from bench.results.settings import OF_THE_CAMPAIGN, Settings, measured, varying
from bench.tracking.tracker import tracking_uri

_GROUPS = ("dataset", "store", "hardware", "workload")


@dataclass(eq=False)
class Planned:
    """`config` is what the job gets. `result` stands for the case until it has run."""

    case: Case
    config: Config
    hydra: DictConfig
    result: Result
    ruled_out: bool = False

    @property
    def launcher(self) -> str:
        return str(self.hydra.launcher._target_).rpartition(".")[2]

    @property
    def on_slurm(self) -> bool:
        return self.launcher == "SlurmLauncher"

    @property
    def skipped(self) -> bool:
        return self.result.status == "skipped"

    def with_seed(self, seed: int) -> "Planned":
        """The same point, as a case of its own."""
        result = self.result.model_copy(
            deep=True, update={"id": uuid.uuid4().hex, "key": f"{self.result.key}-seed{seed}"}
        )
        result.repeat_of = self.result.key
        result.varied["seed"] = result.config["seed"] = seed
        result.arguments.append(f"seed={seed}")
        case = replace(self.case, settings=replace(self.case.settings, seed=seed))
        return Planned(case, self.config | {"seed": seed}, self.hydra, result)

    def skip(self, reason: str) -> None:
        self.rule_out("skipped", reason)

    def rule_out(self, status: Status, reason: str) -> None:
        """It has ended without running."""
        self.result.status, self.result.reason, self.ruled_out = status, reason, True


def plan(composer: Composer, points: Sequence[Point]) -> list[Planned]:
    campaign = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"
    outlines: dict[str, Outline] = {}
    cases: dict[str, Planned] = {}
    chosen: dict[str, Settings] = {}
    for_any_store: set[str] = set()
    for point in points:
        config, names = resolve(point.config), point.config.hydra.runtime.choices
        config["mlflow"]["tracking_uri"] = tracking_uri(config["mlflow"]["tracking_uri"])
        config["data_dir"] = str(Cache.at(config["data_dir"]).root)
        if (dataset := digest(config["dataset"])) not in outlines:
            outlines[dataset] = build_dataset(config).outline()
        outline, store = outlines[dataset], names.get("store")
        settings = flatten(config) | {group: names.get(group) for group in ("loader", *_GROUPS)}
        settings["loader"] = settings["loader"] if config["loader"] else settings.pop("workload")
        if "_target_" not in config["store"]:
            for_any_store |= {key for key, value in config["store"].items() if value is not None}
            store, config["store"] = choose_store(composer, config, outline.formats)
        case = build_case(config, outline)
        result = _pending(composer, point, case, config, store, campaign)
        identity = digest(config, result.loader, str(point.config.hydra.launcher))
        if identity not in cases:  # Two sweeps may share a point.
            cases[identity], chosen[identity] = Planned(case, config, copy.copy(point.config.hydra), result), settings

    planned = list(cases.values())
    for key in for_any_store.difference(*(own.config["store"] for own in planned)):
        raise InputError(
            f"No store that these loaders use, such as {planned[0].result.conditions.store}, has store.{key}."
        )
    _name(planned, list(chosen.values()))
    _key(planned)
    return planned


def _pending(composer: Composer, point: Point, case: Case, config: Config, store: str, campaign: str) -> Result:
    names, outline = point.config.hydra.runtime.choices, case.data.outline
    arguments = ["--config-dir", str(composer.config_dir)] if composer.config_dir else []
    arguments += ["--config-name", composer.config_name] if composer.config_name != "config" else []
    arguments += [
        own for own in point.overrides if not own.startswith((*OF_THE_CAMPAIGN, "hydra.sweep.", "hydra.run."))
    ]
    return Result(
        id=uuid.uuid4().hex,
        key="",
        campaign=campaign,
        status="failed",
        reason="It has not ended: it is still queued or running, or its campaign was killed.",
        loader=names.get("loader" if case.uses_loader else "workload") or type(case.loader).__name__,
        workload=names.get("workload") or "epoch",
        arguments=arguments,
        conditions=Conditions(store=store),
        dataset=DatasetFacts(
            name=names.get("dataset") or "",
            description=outline.description,
            fingerprint=outline.fingerprint,
            n_obs=outline.shape[0],
            n_vars=outline.shape[1],
            n_files=outline.n_files,
        ),
        config=json.loads(json.dumps(config)),
    )


def _name(cases: Sequence[Planned], settings: Sequence[Settings]) -> None:
    for case, varied in zip(cases, varying(settings), strict=True):
        for key in varied.keys() & OF_THE_CAMPAIGN:
            raise InputError(f"{key} holds for the whole campaign, and cannot be swept.")
        if "store" in varied:
            varied["store"] = case.result.conditions.store
        case.result.varied = json.loads(json.dumps(varied))


def _key(cases: Sequence[Planned]) -> None:
    seen: Counter[str] = Counter()
    for case in cases:
        settings = measured(case.result) | {"dataset.path": case.result.dataset.fingerprint}  # However it is spelled.
        key = digest(settings | {"hardware.partition": None})  # Leaving a partition is a common reason to resume.
        seen[key] += 1
        case.result.key = key if seen[key] == 1 else f"{key}-{seen[key]}"
