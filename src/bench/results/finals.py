"""A search's finalists, judged by the trials that came after it chose them."""

from collections.abc import Mapping

from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.stats import pooled


def fold_finals(cases: Mapping[CaseFolder, Result]) -> dict[CaseFolder, Result]:
    """Make one case of each finalist, from its repeats alone. Other cases stay as they are.

    The trial that chose a finalist may have been lucky, so it is left out. The pooled result takes its folder, its
    name and its config, and keeps `repeat_of`, which marks it as a finalist.
    """
    keys = {(result.campaign, result.key) for result in cases.values()}
    repeats: dict[tuple[str, str | None], list[Result]] = {}
    folded = {}
    for folder, result in cases.items():
        if (result.campaign, result.repeat_of) in keys:
            repeats.setdefault((result.campaign, result.repeat_of), []).append(result)
        else:
            folded[folder] = result
    for folder, result in folded.items():
        finals = repeats.get((result.campaign, result.key))
        if finals:
            # The search itself added repeats=1, which the command to run the case again should not have.
            arguments = [argument for argument in result.arguments if argument != "repeats=1"]
            identity = {"key": result.key, "varied": result.varied, "config": result.config, "arguments": arguments}
            folded[folder] = pooled(finals).model_copy(update=identity)
    return folded
