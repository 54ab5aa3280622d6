"""The script that `bench tune` prints for its winner."""

import dataclasses
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.cells.job import TrainingJob
from bench.cells.selection import Selection
from bench.contracts import Request
from bench.datasets.cut import Cut
from bench.loaders import snippets
from bench.plan.case import Case
from bench.results.schema import Result
from bench.trial.machine import place_store


def winning_script(case: Case, winner: Result, folder: Path) -> str:
    """For the device on which the winner ran, and with the automatic settings that the loader needs to be told.

    A long list of genes is saved in `folder`, and the script reads it from there.
    """
    loader = case.loader
    assert loader is not None
    came_to = {name: own for name, own in winner.conditions.loader_settings.items() if name not in loader.own_choices}
    if dataclasses.is_dataclass(type(loader)):
        loader = replace(loader, **came_to)  # type: ignore[type-var]
    device = "cuda:0" if winner.conditions.device == "cuda" else "cpu"
    dense = case.workload.model is not None and winner.conditions.layout == "dense"
    request = replace(case.request, device=device, world_size=1, dense=dense)
    prepared = place_store(case) if case.streams else case.data.prepare()  # Not a node's staged copy.
    if not request.job.parts:
        return loader.snippet(prepared.stored, request)
    request = replace(request, selection=Selection(prepared.source, request.job), artifacts=folder.absolute())
    if script := loader.job_snippet(prepared.stored, request):
        return script
    return snippets.adapter_script(loader, prepared.stored, request, _job_code(case, request))


def _job_code(case: Case, request: Request) -> snippets.JobCode:
    """The job's genes and cells are found in the dataset's own files, as in a trial."""
    imports = [
        "from bench.contracts import TrainingJob",
        "from bench.cells.selection import Selection",
        "from bench.writers.cache import Cache",
    ]
    dataset: Any = case.data.dataset
    uncut = dataset.uncut if isinstance(dataset, Cut) else dataset
    imports.append(snippets.import_of(type(uncut)))
    setup = [f"dataset = {snippets.call(type(uncut).__name__, snippets.settings_of(uncut))}"]
    if isinstance(dataset, Cut):
        imports.append(snippets.import_of(Cut))
        setup.append(f"dataset = Cut(dataset, {_job_call(dataset.job, request)})")
    setup.append(f"source = dataset.source(Cache(Path({str(case.data.cache.root)!r})))")
    setup.append(f"job = {_job_call(request.job, request)}")
    opener = "loader.open"
    if left := case.parts_for_harness:
        imports.append("from bench.loaders.job import WithJob")
        opener = f"WithJob(loader.open, {left!r})"
    return snippets.JobCode("\n".join(imports) + "\n", "\n".join(setup) + "\n", opener)


def _job_call(job: TrainingJob, request: Request) -> str:
    genes = [] if job.genes is None else [f"genes=tuple({snippets.genes_of(request)})"]
    return snippets.call("TrainingJob", {part: getattr(job, part) for part in job.parts if part != "genes"}, *genes)
