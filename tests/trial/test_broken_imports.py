"""A trial's process that cannot start must say why."""

from pathlib import Path

import pytest

from support import QUICK

# The launcher has imported the module by the time that this file exists. Only a trial then fails to.
BREAKS_IN_THE_TRIAL = """
import pathlib
from bench.loaders.anndata_backed import AnndataBacked
if pathlib.Path("imported").exists():
    raise ImportError("libfoo.so.1: cannot open shared object file")
pathlib.Path("imported").touch()
class Loader(AnndataBacked): pass
"""
PRELOADS_A_CRASH = """
from bench.loaders.anndata_backed import AnndataBacked
class Loader(AnndataBacked):
    preload = ("crashes",)
"""


def write_loader(name, code):
    Path("mine/loader").mkdir(parents=True)
    Path(f"mine/loader/{name}.yaml").write_text(f"_target_: {name}.Loader")
    Path(f"mine/{name}.py").write_text(code)


def test_a_loader_that_the_trial_cannot_import_gives_its_error_and_a_log(bench):
    write_loader("breaks", BREAKS_IN_THE_TRIAL)
    outcome = bench("--config-dir", "mine", "loader=breaks", *QUICK, "hardware=cpu", "hydra.run.dir=out")
    assert outcome.statuses == ["failed"]
    assert "ImportError: libfoo.so.1: cannot open" in outcome.out
    assert "breaks.py" in Path("out/case.log").read_text()


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise OSError('libcudnn.so.9 is missing')", "OSError: libcudnn.so.9"), ("import os; os.abort()", "Aborted")],
)
def test_a_broken_torch_gives_its_error_and_a_log(launch, code, cause):
    Path("site").mkdir()
    Path("site/torch.py").write_text(code)
    command = [*QUICK, "loader=anndata_backed", "hydra.run.dir=out"]
    outcome = launch(*command, path=["site"]).finish()
    assert (outcome.statuses, outcome.status) == (["failed"], 1), outcome.err
    assert cause in outcome.results[0]["reason"]
    assert "torch.py" in Path("out/case.log").read_text()


def test_a_library_that_crashes_on_import_fails_only_its_own_case(launch):
    write_loader("preloads", PRELOADS_A_CRASH)
    Path("mine/crashes.py").write_text("import ctypes\nctypes.string_at(0)")
    command = ["--config-dir", "mine", "loader=anndata_backed,preloads", *QUICK, "hydra.sweep.dir=out", "-m"]
    outcome = launch(*command, path=["mine"]).finish()
    assert outcome.statuses == ["ok", "failed"], outcome.out + outcome.err
    assert "SIGSEGV" in outcome.results[1]["reason"]
    assert "crashes.py" in Path("out/1/case.log").read_text()
