"""The parts of an answer, for the page, the terminal and Markdown alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.results.schema import Result, as_typed, flatten
from bench.system.console import command_line


@dataclass(frozen=True)
class Point:
    """One line of an answer. A command, if there is one, follows the text."""

    topic: str
    text: str
    command: str = ""


@dataclass(frozen=True)
class Answer:
    """`verdicts` qualify the headline, and go wherever it does. `details` are about `first`, which heads the table."""

    headline: str
    conditions: str = ""
    verdicts: Sequence[Point] = ()
    details: Sequence[Point] = ()
    first: Result | None = None

    @property
    def points(self) -> list[Point]:
        return [*self.verdicts, *self.details]


def command_for(cases: Sequence[Result], settings: dict[str, object]) -> str:
    """The command that measures these cases by turns, with these settings on top."""
    given = [dict(_overrides(case)) for case in cases]
    if len(cases) > 1 and any(case.job_id for case in cases):
        settings = settings | {"hardware.by_turns": True}
    several_loaders = len({case.loader for case in cases}) > 1
    values: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for own in given for key in own if key.lstrip("+") not in settings):
        of_each = [
            own.get(key) or _unasked(case, key, beside_other_loaders=several_loaders)
            for case, own in zip(cases, given, strict=True)
        ]
        values[key] = list(dict.fromkeys(filter(None, of_each)))
    values |= {key: [as_typed(value)] for key, value in settings.items()}
    overrides = [f"{key}={','.join(own)}" for key, own in values.items()]
    is_sweep = any(len(own) > 1 for own in values.values())
    return command_line(["bench", *_not_overrides(cases[0]), *overrides, *(["-m"] if is_sweep else [])])


def _not_overrides(result: Result) -> list[str]:
    """The flags with their values, and any keys to remove."""
    words = result.arguments
    return [word for before, word in zip(["", *words], words, strict=False) if "=" not in word or before[:2] == "--"]


def _overrides(result: Result) -> list[tuple[str, str]]:
    others = _not_overrides(result)
    parts = (word.partition("=") for word in result.arguments if word not in others)
    return [(key, value) for key, _, value in parts]


def _unasked(result: Result, key: str, *, beside_other_loaders: bool) -> str | None:
    """The value that a case had for a setting that its command left out, or None if it has no such setting.

    Another loader's setting of that name may not take null, so it then gets the value that this came to.
    """
    settings = flatten(result.config) | {"loader": result.loader, "store": "auto"}
    if beside_other_loaders and key.startswith("loader.") and settings.get(key) is None:
        came_to = result.parameters.get(key)
        return None if came_to is None else as_typed(came_to)
    return as_typed(settings[key]) if key in settings else None
