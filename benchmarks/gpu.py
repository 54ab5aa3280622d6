"""Check the CUDA path on this machine's GPU in under 10 minutes, and write what was found to gpu.json.

It also leaves a folder that can be added to results/, beside that of `bench sweep=standard`.

Each part runs in a process of its own with a time limit, so that a crash or a hang costs only that part.
"""

import argparse
import json
import multiprocessing
import secrets
import sys
import time
import traceback
from contextlib import suppress
from datetime import date
from pathlib import Path

import psutil

from bench import allocation
from bench.results.standard import Check, Machine, Run
from bench.system import host
from bench.system.host import ALWAYS_RECORDED, Versions
from bench.trial.machine import probe_cuda

MOST_SECONDS = 570
# The parts in gpu_parts.py, and the seconds that each may take. Those that matter most come first, in case the run is
# cut short. The last one gets what the others left.
PARTS = {
    "main_job": 150,
    "delivered_values": 90,
    "known_costs": 150,
    "kernel": 50,
    "direct_against_its_limits": 230,
    "gpu_tests": MOST_SECONDS,
}
# A rehearsal may share the machine with the tests, so its limit is only there to end a hang.
REHEARSAL_SECONDS = 600


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run every part briefly on the CPU, to try the script")
    parser.add_argument("--output", type=Path, help="default: gpu.json, or rehearsal.json, in this folder")
    parser.add_argument("--table", type=Path, metavar="FILE", help="only print the table of an earlier run's file")
    options = parser.parse_args()
    if options.table:
        print(table(json.loads(options.table.read_text())))
        return 0

    deadline = time.monotonic() + MOST_SECONDS
    if not options.rehearse and not probe_cuda().gpus:
        sys.exit(f"No GPU works here: {probe_cuda().problem}. To try the script on the CPU, add --rehearse.")
    found = {
        "gpu": None if options.rehearse else probe_cuda().gpus[0],
        "date": date.today().isoformat(),
        "host": {key: value for key, value in host.describe(allocation.limits()).items() if key != "name"},
        "versions": Versions().of([*ALWAYS_RECORDED, "annbatch"]),
        "commit": host.commit(),
        "checks": [],
    }
    output = options.output or Path("rehearsal.json" if options.rehearse else "gpu.json")
    for name, seconds in PARTS.items():
        print(f"{name} ...", file=sys.stderr, flush=True)
        limit = REHEARSAL_SECONDS if options.rehearse else min(seconds, deadline - time.monotonic())
        found["checks"] += run_part(name, options.rehearse, limit)
        found["seconds"] = round(MOST_SECONDS - (deadline - time.monotonic()))
        output.write_text(json.dumps(found, indent=1) + "\n")
    folder = as_run(found).save(output.parent)
    print(f"{table(found)}\n\nWritten to {output}, and as a folder for results/ to {folder}.")
    missed = not options.rehearse and any(check.get("met") is False for check in found["checks"])
    return int(missed or any("error" in check for check in found["checks"]))


def as_run(found):
    """An error's words are left out, since they may hold a path."""
    failed = {"found": "failed to run", "met": False}
    checks = [
        Check(check=check["check"], **failed) if "error" in check else Check(**check) for check in found["checks"]
    ]
    return Run(
        id=secrets.token_hex(2),
        date=found["date"],
        machine=Machine.of(found["host"] | {"gpu": found["gpu"]}),
        commit=found["commit"],
        versions=found["versions"],
        changed=[] if found["gpu"] else ["a rehearsal on the CPU"],
        checks=checks,
    )


def run_part(name, rehearse, seconds):
    """The checks that the part got through, and its error if it had one."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=_part, args=(name, rehearse, theirs))
    process.start()
    theirs.close()
    checks, deadline = [], time.monotonic() + seconds
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            if (check := ours.recv()) is None:
                return checks
            checks.append(check)
        return [*checks, {"check": name, "error": f"not done after {seconds:.0f} s"}]
    except EOFError:
        return [*checks, {"check": name, "error": "its process crashed"}]
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.join()


def _part(name, rehearse, parent):
    try:
        import gpu_parts

        for check in getattr(gpu_parts, name)(rehearse):
            parent.send(check)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        parent.send({"check": name, "error": f"{type(error).__name__}: {str(error).strip()[-300:]}"})
    parent.send(None)


def table(found):
    """As Markdown, for docs/gpu.md."""
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    device = found["gpu"] or "**A rehearsal on the CPU: no figure here says anything of a GPU**"
    lines = [
        f"{device}. {found['host']['cpus']} CPUs ({found['host']['cpu']}), {found['date']}, {versions}.",
        "",
        "| check | found | target | met |",
        "|---|--:|--:|---|",
    ]
    for check in found["checks"]:
        if "error" in check:
            cells = [check["check"], " ".join(check["error"].replace("|", "/").split()), "", "failed to run"]
        else:
            verdict = {True: "yes", False: "**no**", None: ""}[check["met"] if found["gpu"] else None]
            cells = [check["check"], check["found"], check["target"], verdict]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
