"""Run cases on this machine through Hydra's launcher, one at a time, whatever the launcher would do by itself."""

import shutil
from pathlib import Path

from hydra.core.plugins import Plugins
from submitit.core.utils import UncompletedJobError

from bench.campaign.job import SCRATCH, frozen, launcher_setup
from bench.campaign.plan import Planned
from bench.console import one_line
from bench.results.folder import CaseFolder

_NO_TIME_LIMIT_MIN = 525_600


def run_local(planned: Planned, folder: CaseFolder, root: Path, config_dir: Path | None) -> None:
    shutil.rmtree(folder.path / SCRATCH, ignore_errors=True)
    setup = launcher_setup(planned, root, config_dir)
    if planned.launcher == "LocalLauncher" and not any(
        "timeout_min=" in typed for typed in planned.hydra.overrides.hydra
    ):
        setup["config"].hydra.launcher.timeout_min = _NO_TIME_LIMIT_MIN  # `timeout_seconds` guards against a hang.
    launcher = Plugins.instance().instantiate_launcher(**setup)
    try:
        for job in launcher.launch([frozen(planned, folder)], initial_job_idx=0):
            job.return_value  # noqa: B018 (raises what the job raised)
        reason = "Its job ended without a result."
    except UncompletedJobError:
        reason = "Its job was killed before it could write a result."
    except Exception as error:
        reason = one_line(error)
    if not folder.ended:
        folder.end_without_result("failed", reason)
