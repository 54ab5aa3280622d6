"""On a local LaminDB instance, in processes of their own, since a process can connect to only one."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from support import counts, need_isolation, write

pytestmark = pytest.mark.slow

# lamindb 2.12 asks its hub about an instance, even a local one, unless this private flag is set.
OFFLINE = "import lamindb_setup.core._settings_instance as own; own.InstanceSettings.is_on_hub = False\n"
CREATE = """
import lamindb as ln
ln.setup.init(storage="./storage", name="lab")
ln.Collection([ln.Artifact(name, key=name).save() for name in ("a.h5ad", "b.h5ad")], key="atlas").save()
print(ln.setup.settings.instance.slug)
"""
INSPECT = """
import json, sys, lamindb as ln
ln.connect(sys.argv[1])
print(json.dumps([
    {
        "rows": len(table := artifact.load()),
        "run_uids": sorted(set(table["run_uid"])),
        "run": artifact.run.uid,
        "inputs": [collection.key for collection in artifact.run.input_collections.all()],
        "projects": [project.name for project in artifact.run.projects.all()],
        "repeats": artifact.run.params["repeats"],
    }
    for artifact in ln.Artifact.filter(key="loaderbench/results.parquet").order_by("created_at")
]))
"""
MAIN = "import sys; from bench.cli import main; sys.exit(main())"
# A job gets the collection's files, so that it needs no LaminDB.
AS_ON_A_NODE = """
import sys
from bench.campaign import cases, composer, expand, slurm_jobs
with composer.open_composer() as own:
    [planned] = cases.plan_cases(own, expand.expand(own, [*sys.argv[1:], "dataset.key=atlas"]))
section = slurm_jobs._for_a_node(planned, downloads=False)["dataset"]
print(section["_target_"], len(section["path"]))
"""


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", OFFLINE + code, *arguments], capture_output=True, text=True)
    return done.returncode, (done.stdout.strip().splitlines() or [""])[-1], done.stdout + done.stderr


def test_two_campaigns_read_a_collection_and_leave_two_versions_of_the_results(monkeypatch):
    need_isolation()
    for name in ("LAMIN_SETTINGS_DIR", "LAMIN_CACHE_DIR"):
        monkeypatch.setenv(name, str(Path(name).absolute()))
    for seed, name in enumerate(("a.h5ad", "b.h5ad")):
        write(name, counts(seed=seed), kind=pd.Categorical(["x", "y"] * 20))
    status, instance, output = python(CREATE)
    assert status == 0, output

    def bench(*arguments):
        return python(MAIN, *arguments)

    dataset = ["dataset=lamin", f"dataset.instance={instance}", "dataset.label=kind", "repeats=1", "n_samples=-1"]
    tracked = [*dataset, "dataset.key=atlas", f"lamin.instance={instance}", "lamin.project=loading"]
    for extra in (["loader=annbatch,anndata_backed", "-m", "hydra.sweep.dir=first"], ["loader=scdataset"]):
        status, _, output = bench(*tracked, *extra)
        assert (status, "LaminDB: run" in output) == (0, True), output
    assert "LaminDB: run" not in bench("sync", "first")[2]

    first, second = json.loads(python(INSPECT, instance)[1])
    assert (first["rows"], second["rows"]) == (2, 3)
    assert second["run_uids"] == sorted([first["run"], second["run"]])
    assert (second["inputs"], second["projects"], second["repeats"]) == (["atlas"], ["loading"], 1)
    status, _, output = python(AS_ON_A_NODE + MAIN, *dataset, "dataset.key=atlsa")
    assert "bench.datasets.files.Files 2" in output
    assert (status, "It has: atlas" in output) == (2, True)
