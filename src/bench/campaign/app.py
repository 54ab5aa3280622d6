"""What Hydra hands to the sweeper, and the hooks of Hydra's that the sweeper must call itself."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from bench.campaign.composer import Composer
from bench.campaign.overrides import key_of, overrides_in

_FOR_THE_SWEEPER = (
    "hydra.mode",
    *(f"hydra.sweeper.{key}" for key in ("command", "single_run", "variables", "original")),
)


@dataclass
class HydraApp:
    """`task` is `bench.main.main`. `config` is composed from the whole command line, without the swept values."""

    context: HydraContext
    task: TaskFunction
    config: DictConfig

    @cached_property
    def composer(self) -> Composer:
        return Composer(self.context.config_loader, self.config.hydra.job.config_name)

    @property
    def hydra_overrides(self) -> list[str]:
        """The cases' overrides that start with `hydra`, which Hydra leaves out of a sweeper's arguments."""
        overrides = overrides_in(self.config.hydra.overrides.hydra)
        swept = overrides_in(self.config.hydra.sweeper.variables)
        return [override for override in overrides if key_of(override) not in _FOR_THE_SWEEPER] + swept

    @property
    def is_single_run(self) -> bool:
        return bool(self.config.hydra.sweeper.single_run)

    @property
    def original(self) -> Path | None:
        """The saved campaign whose cases the command is about, if it names one."""
        folder = self.config.hydra.sweeper.original
        return Path(folder) if folder else None

    def set_folder(self, root: Path) -> None:
        """Let callbacks find the campaign's folder where they expect it."""
        self.config.hydra.sweep.dir = str(root)

    def notify_run_start(self) -> None:
        """Every command is a multirun to Hydra. One without -m also gets the hooks of a single run."""
        if self.is_single_run:
            self.context.callbacks.on_run_start(config=self.config, config_name=self.config.hydra.job.config_name)

    def notify_run_end(self, samples_per_sec: float | None) -> None:
        if self.is_single_run:
            job_return = JobReturn(cfg=self.config, status=JobStatus.COMPLETED)
            job_return.return_value = samples_per_sec
            self.context.callbacks.on_run_end(
                config=self.config, config_name=self.config.hydra.job.config_name, job_return=job_return
            )

    def notify_multirun_end(self) -> None:
        self.context.callbacks.on_multirun_end(config=self.config, config_name=self.config.hydra.job.config_name)
