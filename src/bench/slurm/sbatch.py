"""What to ask SLURM for: the resources that a case needs, and sbatch's options as submitit takes them.

The user's settings are checked against the case, and no variable in the environment may override them.
"""

import functools
import inspect
import math
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from submitit.helpers import clean_env
from submitit.slurm.slurm import _make_sbatch_string

from bench.allocation import Limits
from bench.cells.errors import InputError, suggest
from bench.plan.campaign import PlannedCase, Resources, bytes_to_write
from bench.slurm import commands
from bench.system.console import warn

type Options = dict[str, Any]

_CPUS_PER_RANK = 8
_HARNESS_BYTES = 2 * 10**9  # For each task: the watching process, the fork server and the audit.
_MODEL_BYTES = 8 * 10**9  # A guess, since only a trial builds the model.
_MOST_CACHED_BYTES = 32 * 10**9
_SLOW_SAMPLES_PER_SEC = 500
_SLOW_BYTES_PER_SEC = 20 * 10**6
_STARTUP_SECONDS = 300
_PREPARING_CPUS, _LEAST_PREPARING_GB, _LEAST_PREPARING_MINUTES = 4, 8, 15
_UNKNOWN_MB = 2**22
_UNKNOWN = commands.Partition(cpus=2**10, memory_mb=_UNKNOWN_MB, minutes=None)  # For a dry run where there is no SLURM.

_SETUP = (
    "export SLURM_KILL_BAD_EXIT=1 SLURM_EXPORT_ENV=ALL",
    # srun 22.05 does not inherit this. With cpus_per_gpu there is none.
    'if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi',
)
_SET_BY_THE_CAMPAIGN = ("submitit_folder", "max_num_timeout", "signal_delay_s", "tasks_per_node", "nodes")
_FOR_THE_GPU_JOB = ("gres", "gpu", "constraint", "cpus-per", "mem", "ntasks")  # The starts of options' names.
# From the names under `hydra.launcher` to sbatch's.
_RENAMED = {"name": "job_name", "timeout_min": "time", "mem_gb": "mem", "tasks_per_node": "ntasks_per_node"}
# These say where a user's jobs go. They stand in for the settings that are not given.
_DEFAULTS = ("account", "partition", "qos", "constraint", "clusters")
# These would change a job's size or its logs, hide the environment from it, or make sbatch wait for its end.
_HARMFUL = (
    "ARRAY_INX", "CPUS_PER_GPU", "ERROR", "EXPORT", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "GRES", "JOB_NAME",
    "MEM_PER_CPU", "MEM_PER_GPU", "MEM_PER_NODE", "OPEN_MODE", "OUTPUT", "SIGNAL", "TIMELIMIT", "WAIT",
)  # fmt: skip
# These say how to reach the cluster, or are a user's own choices for sbatch.
_PASSED_ON = ("SLURM_CONF", "SLURM_JWT", "SBATCH_")
_OF_A_GPU_JOB = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")


def resources_for_case(planned: PlannedCase) -> Resources:
    """Raises `Unsupported` if the case cannot run on the partition's nodes."""
    case, hardware, name = planned.case, planned.case.hardware, planned.result.name
    partition = _partition(partition_name(planned), cluster_name(planned), dry_run=case.settings.dry_run)
    tasks = hardware.ranks_per_node
    most_cpus = partition.cpus // tasks
    most_gb = _most_gb(partition)
    _check("cpus", hardware.cpus or 1, most_cpus)
    _check("mem_gb", hardware.mem_gb, most_gb)
    _check("timeout_min", hardware.timeout_min, partition.minutes)

    cpus = hardware.cpus or min(_CPUS_PER_RANK, most_cpus)
    case = case.on(Limits(cpus * tasks, (hardware.mem_gb or most_gb) * 2**30), gpu=hardware.device != "cpu")
    if case.workers > cpus and not hardware.cpus:
        cpus = min(case.workers + 1, most_cpus)
    if case.workers > cpus:
        warn(f"{name} will have {case.workers} workers on {cpus} CPUs. Raise hardware.cpus if the nodes allow.")

    least_minutes = planned.least_trials * case.trial_seconds(math.inf) / 60
    time_limit = hardware.timeout_min or partition.minutes or math.inf
    if least_minutes > time_limit:
        raise InputError(
            f"{name} needs at least {math.ceil(least_minutes)} minutes, and its job may have {time_limit}. "
            "Raise hardware.timeout_min, or lower repeats or max_seconds."
        )

    store_bytes = case.data.outline.shape[0] * case.data.outline.row_bytes
    will_be_warmed = case.settings.page_cache == "warm" or store_bytes < _MOST_CACHED_BYTES
    memory = 2 * case.memory_bytes + tasks * _HARNESS_BYTES
    if case.workload.model is not None:
        memory += tasks * _MODEL_BYTES
    if will_be_warmed:  # The page cache counts towards a job's memory, and a store is warmed if it fits in half.
        memory += 2 * store_bytes
    # Time for a slow loader, and for a hang that must run into its timeout.
    seconds = case.settings.timeout_seconds + _STARTUP_SECONDS
    trials = planned.result.most_trials if hardware.by_turns or case.has_step else planned.least_trials
    growth = max(0, case.window.grows_to_seconds - case.window.seconds)
    seconds += trials * (2 * case.trial_seconds(_SLOW_SAMPLES_PER_SEC) + growth)
    if will_be_warmed or hardware.stage_dir:
        seconds += store_bytes / _SLOW_BYTES_PER_SEC
    return Resources(
        cpus=cpus,
        mem_gb=partition.memory_mb and (hardware.mem_gb or min(math.ceil(memory / 2**30), most_gb)),
        minutes=hardware.timeout_min or _within(partition, seconds),
    )


def resources_for_all(cases: Sequence[PlannedCase]) -> Resources:
    """What a job array asks for: the most that any of its cases needs. A job of turns needs all their time."""
    needs = [planned.resources for planned in cases if planned.resources]
    minutes = max(need.minutes for need in needs)
    if (first := cases[0]).case.hardware.by_turns:
        partition = _partition(partition_name(first), cluster_name(first), dry_run=first.case.settings.dry_run)
        minutes = _within(partition, 60 * sum(need.minutes for need in needs))
    return Resources(max(need.cpus for need in needs), max(need.mem_gb or 0 for need in needs) or None, minutes)


def resources_for_preparing(cases: list[PlannedCase]) -> Resources:
    """At least the memory and time that the user set for measuring, as far as the partition allows."""
    first, hardware = cases[0], cases[0].case.hardware
    name = hardware.prepare_partition or partition_name(first)
    partition = _partition(name, cluster_name(first), dry_run=first.case.settings.dry_run)
    seconds = 60 * _LEAST_PREPARING_MINUTES + 2 * bytes_to_write(cases) / _SLOW_BYTES_PER_SEC
    return Resources(
        cpus=min(_PREPARING_CPUS, partition.cpus),
        mem_gb=partition.memory_mb and min(max(_LEAST_PREPARING_GB, hardware.mem_gb or 0), _most_gb(partition)),
        minutes=_within(partition, max(seconds, 60 * (hardware.timeout_min or 0))),
    )


def check_launcher_settings(planned: PlannedCase) -> None:
    for key in planned.launcher_settings:
        if key in _SET_BY_THE_CAMPAIGN:
            raise InputError(
                f"hydra.launcher.{key} is set by the campaign. "
                "For several tasks, use hardware.ranks and hardware.nodes."
            )
        known = [*inspect.signature(_make_sbatch_string).parameters, *_RENAMED]
        if key not in known:
            raise InputError(f"There is no setting hydra.launcher.{key}. {suggest(key, known)}")


def check_text(options: Options, logs: Path) -> None:
    """Each option is a comment in a shell script, so a line break in one would start a command."""
    for key, value in (flattened(options) | {"output": logs}).items():
        if key not in ("setup", "teardown") and not f"{key}{value}".isprintable():
            raise InputError(f"sbatch's option {key!r} would be {str(value)!r}. Take the control character out of it.")


def cluster_name(planned: PlannedCase) -> str | None:
    """The cluster that the user named, if any."""
    extra = planned.launcher_settings.get("additional_parameters", {})
    name = extra.get("clusters") or extra.get("cluster") or default_for("clusters")
    if name and ("," in str(name) or name == "all"):
        raise InputError(f"clusters={name} names several, and a campaign's jobs wait for each other. Name one.")
    return str(name) if name else None


def partition_name(planned: PlannedCase) -> str | None:
    given: str | None = planned.launcher_settings.get("partition")
    return given or planned.case.hardware.partition or default_for("partition")


def for_measuring(planned: PlannedCase, resources: Resources) -> Options:
    """From `hardware`. What the user set under `hydra.launcher` goes on top."""
    hardware, given = planned.case.hardware, planned.launcher_settings
    options = {
        "name": "bench",
        "partition": partition_name(planned),
        "account": hardware.account or default_for("account"),
        "qos": hardware.qos or default_for("qos"),
        "constraint": hardware.constraint or default_for("constraint"),
        "nodes": hardware.nodes,
        "tasks_per_node": hardware.ranks_per_node,
        "cpus_per_task": None if "cpus_per_gpu" in given else resources.cpus,
        "gres": None if given.keys() & {"gpus_per_node", "gpus_per_task"} else _gres(planned),
        "mem_gb": None if given.keys() & {"mem_per_cpu", "mem_per_gpu"} else resources.mem_gb,
        "timeout_min": resources.minutes,
        "exclusive": hardware.exclusive or None,
        "array_parallelism": hardware.max_jobs,
        "stderr_to_stdout": True,
        **given,
        "setup": [*_SETUP, *hardware.setup, *given.get("setup", ())],
        # submitit would have the job signalled, and ended, two minutes before its time. URG does nothing.
        "additional_parameters": {"signal": "URG@1", **given.get("additional_parameters", {})},
    }
    if name := cluster_name(planned):
        options["additional_parameters"].pop("cluster", None)
        options["additional_parameters"]["clusters"] = name
    if options["mem_gb"]:
        options["mem_gb"] = f"{options['mem_gb']}G"
    return {_RENAMED.get(key, key): value for key, value in options.items() if value is not None}


def for_preparing(planned: PlannedCase, resources: Resources) -> Options:
    """One task without a GPU, under the same account as the case."""
    hardware, measuring = planned.case.hardware, for_measuring(planned, resources)
    extra = {
        key: value
        for key, value in measuring["additional_parameters"].items()
        if not key.replace("_", "-").startswith(_FOR_THE_GPU_JOB)
    }
    # A QOS goes with its partition, and one for GPUs may refuse a job that has none.
    measuring_qos = extra.pop("qos", measuring.get("qos"))
    options = {key: measuring.get(key) for key in ("account", "setup", "stderr_to_stdout")} | {
        "job_name": "bench-prepare",
        "partition": hardware.prepare_partition or measuring.get("partition"),
        "qos": hardware.prepare_qos or (None if hardware.prepare_partition else measuring_qos),
        "cpus_per_task": resources.cpus,
        "mem": resources.mem_gb and f"{resources.mem_gb}G",
        "time": resources.minutes,
        "additional_parameters": extra,
    }
    return {key: value for key, value in options.items() if value is not None}


def script(options: Options, logs: Path, n_cases: int = 1) -> str:
    """The script that submitit would submit. This needs no SLURM on this machine."""
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(logs)])
    return _make_sbatch_string(command, logs, map_count=n_cases if n_cases > 1 else None, **options)


def default_for(option: str) -> str | None:
    """What the environment has for one of sbatch's options."""
    own = os.environ.get(f"SBATCH_{option.upper()}")
    return own or (os.environ.get("SLURM_CLUSTERS") if option == "clusters" else None) or None


def flattened(options: Mapping[str, Any]) -> dict[str, Any]:
    """submitit's own options and its `additional_parameters` side by side, as sbatch gets them."""
    own = {key: value for key, value in options.items() if key != "additional_parameters"}
    return {**own, **options["additional_parameters"]}


def warn_of_ignored(options: Mapping[str, Any]) -> None:
    """Name the variables that a job with these options will not follow."""
    given = _as_variables(options)
    ignored = [f"{name}={value}" for name, value in _overriding(options).items() if str(given.get(name)) != value]
    if ignored:
        warn(f"The jobs follow the settings under hardware, and not {', '.join(ignored)}.")


@contextmanager
def options_hold(options: Mapping[str, Any]) -> Iterator[None]:
    """Take out of the environment, which a job inherits, whatever would override these options.

    That includes the variables of an allocation from which the job is submitted. Its srun would go by them.
    """
    overriding = _overriding(options)
    kept = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON) and name not in overriding}
    with clean_env(_OF_A_GPU_JOB if "SLURM_JOB_ID" in os.environ else ()):
        os.environ.update(kept)
        yield


def _most_gb(partition: commands.Partition) -> int:
    return max(1, (partition.memory_mb or _UNKNOWN_MB) // 1024)


def _within(partition: commands.Partition, seconds: float) -> int:
    """In whole minutes, and no more than the partition's limit."""
    minutes = math.ceil(seconds / 60)
    return min(minutes, partition.minutes or minutes)


def _check(key: str, asked: int | None, most: int | None) -> None:
    """SLURM accepts some such jobs, and leaves them pending for ever."""
    if asked and most is not None and asked > most:
        raise InputError(
            f"hardware.{key}={asked} is more than the partition allows ({most}). Lower it, or choose another partition."
        )


@functools.cache
def _partition(name: str | None, cluster: str | None, *, dry_run: bool) -> commands.Partition:
    try:
        found = commands.partition(name, cluster)
        if found is None and name and not dry_run:
            raise InputError(f"SLURM has no partition {name}. {suggest(name, commands.partition_names(cluster))}")
    except commands.SlurmUnreachable as error:
        if not dry_run:
            raise InputError(f"Cannot reach SLURM: {error}. Submit from a login node, or add dry_run=true.") from None
        found = None
    return found or _UNKNOWN


def _gres(planned: PlannedCase) -> str | None:
    hardware = planned.case.hardware
    if hardware.device != "cuda" and not hardware.gpus:
        return None
    count = hardware.gpus or hardware.ranks_per_node
    return f"gpu:{hardware.gpu_type}:{count}" if hardware.gpu_type else f"gpu:{count}"


def _overriding(options: Mapping[str, Any]) -> dict[str, str]:
    names = {*_as_variables(options), *(f"SBATCH_{name.upper()}" for name in (*_DEFAULTS, *_HARMFUL))}
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


def _as_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    flat = flattened(options)
    variables = {f"SBATCH_{key.upper().replace('-', '_')}": value for key, value in flat.items()}
    return variables | {"SLURM_CLUSTERS": flat["clusters"]} if "clusters" in flat else variables
