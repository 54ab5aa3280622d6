"""SLURM's command line. Nothing here needs accounting."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass


class SlurmUnreachable(Exception):
    pass


@dataclass(frozen=True)
class Partition:
    """The most that any of its nodes has, and its time limit if it has one."""

    cpus: int
    memory_mb: int
    minutes: int | None


def partition(name: str | None) -> Partition | None:
    """The named partitions or the default one. None if SLURM does not know them."""
    rows = [line.split("|") for line in _run("sinfo", "-h", "-N", "-o", "%P|%c|%m|%l")]
    rows = [row for row in rows if (row[0].rstrip("*") in name.split(",") if name else row[0].endswith("*"))]
    if not rows:
        return None
    limits = [_minutes(row[3]) for row in rows]
    most_cpus, most_memory = (max(int(row[column].rstrip("+")) for row in rows) for column in (1, 2))
    return Partition(most_cpus, most_memory, None if None in limits else max(filter(None, limits), default=None))


def partition_names() -> list[str]:
    return sorted({line.rstrip("*") for line in _run("sinfo", "-h", "-o", "%P")})


def queue() -> dict[str, tuple[str, str]]:
    """The state and reason of each of this user's jobs. SLURM keeps those that ended for about five minutes."""
    rows = (
        line.split("|", 2)
        for line in _run("squeue", "-h", "-a", "-r", "-t", "all", "-u", str(os.getuid()), "-o", "%i|%T|%r")
    )
    return {job: (state, reason) for job, state, reason in rows}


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
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    return (
        None
        if match is None
        else sum(int(part or 0) * unit for part, unit in zip(match.groups(), (1440, 60, 1), strict=True))
    )
