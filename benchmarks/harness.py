"""What the scripts share: real counts, and the real command line."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from bench.datasets.pbmc import Plates
from bench.writers.cache import Cache

CONF = str(Path(__file__).parent / "conf")


def pbmc(copies: int) -> Path:
    """The folder of dataset=pbmc with so many copies. They are written the first time."""
    return Cache.at(None).ensure(Plates(copies).recipe()).paths[0].parent


def measure(*arguments: str, config_dir: str = CONF) -> list[dict]:
    """The results of one campaign, in the order of its cases. All must be ok."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bench", "--config-dir", config_dir, "hydra.sweep.dir=out", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        files = sorted(Path(folder).glob("out/*/result.json"), key=lambda file: int(file.parent.name))
        results = [json.loads(file.read_text()) for file in files]
    if done.returncode or any(result["status"] != "ok" for result in results):
        sys.exit(done.stdout + done.stderr)
    return results


def rate_of(result: dict) -> float:
    return result["metrics"]["samples_per_sec"]


def ratio(ours: Iterable[float], theirs: Iterable[float]) -> str:
    """The median of the rounds' ratios, with their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
