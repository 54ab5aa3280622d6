"""The gain that the campaign of docs/walkthrough.md predicts, against the gain that its script then gets.

The three take turns, since a machine's speed drifts. The slow script is stopped after a part of its epoch.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pbmc
from harness import ratio

import bench

ROUNDS = 5
PAGE = (Path(__file__).parents[1] / "docs" / "walkthrough.md").read_text()
SCRIPT, NEW_LOADER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
[YAML] = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
[COMMAND] = re.findall(r"^    bench (--config-dir .*)$", PAGE, re.MULTILINE)


def run(*arguments, folder):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True)


def last_epoch(script, folder):
    """The rate that `watch` printed, and the most that it said could be gained."""
    Path(folder, "run.py").write_text(script)
    lines = re.findall(r"Epoch \d+: ([\d,]+) samples/s.* up to ([\d.]+) times", run("run.py", folder=folder).stderr)
    return float(lines[-1][0].replace(",", "")), float(lines[-1][1])


def one_round(folder, name):
    shortened = SCRIPT.replace("for x in loader:", "for _, x in zip(range(20), loader):")
    before, bound = last_epoch(shortened, folder)
    brief = ["loader=cells,direct", "repeats=1", "max_seconds=10", f"hydra.sweep.dir={name}"]
    run("-m", "bench", *COMMAND.split(), *brief, folder=folder)
    rates = bench.load_results(Path(folder, name)).set_index("loader")["samples_per_sec"]
    after, _ = last_epoch(re.sub(r"    loader = DataLoader.*\n", NEW_LOADER, SCRIPT), folder)
    return rates["direct"] / rates["cells"], after / before, bound


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "pbmc").symlink_to(pbmc.copies(6))
        Path(scratch, "train.py").write_text(SCRIPT)
        Path(scratch, "mine/loader").mkdir(parents=True)
        Path(scratch, "mine/loader/cells.yaml").write_text(YAML)
        predicted, came, bounds = zip(*(one_round(scratch, f"round{number}") for number in range(ROUNDS)), strict=True)
    for title, gains in {"At most, by `watch`": bounds, "Predicted": predicted, "Came": came}.items():
        print(f"{title}: {ratio(gains, [1] * ROUNDS)} times")
    print(f"Predicted over what came: {ratio(predicted, came)}")
