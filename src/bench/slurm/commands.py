"""SLURM's command line. Nothing here needs accounting. A `cluster` of None is the one that this machine is in."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench.allocation import UNDECLARED_MEMORY_MB

ONLY_ACCOUNTED = "only sacct lists it"  # The reason in such a job's entry.


class SlurmUnreachable(Exception):
    """The message is the reason, without a full stop."""


@dataclass(frozen=True)
class Partition:
    """The most that any of its nodes has, and its time limit. None stands for what SLURM does not limit."""

    cpus: int
    memory_mb: int | None
    minutes: int | None


class QueueEntry(NamedTuple):
    state: str
    reason: str


type Queue = dict[str, QueueEntry]  # By job id.


def partition(name: str | None, cluster: str | None) -> Partition | None:
    """The named partitions, separated by commas, or the default one. None if SLURM does not know them."""
    nodes = []
    for line in _run(cluster, "sinfo", "-h", "-a", "-N", "-o", "%P|%c|%m|%l"):
        label, cpus, memory_mb, time_limit = line.split("|")
        is_wanted = label.rstrip("*") in name.split(",") if name else label.endswith("*")  # A star marks the default.
        if is_wanted:
            nodes.append(Partition(int(cpus.rstrip("+")), int(memory_mb.rstrip("+")), _minutes(time_limit)))
    if not nodes:
        return None
    limits = [node.minutes for node in nodes if node.minutes is not None]
    most_mb = max(node.memory_mb or 0 for node in nodes)
    return Partition(
        cpus=max(node.cpus for node in nodes),
        memory_mb=None if most_mb <= UNDECLARED_MEMORY_MB else most_mb,
        minutes=max(limits) if len(limits) == len(nodes) else None,
    )


def partition_names(cluster: str | None) -> list[str]:
    return sorted({line.rstrip("*") for line in _run(cluster, "sinfo", "-h", "-a", "-o", "%P")})


def queue(cluster: str | None, expected: Sequence[str] = ()) -> Queue:
    """This user's jobs, and what accounting knows of those among `expected` that squeue does not list.

    squeue forgets a job about five minutes after its end, and a site may hide live ones from it.
    """
    jobs = {}
    for line in _run(cluster, "squeue", "-h", "-a", "-r", "-t", "all", "-u", str(os.getuid()), "-o", "%i|%T|%r"):
        job_id, state, reason = line.split("|", 2)
        jobs[job_id] = QueueEntry(state, reason)
    return jobs | _accounted(cluster, [job_id for job_id in expected if job_id not in jobs])


def _accounted(cluster: str | None, job_ids: Sequence[str]) -> Queue:
    """Nothing, on a cluster without accounting."""
    arrays = ",".join(sorted(set(map(array_of, job_ids))))
    try:
        lines = _run(cluster, "sacct", "-n", "-X", "-P", "-j", arrays, "-o", "JobID,State") if job_ids else []
    except SlurmUnreachable:
        return {}
    jobs: Queue = {}
    for line in lines:
        named, state = line.split("|")
        entry = QueueEntry(state.partition(" ")[0], ONLY_ACCOUNTED)  # As in "CANCELLED by 1000".
        jobs |= dict.fromkeys(_each_job(named), entry)
    return {job_id: jobs[job_id] for job_id in job_ids if job_id in jobs}


def _each_job(named: str) -> list[str]:
    """An array's tasks that have not begun share a line, as in 7_[0,2-9%1]."""
    array, bracket, tasks = named.partition("_[")
    if not bracket:
        return [named]
    ranges = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", tasks.partition("%")[0])
    numbers = (range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in ranges)
    return [f"{array}_{number}" for own in numbers for number in own]


def array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def cancel(cluster: str | None, job_ids: Sequence[str]) -> None:
    if job_ids:
        _run(cluster, "scancel", "--quiet", *job_ids)


def _run(cluster: str | None, program: str, *arguments: str) -> list[str]:
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *arguments]
    # A user's SQUEUE_PARTITION or SINFO_FORMAT would change what these print.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    environment["SLURM_BITSTR_LEN"] = "0"  # Or a long list of an array's tasks is cut short.
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment, check=True)
    except FileNotFoundError:
        raise SlurmUnreachable(f"{command[0]} is not on this machine") from None
    except subprocess.TimeoutExpired:
        raise SlurmUnreachable(f"{command[0]} did not answer") from None
    except subprocess.CalledProcessError as error:
        raise SlurmUnreachable((error.stderr.strip().splitlines() or [f"{command[0]} failed"])[-1]) from None
    return [line.strip() for line in done.stdout.splitlines() if line.strip() and not line.startswith("CLUSTER: ")]


def _minutes(limit: str) -> int | None:
    """From [days-][hours:]minutes:seconds. None for "infinite"."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    if match is None:
        return None
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (24 * days + hours) * 60 + minutes
