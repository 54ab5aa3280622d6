"""Run the real command line from a benchmark."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

CONF = str(Path(__file__).parent / "conf")


def measure(*arguments: str) -> list[dict]:
    """The results of one campaign, in the order of its cases. All must be ok."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bench", "--config-dir", CONF, "hydra.sweep.dir=out", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        files = sorted(Path(folder).glob("out/*/result.json"), key=lambda file: int(file.parent.name))
        results = [json.loads(file.read_text()) for file in files]
    if done.returncode or any(result["status"] != "ok" for result in results):
        sys.exit(done.stdout + done.stderr)
    return results
