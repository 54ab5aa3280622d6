"""The Hydra application. Its task measures one case.

`bench.cli` calls `main` with no argument. Hydra then composes the config and hands over to the sweeper in
`hydra_plugins.loaderbench`, which plans the campaign and has this task run for each case, here or on a node.
"""

from contextlib import chdir, nullcontext
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from bench.system.disk import CONF


@hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
def main(config: DictConfig) -> float | None:
    """Measure the case, write its `result.json`, and return its samples a second, or None if it is not ok.

    If cases take turns, this runs only the case's next trial, and the result comes with the last.
    """
    # Imported here, so that shell completion and `--hydra-help` need not wait for pandas.
    from bench.campaign.build import build_case
    from bench.campaign.composer import make_importable
    from bench.campaign.jobs import uses_slurm
    from bench.campaign.slurm_jobs import die_when_cancelled, reopen_if_requeued
    from bench.results.folder import CaseFolder
    from bench.trial.parent import run_case
    from bench.trial.protocol import Tasks
    from bench.trial.server import SERVER

    job = HydraConfig.get()
    folder = CaseFolder(Path(job.runtime.output_dir))
    turn = job.sweeper.get("turn")
    if uses_slurm(job) and turn is None:
        reopen_if_requeued([folder])
    # It has ended already if its data could not be prepared, or if an earlier job for it got there first.
    if not folder.ended:
        values: Any = OmegaConf.to_container(config)
        if uses_slurm(job):
            die_when_cancelled()
        tasks = Tasks.of_this_job(folder, config.timeout_seconds, on_slurm=uses_slurm(job), part=f"-{turn or 0}")
        # With hydra.job.chdir the trials run in the case's folder, but paths in the config keep their meaning.
        working_dir = Path.cwd()
        with chdir(job.runtime.cwd) if job.job.chdir else nullcontext():
            SERVER.set_variables(dict(job.job.env_set))
            make_importable(map(Path, SERVER.build_folders))
            run_case(lambda: build_case(values), folder, tasks, working_dir, by_turns=turn is not None)
    return folder.read().metrics.get("samples_per_sec") if folder.ended else None
