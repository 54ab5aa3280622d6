"""A colleague gets a campaign's folder and copies of its files, and runs it again."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import scipy.sparse as sp

from bench.campaign.folders import begin
from bench.cells.listing import content_digest
from bench.datasets.gene_list import read_genes, write_genes
from bench.results.findings import Findings
from bench.results.folder import CaseFolder, load_cases
from released import V1, restore
from support import CONF, QUICK, counts, runs_of, write
from support.planning import planned

pytestmark = pytest.mark.slow


def test_a_campaign_runs_again_in_another_home_and_compares_as_the_same_data(mine, bench, monkeypatch, tmp_path):
    sender, colleague = tmp_path / "sender", tmp_path / "colleague"
    (sender / "atlas").mkdir(parents=True)
    monkeypatch.chdir(sender)
    for seed in range(2):
        write(f"atlas/plate{seed}.h5ad", sp.csr_matrix(counts(300, seed=seed)))
    Path("few.txt").write_text("g4\ng1\n")
    Path("many.txt").write_text("g0\ng1\ng2\n")
    own = [f"data_dir={sender}/data", f"mlflow.tracking_uri=sqlite:///{sender}/runs.db", "hydra.sweep.dir=campaign"]
    data = [*QUICK[2:], "dataset=files", f"dataset.path={sender}/atlas", "genes=few.txt,many.txt", "store=h5ad_compact"]
    sent = mine(*own, *data, "loader=clocked", "repeats=2", "batch_size=50", "-m").all_ok(2)

    shutil.copytree("campaign", colleague / "got", copy_function=shutil.copy)
    shutil.copytree("atlas", colleague / "my cells", copy_function=shutil.copy)
    monkeypatch.chdir(colleague)
    shutil.rmtree(sender)
    monkeypatch.setenv("HOME", str(colleague))
    for name in ("BENCH_DATA_DIR", "MLFLOW_TRACKING_URI", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)

    assert mine("rerun", "got").refused("dataset.path")
    outcome = mine("rerun", "got", "dataset.path=my cells", "hydra.sweep.dir=again")
    again = outcome.all_ok(2)
    assert "Compare: bench compare got again" in outcome.out
    assert "not copies" not in outcome.err
    assert [result["conditions"]["job"] for result in again] == [result["conditions"]["job"] for result in sent]
    assert str(sender) not in json.dumps(again)
    assert len(runs_of(again[0]["campaign"], f"sqlite:///{colleague}/mlflow.db")) == 2
    assert mine(*again[0]["arguments"], "dry_run=true").status == 0

    compared = bench("compare", "got", "again")
    assert (compared.status, compared.out.count("no clear difference")) == (0, 2), compared.out
    assert "the same data and the same code" in compared.out
    assert [len(group.cases) for group in Findings(load_cases([Path("got"), Path("again")])).groups] == [2, 2]

    [replayed] = mine("-cp", "got/0/.hydra", "dataset.path=my cells").all_ok(1)
    assert replayed["conditions"]["job"] == sent[0]["conditions"]["job"]
    assert not sender.exists()

    write("my cells/plate1.h5ad", sp.csr_matrix(counts(300, seed=7)))
    assert "not copies" in mine("rerun", "got", "dataset.path=my cells", "dry_run=true").err


def test_a_campaign_from_a_cluster_runs_here_or_on_the_colleagues_own(bench):
    site = ["hardware=slurm_cpu", "hardware.account=their-lab", "hardware.cpus=1", "+hydra.job.env_set.WHO=me"]
    for number, case in enumerate(planned(*QUICK, "loader=anndata_backed,direct", *site)):
        begin(case, CaseFolder(Path("got", str(number))))
    script = bench("rerun", "got", "hardware=slurm_cpu", "hardware.account=my-lab", "dry_run=true").out
    assert ("my-lab" in script, "their-lab" in script, "--cpus-per-task=1" in script) == (True, False, True)
    [here] = bench("rerun", "got", "loader=anndata_backed").all_ok(1)
    assert (here["host"]["cpus"] > 0, here["config"]["hardware"]["cpus"], "job_id" in here) == (True, 1, False)
    assert here["config"]["hydra"]["job"]["env_set"] == {"WHO": "me"}


@pytest.mark.parametrize("command", [["rerun", "what I got"], [*QUICK, "loader=direct", "store=zarr_compact"]])
def test_a_large_conversion_waits_for_the_command_that_is_printed(bench, monkeypatch, command):
    [case] = planned(*QUICK, "loader=direct", "store=zarr_compact")
    begin(case, CaseFolder(Path("what I got/0")))
    monkeypatch.setattr("bench.campaign.planning._MOST_UNASKED_BYTES", 1)
    refusal = bench(*command, "data_dir=data")
    assert (refusal.status, Path("data").exists()) == (2, False)
    _, *printed = shlex.split(refusal.err.splitlines()[-1])
    assert bench(*printed).status == 0
    [result] = bench(*command, "data_dir=data").all_ok(1)
    assert result["conditions"]["store"] == "zarr_compact"


def test_a_released_campaign_runs_again(bench):
    restore(V1)
    outcome = bench("rerun", "unfinished")
    assert [result["config"]["loader"]["block_size"] for result in outcome.all_ok(2)] == [2, 4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "a campaign's folder"),
        (["absent"], "a campaign's folder"),
        (["got", "seed=1,2"], "Leave it out"),
        (["got", "store=zarr"], "Leave it out"),
        (["got", "loader=scvi"], "no case of loader=scvi"),
        (["got", "loader.chunk_sise=3"], "chunk_size"),
    ],
)
def test_what_would_make_other_cases_is_refused(bench, arguments, words):
    [case] = planned(*QUICK, config_dir=CONF)
    begin(case, CaseFolder(Path("got/0")))
    assert bench("rerun", *arguments).refused(words)


def test_nothing_is_written_to_the_senders_bucket_or_store(bench):
    [case] = planned(*QUICK, "store=zarr_compact", "store.path=/theirs/atlas.zarr", "store_url=s3://theirs/stores")
    begin(case, CaseFolder(Path("got/0")))
    assert bench("rerun", "got").refused("s3://theirs/stores", "Add store_url=")
    plan = bench("rerun", "got", "store_url=null", "data_dir=data", "dry_run=true").out
    assert ("as zarr_compact" in plan, "theirs" in plan) == (True, False)


def test_only_a_copy_has_the_same_content():
    original = write("a.zarr", counts())
    shutil.copytree(original, "b.zarr", copy_function=shutil.copy)
    Path("b.zarr/.DS_Store").write_text("A desktop's notes")
    write("c.zarr", counts()[::-1].copy())
    a, b, c = (content_digest([Path(f"{name}.zarr")]) for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("genes", [("IDS", "CD4"), ("CD4",), ("7157", "1"), ("a,b", "c d"), ("x;y", 'q"r', "é")])
def test_saved_genes_read_back_as_they_were(genes):
    write_genes(Path("genes.csv"), genes)
    assert read_genes(Path("genes.csv")) == genes
