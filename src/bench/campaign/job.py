"""What Hydra's launchers run, here or on a compute node."""

import json
import os
import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from bench.campaign.build import Config, build_case
from bench.campaign.composer import make_importable
from bench.campaign.plan import Planned
from bench.console import one_line
from bench.contracts import InputError
from bench.results.folder import CaseFolder
from bench.trial.runner import run_case
from bench.trial.tasks import Team

SCRATCH = ".scratch"
_PAYLOAD = "hydra.frozen="  # Launchers leave overrides that start with `hydra.` out of their logs.


def job_config(planned: Planned) -> Config:
    return {key: value for key, value in planned.config.items() if key not in ("mlflow", "lamin")}


def frozen(planned: Planned, folder: CaseFolder) -> list[str]:
    """What a launcher is given in place of overrides: the whole config, so that no job reads the YAML again."""
    return [_PAYLOAD + json.dumps([str(folder.path), job_config(planned)])]


class _FrozenLoader:
    """The one method of Hydra's config loader that a launcher calls."""

    def load_sweep_config(self, master: DictConfig, overrides: Sequence[str]) -> DictConfig:
        folder, config = json.loads(overrides[0].removeprefix(_PAYLOAD))
        thawed = OmegaConf.create({"hydra": master.hydra, **config})
        with open_dict(thawed):
            thawed.hydra.sweep.dir, thawed.hydra.sweep.subdir = str(Path(folder).parent), Path(folder).name
        return thawed


def launcher_setup(planned: Planned, root: Path, config_dir: Path | None) -> dict[str, Any]:
    """The arguments of `Launcher.setup`, with nothing in them that the user typed but Hydra's own settings."""
    master = OmegaConf.create({"hydra": planned.hydra})
    master.hydra.sweep.dir, master.hydra.output_subdir = str(root), None
    master.hydra.overrides.task, master.hydra.job.override_dirname = [], ""
    context = HydraContext(_FrozenLoader(), Callbacks(master))  # type: ignore[arg-type]
    task = Measure(config_dir, planned.on_slurm, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return {"hydra_context": context, "task_function": task, "config": master}


@dataclass(frozen=True)
class Measure:
    """The task function. `visible_gpus` holds the launcher's CUDA_VISIBLE_DEVICES, which submitit_local blanks."""

    config_dir: Path | None
    on_slurm: bool
    visible_gpus: str | None

    def __call__(self, composed: DictConfig) -> None:
        folder = CaseFolder(Path(HydraConfig.get().runtime.output_dir))
        if folder.ended:  # Its data could not be prepared, or a job that its launcher lost sight of got there first.
            return
        config: Config = OmegaConf.to_container(composed)  # type: ignore[assignment]
        if self.config_dir:
            make_importable(self.config_dir)
        if not self.on_slurm:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            if self.visible_gpus is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_gpus
            team = Team(folder.path / SCRATCH, config["timeout_seconds"])
        else:
            _die_when_told()
            attempt = f"{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
            task, n_tasks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
            team = Team(folder.path / f"{SCRATCH}-{attempt}", config["timeout_seconds"], task, n_tasks, scheduled=True)
        run_case(lambda: build_case(config), folder, team)


def prepare(stores: Sequence[tuple[Config, Sequence[CaseFolder]]], config_dir: Path | None) -> str | None:
    """The job that prepares data. A store that fails ends the cases that wait for it, and its problem is returned."""
    _die_when_told()
    if config_dir:
        make_importable(config_dir)
    problem = None
    for config, waiting in stores:
        try:
            build_case(config).data.prepare()
        except Exception as error:
            traceback.print_exc()
            problem = str(error) if isinstance(error, InputError) else one_line(error)
            for folder in waiting:
                folder.end_without_result("failed", f"Its data could not be prepared: {problem}")
    return problem


def _die_when_told() -> None:
    """submitit ignores SIGTERM, so that a cancelled job would hold its node until SLURM's SIGKILL."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
