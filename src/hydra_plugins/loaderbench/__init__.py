"""loaderbench's sweeper, which plans a command's cases as one campaign and runs them.

Hydra loads this module in every Hydra program of the environment, so `bench` is imported only when a sweep starts.
"""

import pkgutil
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

_COMMANDS = {
    "measure": "bench.campaign.run:measure",
    "prepare": "bench.campaign.run:prepare",
    "rerun": "bench.campaign.run:measure",
    "tune": "bench.campaign.tune.command:tune",
}


@dataclass
class CampaignSweeperConf:
    """The command line sets `command` from its verb, and `single_run` if it has no -m. `params` is as in Hydra.

    `variables` are the overrides that sweep `hydra.job.env_set`. `original` is the folder of a campaign to run again.
    `turn` is set in a job that is to run a single trial.
    """

    _target_: str = "hydra_plugins.loaderbench.CampaignSweeper"
    command: str = "measure"
    single_run: bool = False
    variables: list[str] = field(default_factory=list)
    original: str | None = None
    turn: int | None = None
    params: dict[str, str] | None = field(default_factory=dict)
    max_batch_size: int | None = None  # Only so that a config that was written for Hydra's sweeper still composes.


ConfigStore.instance().store(group="hydra/sweeper", name="loaderbench", node=CampaignSweeperConf, provider="bench")


class CampaignSweeper(Sweeper):
    def __init__(self, command: str, **settings: Any) -> None:
        """The campaign reads the other settings from the config."""
        self.command = command

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from bench.campaign.jobs import HydraApp

        self.app = HydraApp(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        command = pkgutil.resolve_name(_COMMANDS[self.command])
        status = command(self.app, [*arguments, *self.app.hydra_overrides])
        if status:
            # Hydra drops what a sweeper returns, and calls this hook only if nothing is raised.
            self.app.notify_multirun_end()
            raise SystemExit(status)
