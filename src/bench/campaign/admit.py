"""Decide, before any work, which cases can run, and what must be prepared for them."""

import dataclasses
import math
import shlex
from collections.abc import Sequence

from bench import host
from bench.campaign.plan import Planned
from bench.case import Case
from bench.contracts import InputError, Unsupported
from bench.io.cache import Recipe
from bench.io.disk import human_size
from bench.trial.setup import usable_gpus

_MOST_UNASKED_BYTES = 20 * 10**9
_TRIAL_OVERHEAD_SECONDS = 1.5


def admit_local(planned: Planned) -> None:
    case = planned.case
    for field in dataclasses.fields(case.hardware):
        if field.default not in (dataclasses.MISSING, getattr(case.hardware, field.name)):
            raise InputError(f"hardware.{field.name} is a setting for SLURM. Add hardware=slurm_gpu or slurm_cpu.")
    if case.hardware.device == "cuda":
        usable_gpus(case, case.hardware.ranks)
    try:
        # For `auto` a GPU is the lenient guess. The case is fitted again when it runs.
        case.fit(host.limits(), gpu=case.hardware.device != "cpu")
    except Unsupported as refusal:
        planned.skip(str(refusal))


def to_prepare(cases: Sequence[Planned]) -> list[Planned]:
    """One case for each store that is missing, once it is clear that they will all fit."""
    needed: dict[tuple[object, ...], Planned] = {}
    for planned in cases:
        if missing := planned.case.data.missing():
            needed.setdefault((planned.case.data.cache, missing[-1].name), planned)
    for cache in {planned.case.data.cache for planned in needed.values()}:
        cache.check_room(bytes_to_write([planned for planned in needed.values() if planned.case.data.cache == cache]))
    return list(needed.values())


def bytes_to_write(cases: Sequence[Planned]) -> int:
    recipes: dict[str, Recipe] = {recipe.name: recipe for planned in cases for recipe in planned.case.data.missing()}
    return sum(recipe.estimated_bytes for recipe in recipes.values())


def refuse_large(cases: Sequence[Planned], arguments: Sequence[str]) -> None:
    if (size := bytes_to_write(cases)) > _MOST_UNASKED_BYTES:
        raise InputError(
            f"This would first write about {human_size(size)} to {cases[0].case.data.cache.root}. "
            f"To go ahead, run:\n  bench prepare {shlex.join(arguments)}"
        )


def expected_seconds(case: Case, samples_per_sec: float) -> float:
    """A window that is set in samples lasts as long as it takes at this guessed rate."""
    window = case.window
    samples = case.data.outline.shape[0] / case.hardware.ranks if window.one_epoch else window.samples
    seconds = min(window.seconds, samples / samples_per_sec) + case.workload.warmup_seconds + _TRIAL_OVERHEAD_SECONDS
    return case.settings.repeats * seconds


def announce(cases: Sequence[Planned], total: int) -> str:
    guess = 20_000
    seconds = sum(expected_seconds(planned.case, guess) / _at_once(planned, len(cases)) for planned in cases)
    length = (
        f"{seconds / 3600:.1f} h"
        if seconds > 5400
        else f"{seconds / 60:.0f} min"
        if seconds > 90
        else f"{seconds:.0f} s"
    )
    if any(planned.case.window.seconds == math.inf for planned in cases):
        length += f", if loaders give {guess:,} samples/s"
    count = f"{total} case{'s' * (total != 1)}" + (f", {len(cases)} to run" if len(cases) < total else "")
    return f"{count}: measuring takes about {length}."


def _at_once(planned: Planned, n_cases: int) -> int:
    return min(planned.case.hardware.max_jobs, n_cases) if planned.on_slurm else 1
