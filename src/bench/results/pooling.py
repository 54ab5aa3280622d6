"""Make one case of several measurements of it."""

from collections.abc import Mapping

from bench.results.comparable import conditions_of
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.settings import measured
from bench.results.summary import pooled

# `conditions_of` has what these came to. And more repeats are only more trials.
_MAY_DIFFER = ("page_cache", "output", "hardware.device", "repeats")


def pool_campaigns(cases: Mapping[CaseFolder, Result]) -> dict[CaseFolder, Result]:
    """Make one case of those that several campaigns measured alike, with the same code. It takes the first's folder.

    A search's cases are left alone, since they were chosen for their rates.
    """
    searches = {result.campaign for result in cases.values() if result.repeat_of}
    alike: dict[str, list[CaseFolder]] = {}
    for folder, result in cases.items():
        if result.status == "ok" and result.campaign not in searches:
            settings = {key: value for key, value in measured(result).items() if key not in _MAY_DIFFER}
            code = result.config["loader"].get("_target_"), result.versions, result.commit
            facts = sorted(settings.items()), conditions_of(result), code, result.dataset.fingerprint
            alike.setdefault(repr(facts), []).append(folder)
    left = dict(cases)
    for first, *others in alike.values():
        if others and len({cases[folder].campaign for folder in (first, *others)}) == 1 + len(others):
            left[first] = pooled([cases[first], *(left.pop(folder) for folder in others)])
    return left


def with_contents(cases: Mapping[CaseFolder, Result]) -> dict[CaseFolder, Result]:
    """A result of an earlier release records no content of its data, and takes it from one of the same files."""
    contents = {
        result.dataset.fingerprint: result.dataset.content for result in cases.values() if result.dataset.content
    }
    filled = dict(cases)
    for folder, result in cases.items():
        if not result.dataset.content and (content := contents.get(result.dataset.fingerprint)):
            filled[folder] = result.model_copy(
                update={"dataset": result.dataset.model_copy(update={"content": content})}
            )
    return filled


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
            finals.sort(key=lambda final: final.config["seed"])
            # The search itself added repeats=1, which the command to run the case again should not have.
            arguments = [argument for argument in result.arguments if argument != "repeats=1"]
            identity = {"key": result.key, "varied": result.varied, "config": result.config, "arguments": arguments}
            folded[folder] = pooled(list(map(_with_round, finals))).model_copy(update=identity)
    return folded


def _with_round(final: Result) -> Result:
    """Each round of finals has a seed of its own."""
    name = f"{final.campaign}/seed{final.config['seed']}"
    return final.model_copy(update={"trials": [trial.model_copy(update={"round": name}) for trial in final.trials]})
