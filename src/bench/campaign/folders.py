"""Where a campaign and each of its cases land, and what an earlier command left there."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from bench.campaign.composer import escaped
from bench.campaign.jobs import job_config
from bench.campaign.overrides import key_of, overrides_in
from bench.cells.errors import InputError
from bench.datasets.gene_list import write_genes
from bench.plan.campaign import Plan, PlannedCase
from bench.results.folder import CAMPAIGN_MARKER, GENES, LAUNCHER_LOCK, CaseFolder, find_cases, read_all
from bench.results.schema import Result
from bench.system.redact import redact

type Earlier = dict[str, tuple[CaseFolder, Result]]  # By the cases' keys.

_HYDRAS_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"
_LONGEST_NAME = 255
_NUMBERED = "${hydra.job.num}"


def choose_root(composed: DictConfig, *, in_run_dir: bool, resume: bool) -> tuple[Path, bool]:
    """The campaign's folder, and whether it must have exactly that name."""
    hydra = composed.hydra
    root = Path(_resolved(hydra.run if in_run_dir else hydra.sweep, "dir")).expanduser().absolute()
    _check_length(root)
    is_fixed = in_run_dir or "hydra.sweep.dir" in _typed_keys(composed) or (resume and root.is_dir())
    if resume and not is_fixed:
        raise InputError("resume=true needs the campaign to resume. Add hydra.sweep.dir=multirun/...")
    if is_fixed and not resume and earlier_cases(root):
        raise InputError(f"{root} holds results already. Add resume=true to complete them, or choose another folder.")
    return root, is_fixed


def uses_run_dir(composed: DictConfig, *, is_single_run: bool) -> bool:
    """Whether the user has set `hydra.run.dir`: on the command line, or in a config for a command without -m."""
    typed = _typed_keys(composed)
    if "hydra.sweep.dir" in typed:
        return False
    is_set_in_config = dict(composed.hydra.run.items_ex(resolve=False))["dir"] != _HYDRAS_RUN_DIR
    return "hydra.run.dir" in typed or (is_set_in_config and is_single_run)


def earlier_cases(root: Path) -> Earlier:
    """The cases of the campaign in this folder, but not those of other campaigns further down."""
    below = find_cases([root]) if root.is_dir() else []
    ours = [folder for folder in below if root.resolve() in (folder.campaign_root, folder.path)]
    return {result.key: (folder, result) for folder, result in read_all(ours).items()}


def assign_folders(cases: Sequence[PlannedCase], root: Path, earlier: Earlier, *, fresh: bool) -> list[PlannedCase]:
    """Give each case its earlier folder, or the next number and the folder that `hydra.sweep.subdir` names for it.

    With `fresh`, the campaign will get a new folder, so whatever is in `root` now is no obstacle.
    """
    assigned = []
    named: dict[Path, PlannedCase] = {}
    number = len(earlier)
    for planned in cases:
        if planned.result.key in earlier:
            subdir = earlier[planned.result.key][0].path.relative_to(root.resolve())
            first_number = int(subdir.name) if subdir.name.isdigit() else list(earlier).index(planned.result.key)
            assigned.append(replace(planned, number=first_number, subdir=subdir))
            continue
        subdir = _subdir(planned, number)
        if subdir in named:
            raise InputError(
                f"hydra.sweep.subdir puts both {named[subdir].result.name} and {planned.result.name} in {subdir}. "
                "Add what they differ in, or ${hydra.job.num}."
            )
        named[subdir] = planned
        while not fresh and _is_taken(root / subdir):
            number += 1
            name = _subdir(planned, number)
            subdir = name if name not in named else Path(f"{name}-{number}")
        assigned.append(replace(planned, number=number, subdir=subdir))
        number += 1
    return assigned


@contextmanager
def claim(plan: Plan) -> Iterator[Plan]:
    """Create the campaign's folder, keep other commands out of it, and yield the plan with the folder's final name."""
    try:
        root = _create(plan.root, exactly=plan.root_is_fixed)
        lock = FileLock(root / LAUNCHER_LOCK)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another campaign is running in {plan.root}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {plan.root}: {error.strerror}. Set hydra.sweep.dir=... to another folder."
        ) from None
    try:
        if {result.id for _, result in earlier_cases(root).values()} != plan.earlier_ids:
            raise InputError(f"Another campaign has written to {root} in the meantime. Run the command again.")
        (root / CAMPAIGN_MARKER).touch()
        yield replace(plan, root=root, root_is_fixed=True)
    finally:
        lock.release()


def begin(planned: PlannedCase, folder: CaseFolder) -> None:
    """Make the case's folder, with the case in it as queued, or as ended if it will not run."""
    result = planned.result
    folder.begin(result.model_copy(update={"collected": planned.runner != "slurm" or not planned.will_run}))
    if isinstance(planned.case.settings.genes, str) and isinstance(planned.case.job.genes, tuple):
        write_genes(folder.path / GENES, planned.case.job.genes)
    if subdir := planned.hydra["output_subdir"]:  # Hydra would save these itself, but with the credentials in them.
        (folder.path / subdir).mkdir(parents=True, exist_ok=True)
        for name, content in {"config.yaml": _replayable(planned), "overrides.yaml": result.arguments}.items():
            text = yaml.safe_dump(redact(content), sort_keys=False, allow_unicode=True)
            (folder.path / subdir / name).write_text(text, encoding="utf-8")
    if result.state == "ended":
        folder.save(result)


def _replayable(planned: PlannedCase) -> dict[str, Any]:
    """A config that runs the case again, on SLURM if it ran there. It leaves the user's folders and servers behind."""
    config: dict[str, Any] = escaped(planned.result.config) | {"resume": False, "detach": False, "data_dir": None}
    config["mlflow"]["tracking_uri"] = config["lamin"]["instance"] = config["lamin"]["project"] = None
    hydra = dict(planned.result.config.get("hydra", {}))  # Its interpolations have not been resolved, and so stay.
    if planned.runner == "slurm":
        config = {"defaults": ["_self_", {"override hydra/launcher": "submitit_slurm"}], **config}
        hydra["launcher"] = escaped(planned.launcher_settings)
    return config | {"hydra": hydra} if hydra else config


def _typed_keys(composed: DictConfig) -> set[str]:
    return {key_of(override) for override in overrides_in(composed.hydra.overrides.hydra)}


def _resolved(node: DictConfig, key: str) -> str:
    try:
        return str(node[key])
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def _subdir(planned: PlannedCase, number: int) -> Path:
    if planned.hydra["sweep"]["subdir"] == _NUMBERED:  # Building each job's config would slow the planning of a grid.
        return Path(str(number))
    config = job_config(replace(planned, number=number, config=redact(planned.config)))
    config.merge_with(redact({key: planned.config[key] for key in ("mlflow", "lamin")}))  # A job does not get these.
    subdir = Path(_resolved(config.hydra.sweep, "subdir") or str(number))
    if subdir.is_absolute() or ".." in subdir.parts:
        raise InputError(f"hydra.sweep.subdir comes to {subdir}, which is outside the campaign's folder. Change it.")
    _check_length(subdir)
    return subdir


def _check_length(path: Path) -> None:
    if any(len(part.encode()) > _LONGEST_NAME for part in path.parts):
        raise InputError(
            f"A folder's name may have {_LONGEST_NAME} bytes, and {str(path)[:60]}... has more. "
            "Shorten it, perhaps with hydra.job.config.override_dirname.exclude_keys."
        )


def _is_taken(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def _create(root: Path, *, exactly: bool) -> Path:
    candidate = root
    while True:
        try:
            candidate.mkdir(parents=True, exist_ok=exactly)
            return candidate
        except FileExistsError:
            if exactly:
                raise
            candidate = root.with_name(f"{root.name}-{uuid.uuid4().hex[:4]}")  # Another began in the same second.
