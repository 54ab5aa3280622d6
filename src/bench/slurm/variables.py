"""sbatch's environment variables, which win over the options in a script, and those of an allocation."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from submitit.helpers import clean_env

from bench.console import warn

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


def _overriding(options: Mapping[str, Any]) -> dict[str, str]:
    names = {*_as_variables(options), *(f"SBATCH_{name.upper()}" for name in (*_DEFAULTS, *_HARMFUL))}
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


def _as_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    flat = flattened(options)
    variables = {f"SBATCH_{key.upper().replace('-', '_')}": value for key, value in flat.items()}
    return variables | {"SLURM_CLUSTERS": flat["clusters"]} if "clusters" in flat else variables
