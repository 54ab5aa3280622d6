"""Submit cases to SLURM as job arrays, through hydra-submitit-launcher."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from hydra.core.singleton import Singleton
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher
from omegaconf import OmegaConf
from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import _make_sbatch_string

from bench.campaign import job
from bench.campaign.plan import Planned
from bench.campaign.resources import Resources, for_preparing
from bench.contracts import InputError
from bench.io.disk import digest
from bench.results.folder import CaseFolder
from bench.slurm.collect import LOGS

_MOST_TASKS = 1000  # SLURM's default MaxArraySize.
_SETUP = (
    "unset SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE SLURM_MEM_PER_CPU",  # Inherited inside an allocation.
    "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK SLURM_KILL_BAD_EXIT=1",
)
_RENAMED = {"name": "job_name", "timeout_min": "time", "mem_gb": "mem", "tasks_per_node": "ntasks_per_node"}


@dataclass(frozen=True)
class Array:
    cases: Sequence[Planned]
    resources: Resources


def arrays(needs: Sequence[tuple[Planned, Resources]]) -> list[Array]:
    """Cases with the same hardware and CPUs share an array, which gets the most memory and time that any needs."""
    groups: dict[str, list[tuple[Planned, Resources]]] = {}
    for planned, resources in needs:
        groups.setdefault(digest(planned.config["hardware"], resources.cpus), []).append((planned, resources))
    found = []
    for group in groups.values():
        most = replace(group[0][1], mem_gb=max(r.mem_gb for _, r in group), minutes=max(r.minutes for _, r in group))
        cases = [planned for planned, _ in group]
        found += [Array(cases[start : start + _MOST_TASKS], most) for start in range(0, len(cases), _MOST_TASKS)]
    return found


@dataclass
class Submitter:
    """Each submission waits for the one before it, so that `hardware.max_jobs` holds for the whole campaign."""

    root: Path
    config_dir: Path | None
    after: tuple[str, ...] = ()

    def prepare(
        self, cases: Sequence[Planned], waiting: Sequence[tuple[Planned, CaseFolder]]
    ) -> submitit.Job[str | None]:
        by_store: dict[str, list[CaseFolder]] = {}
        for planned, folder in waiting:
            for recipe in planned.case.data.missing()[-1:]:
                by_store.setdefault(recipe.name, []).append(folder)
        stores = [
            (job.job_config(planned), by_store.get(recipe.name, []))
            for planned in cases
            for recipe in planned.case.data.missing()[-1:]
        ]
        [submitted] = self._submit(self._preparing(cases), job.prepare, [(stores, self.config_dir)])
        return submitted

    def measure(self, array: Array, folders: Sequence[CaseFolder]) -> None:
        """The launcher is the job, as ever. Its own `launch` hides the job ids, and hangs if a job dies unaccounted."""
        launcher = SlurmLauncher()
        launcher.setup(**job.launcher_setup(array.cases[0], self.root, self.config_dir))
        calls = [
            (job.frozen(planned, folder), "hydra.sweep.dir", number, "", Singleton.get_state())
            for number, (planned, folder) in enumerate(zip(array.cases, folders, strict=True))
        ]
        jobs = self._submit(_parameters(array.cases[0], array.resources), launcher, calls)
        for folder, submitted in zip(folders, jobs, strict=True):
            folder.record_job(submitted.job_id)

    def scripts(self, to_prepare: Sequence[Planned], to_measure: Sequence[Array]) -> list[str]:
        """What would be submitted. It needs no SLURM on this machine."""
        jobs = [(self._preparing(to_prepare), 1)] if to_prepare else []
        jobs += [(_parameters(array.cases[0], array.resources), len(array.cases)) for array in to_measure]
        command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(self._logs)])
        titles = ["Preparing the data, without a GPU (hardware.prepare_partition says where):"] * bool(to_prepare)
        titles += [f"Measuring {len(array.cases)} of the cases:" for array in to_measure]
        return [
            f"{title}\n{_make_sbatch_string(command, self._logs, map_count=n if n > 1 else None, **own)}"
            for title, (own, n) in zip(titles, jobs, strict=True)
        ]

    @property
    def _logs(self) -> Path:
        return self.root / LOGS / "%j"

    def _preparing(self, cases: Sequence[Planned]) -> dict[str, Any]:
        resources, hardware = for_preparing(cases), cases[0].case.hardware
        site = _parameters(cases[0], resources)
        kept = {key: site[key] for key in ("account", "qos", "partition", "setup", "stderr_to_stdout") if key in site}
        return kept | {
            **({"partition": hardware.prepare_partition} if hardware.prepare_partition else {}),
            "job_name": "bench-prepare",
            "cpus_per_task": resources.cpus,
            "mem": f"{resources.mem_gb}G",
            "time": resources.minutes,
            "additional_parameters": site["additional_parameters"],
        }

    def _submit(
        self, parameters: dict[str, Any], function: Any, calls: Sequence[tuple[Any, ...]]
    ) -> list[submitit.Job[Any]]:
        executor = submitit.SlurmExecutor(self._logs)
        if self.after:
            ours = ":".join(["afterany", *self.after])
            extra = parameters["additional_parameters"]
            extra["dependency"] = ",".join(filter(None, [extra.get("dependency"), ours]))
        executor.update_parameters(**parameters)
        try:
            jobs = executor.map_array(function, *zip(*calls, strict=True))
        except FailedJobError as error:
            raise InputError(
                f"SLURM refused the job: {' '.join(str(error).split())} Check the settings under hardware."
            ) from None
        self.after = (jobs[0].job_id.partition("_")[0],)
        return jobs


def _parameters(planned: Planned, resources: Resources) -> dict[str, Any]:
    """sbatch's options, from `hardware`. What the user set under `hydra.launcher` goes on top."""
    hardware = planned.case.hardware
    launcher: dict[str, Any] = OmegaConf.to_container(planned.hydra.launcher)  # type: ignore[assignment]
    stock = asdict(SlurmQueueConf())
    own = {key: planned.hydra.launcher[key] for key, value in launcher.items() if value != stock.get(key)}
    for key in own.keys() & {"submitit_folder", "max_num_timeout", "signal_delay_s", "tasks_per_node", "nodes"}:
        raise InputError(
            f"hydra.launcher.{key} is set by the campaign. For several tasks, use hardware.ranks and hardware.nodes."
        )
    gpus = ["gpu", hardware.gpu_type, str(hardware.gpus or hardware.ranks_per_node)]
    asks_gpus = (hardware.device == "cuda" or hardware.gpus) and not own.keys() & {"gpus_per_node", "gpus_per_task"}
    parameters = {
        "name": "bench",
        "partition": hardware.partition,
        "account": hardware.account,
        "qos": hardware.qos,
        "constraint": hardware.constraint,
        "nodes": hardware.nodes,
        "tasks_per_node": hardware.ranks_per_node,
        "cpus_per_task": None if "cpus_per_gpu" in own else resources.cpus,
        "gres": ":".join(filter(None, gpus)) if asks_gpus else None,
        "mem_gb": None if own.keys() & {"mem_per_cpu", "mem_per_gpu"} else resources.mem_gb,
        "timeout_min": resources.minutes,
        "exclusive": hardware.exclusive or None,
        "array_parallelism": hardware.max_jobs,
        "stderr_to_stdout": True,
        **own,
        "setup": [*_SETUP, *hardware.setup, *own.get("setup", ())],
        # submitit would have the job signalled, and ended, two minutes before its time. URG does nothing.
        "additional_parameters": {"signal": "URG@1", **own.get("additional_parameters", {})},
    }
    if parameters["mem_gb"]:
        parameters["mem_gb"] = f"{parameters['mem_gb']}G"
    return {_RENAMED.get(key, key): value for key, value in parameters.items() if value is not None}
