"""The README's commands, as it spells them."""

import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import scipy.sparse as sp
import torch

from support import QUICK, ROOT, counts, write

pytestmark = pytest.mark.slow

README = (ROOT / "README.md").read_text()
COMMANDS = [shlex.split(line, comments=True) for line in re.findall(r"^    (?:python -m )?bench (.*)$", README, re.M)]
# What makes each brief.
BRIEF = {
    "loader=annbatch,direct": QUICK,
    "loader=annbatch": QUICK,
    "sweep=standard": ["dry_run=true"],  # tests/campaign/test_standard.py runs it, without the download.
    "sweep=shootout": [*QUICK[1:], "loader=direct,scdataset"],
    "tune": [*QUICK, "tune.budget_seconds=0.1", "tune.finalists=1", "tune.min_mixing=0"],
}


def test_make_run_compares_four_loaders_on_gzip_files(bench):
    make = ["make", "-sn", "-o", ".venv/.installed", "run", "VENV=.venv", "ARGS="]  # Not those of `make test`.
    recipe = subprocess.check_output(make, cwd=ROOT, text=True)
    small = ["dataset.n_obs=2100", "dataset.n_vars=200"]
    results = bench(*shlex.split(recipe.partition(" -m bench ")[2]), *QUICK[1:], *small).all_ok(4)
    assert [result["conditions"].get("route") for result in results if result["loader"] == "direct"] == ["gzip"]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_each_command_runs(bench, command):
    Path("atlas").mkdir()
    write("atlas/a.h5ad", counts())
    outcome = bench(*command, *BRIEF[command[0]])
    assert outcome.status == 0, outcome.out + outcome.err


def test_the_walkthrough_runs_from_the_slow_script_to_the_faster_ones_saved_model(bench, capfd):
    page = (ROOT / "docs/walkthrough.md").read_text()
    for name, content in re.findall(r"`(\S+\.(?:py|yaml))`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    Path("pbmc").mkdir()
    write("pbmc/a.h5ad", sp.csr_matrix(counts(600)), compression="gzip")
    Path("pbmc/genes.txt").write_text("g4\ng1\ng2\n")
    [command] = re.findall(r"^    bench (--config-dir .*)$", page, re.M)
    bench(*command.split(), *QUICK[1:]).all_ok(4)

    slow, new_loader = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("faster.py").write_text(re.sub(r"    loader = DataLoader.*\n", new_loader, slow))
    totals = []
    for script in ("train.py", "faster.py"):
        names = runpy.run_path(script, run_name="__main__")
        assert "Epoch 2: " in capfd.readouterr().err
        assert torch.load("model.pt").keys() == names["model"].state_dict().keys()
        Path("model.pt").unlink()
        totals.append(torch.cat(list(names["loader"])).sum(dim=0))
    torch.testing.assert_close(*totals)
