"""SLURM's command line. Nothing here needs accounting."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class SlurmUnreachable(Exception):
    """The message is the reason, without a full stop."""


@dataclass(frozen=True)
class Partition:
    """The most that any of its nodes has, and its time limit if it has one."""

    cpus: int
    memory_mb: int
    minutes: int | None


class QueueEntry(NamedTuple):
    state: str
    reason: str


type Queue = dict[str, QueueEntry]  # By job id.


def partition(name: str | None) -> Partition | None:
    """The named partitions, separated by commas, or the default one. None if SLURM does not know them."""
    nodes = []
    for line in _run("sinfo", "-h", "-N", "-o", "%P|%c|%m|%l"):
        label, cpus, memory_mb, time_limit = line.split("|")
        is_wanted = label.rstrip("*") in name.split(",") if name else label.endswith("*")  # A star marks the default.
        if is_wanted:
            nodes.append(Partition(int(cpus.rstrip("+")), int(memory_mb.rstrip("+")), _minutes(time_limit)))
    if not nodes:
        return None
    limits = [node.minutes for node in nodes if node.minutes is not None]
    return Partition(
        cpus=max(node.cpus for node in nodes),
        memory_mb=max(node.memory_mb for node in nodes),
        minutes=max(limits) if len(limits) == len(nodes) else None,
    )


def partition_names() -> list[str]:
    return sorted({line.rstrip("*") for line in _run("sinfo", "-h", "-o", "%P")})


def queue() -> Queue:
    """This user's jobs. SLURM keeps those that have ended for about five minutes."""
    jobs = {}
    for line in _run("squeue", "-h", "-a", "-r", "-t", "all", "-u", str(os.getuid()), "-o", "%i|%T|%r"):
        job_id, state, reason = line.split("|", 2)
        jobs[job_id] = QueueEntry(state, reason)
    return jobs


def accounted_state(job_id: str) -> str | None:
    try:
        lines = _run("sacct", "-n", "-X", "-P", "-j", job_id, "-o", "State")
    except SlurmUnreachable:
        return None
    return lines[0].split()[0] if lines else None


def cancel(job_ids: Sequence[str]) -> None:
    if job_ids:
        _run("scancel", "--quiet", *job_ids)


def _run(*command: str) -> list[str]:
    # A user's SQUEUE_PARTITION or SINFO_FORMAT would change what these print.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment, check=True)
    except FileNotFoundError:
        raise SlurmUnreachable(f"{command[0]} is not on this machine") from None
    except subprocess.TimeoutExpired:
        raise SlurmUnreachable(f"{command[0]} did not answer") from None
    except subprocess.CalledProcessError as error:
        raise SlurmUnreachable((error.stderr.strip().splitlines() or [f"{command[0]} failed"])[-1]) from None
    return [line.strip() for line in done.stdout.splitlines() if line.strip()]


def _minutes(limit: str) -> int | None:
    """From [days-][hours:]minutes:seconds. None for "infinite"."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    if match is None:
        return None
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (24 * days + hours) * 60 + minutes
