"""A search's finalists, judged by the trials that came after it chose them."""

from collections.abc import Mapping

from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.stats import pooled


def fold_finals(cases: Mapping[CaseFolder, Result]) -> dict[CaseFolder, Result]:
    """Each finalist's repeats, pooled, take the place of the trial that chose it, and keep their `repeat_of`."""
    keys = {(result.campaign, result.key) for result in cases.values()}
    repeats: dict[tuple[str, str | None], list[Result]] = {}
    folded = {}
    for folder, result in cases.items():
        if (result.campaign, result.repeat_of) in keys:
            repeats.setdefault((result.campaign, result.repeat_of), []).append(result)
        else:
            folded[folder] = result
    for folder, result in folded.items():
        if own := repeats.get((result.campaign, result.key)):
            arguments = [argument for argument in result.arguments if argument != "repeats=1"]
            named = {"key": result.key, "varied": result.varied, "config": result.config, "arguments": arguments}
            folded[folder] = pooled(own).model_copy(update=named)
    return folded
