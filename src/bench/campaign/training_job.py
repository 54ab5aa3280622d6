"""Read the training job from a case's settings, and check it against the data before anything runs."""

from pathlib import Path

from bench.cells.errors import InputError
from bench.cells.job import TrainingJob, as_columns
from bench.cells.selection import Selection, check_extras
from bench.config import Settings
from bench.datasets.base import Outline
from bench.datasets.gene_list import read_genes
from bench.plan.case import Case
from bench.results.schema import flatten

_MOST_ROWS_CHECKED = 10**7  # In a larger dataset, the values of `where` are first read when a case runs.


def job_of(settings: Settings) -> TrainingJob:
    genes = read_genes(Path(settings.genes).expanduser()) if isinstance(settings.genes, str) else settings.genes
    extras = (settings.extras,) if isinstance(settings.extras, str) else tuple(dict.fromkeys(settings.extras))
    check_extras(extras)
    # A column such as orig.ident arrives as a group within a group.
    columns = flatten(settings.where, "where.")
    where = {
        key.removeprefix("where."): tuple(values) if isinstance(values, list) else (values,)
        for key, values in columns.items()
    }
    balance, group_by = as_columns(settings.balance), as_columns(settings.group_by)
    return TrainingJob(genes=genes, where=where, extras=extras, balance=balance, group_by=group_by)


def check_job(case: Case, outline: Outline) -> None:
    """Raise if the job names what the data lacks. Data that is yet to be generated or downloaded is checked later."""
    if not case.job.parts:
        return
    if outline.item_shape or outline.images or outline.extras:
        raise InputError(f"{case.job.parts[0]} is for a matrix of cells and genes, which {outline.description} is not.")
    if "obs/None" in case.job.extras and outline.label is None:  # What obs/${dataset.label} comes to.
        raise InputError("This job takes its column from dataset.label, which is not set. Add dataset.label=COLUMN.")
    dataset = case.data.dataset.uncut
    recipe = dataset.recipe()
    if recipe is None or case.data.cache.find(recipe.name):
        selection = Selection(dataset.source(case.data.cache), case.job)
        selection.check()
        if outline.shape[0] <= _MOST_ROWS_CHECKED and not outline.remote:
            _ = selection.mask
