"""Read `key=value` as people type it, into Hydra's override grammar."""

import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException
from omegaconf import ListConfig, OmegaConf

from bench.cells.errors import InputError
from bench.cells.values import label_text
from bench.config import MOST_CASES

VARIABLES = "hydra.job.env_set."  # The only settings of Hydra's that can be swept.
_PARSER = OverridesParser.create()
_WITH_THOUSANDS_SEPARATORS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{}]*\})")
# The settings whose values are names in the user's files, and a word in such a value that is not a key.
_TAKES_NAMES = re.compile(r"\+*(where(\..+)?|genes|balance|group_by|dataset\.(label|layer)|store\.(layers|obsm))")
_WORD = re.compile(r"""'[^']*'|"[^"]*"|\w+\(.*\)|[^\s,:'"\[\]{}][^,'"\[\]{}]*?(?=\s*(?:[,:\]}]|$))""")
# These do not belong in the command line of a single case: the step before Hydra adds them, or they make a sweep.
_NOT_TO_TYPE_AGAIN = ("hydra/sweeper", "hydra.sweeper.params", "hydra/hydra_logging", "hydra/job_logging")


@dataclass(frozen=True)
class Axis:
    """A key and its one or more values, spelled as Hydra reads them. `prefix` is `+`, `++`, `~` or empty."""

    prefix: str
    key: str
    values: tuple[str, ...]

    @property
    def section(self) -> str:
        """The key's first part, such as `loader` in `loader.chunk_size`."""
        return self.key.partition(".")[0]

    @property
    def is_hydra_setting(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    def override(self, value: str) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={value}"

    def __str__(self) -> str:
        return self.override(",".join(self.values))


def parse(argument: str) -> Axis:
    key, equals, text = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise InputError(f"Cannot read {argument}: settings are written key=value, without spaces. See `bench --help`.")
    if _WITH_THOUSANDS_SEPARATORS.fullmatch(text) and ",0" in text:
        raise InputError(
            f"{argument} would be a sweep over {text.replace(',', ' and ')}. Write {key}={text.replace(',', '')}."
        )
    if _TAKES_NAMES.fullmatch(key) and (key.lstrip("+") != "genes" or text.startswith("[")):
        as_typed = _parse_strictly(f"{key}={_WORD.sub(_keep_as_typed, text)}")
        argument = as_typed.input_line if as_typed and as_typed.input_line else argument
    # os.path, because pathlib raises on text that is too long for a name, or that starts with an unknown ~user.
    if key.endswith(("path", "dir", "uri")) and os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        override = _parse_strictly(argument)
        if override is None or override.value() != text:  # Hydra would take it for a sweep, a list or a number.
            override = _parse_strictly(f"{key}={quote(text)}")
    else:
        override = _parse_strictly(argument) or _parse_strictly(f"{key}={_quote_each(text)}")
    if override is None:
        raise InputError(f"Cannot read {argument}: settings are written key=value. See `bench --help`.")
    prefixed = override.get_key_element()
    key = prefixed.lstrip("+~")
    return Axis(prefixed.removesuffix(key), key, _values(override, argument))


@functools.cache
def value_of(text: str) -> Any:
    """The result is shared between callers, so do not change it."""
    return _PARSER.parse_override(f"key={text}").value()


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def glob_filter(text: str, options: list[str]) -> list[str] | None:
    """The options that `glob(...)` picks, or None if `text` is something else."""
    pattern = value_of(text)
    return pattern.filter(options) if isinstance(pattern, Glob) else None


def overrides_in(node: ListConfig) -> list[str]:
    """One of the lists under `hydra.overrides`. Reading it item by item would resolve any `${...}` in it."""
    return [str(override) for override in OmegaConf.to_container(node) or ()]


def as_the_user_would_type(overrides: Iterable[str]) -> list[str]:
    """Without what `bench.cli.arguments` added for Hydra."""
    kept = [override for override in overrides if not key_of(override).startswith(_NOT_TO_TYPE_AGAIN)]
    return [override if key_of(override).startswith("hydra") else override.removeprefix("++") for override in kept]


def _values(override: Override, argument: str) -> tuple[str, ...]:
    if override.is_delete():
        return ("",)
    if not override.is_sweep_override():
        return (override.get_value_element_as_str(),)
    is_variable = override.key_or_group.startswith(VARIABLES)
    if not override.is_discrete_sweep() or (override.is_hydra_override() and not is_variable):
        raise InputError(f"Cannot sweep {argument}. List the values of a setting, as in key=1,2,3 or key=range(1,4).")
    if isinstance(override.value(), Glob):
        return (argument.partition("=")[2],)  # `glob_filter` expands it, once the group's options are known.
    if isinstance(override.value(), RangeSweep):
        _check_range(override.value(), argument)
    values = tuple(override.sweep_string_iterator())
    if not values:
        raise InputError(f"{argument} has no values.")
    return values


def _check_range(sweep: Any, argument: str) -> None:
    """Count its values before they are listed."""
    if not sweep.step:
        raise InputError(f"{argument} has a step of 0. Give it another.")
    if (sweep.stop - sweep.start) / sweep.step > MOST_CASES:
        raise InputError(f"{argument} has over {MOST_CASES:,} values, the most cases in a campaign. Take fewer.")


def _parse_strictly(argument: str) -> Override | None:
    try:
        return _PARSER.parse_override(argument)
    except HydraException:
        return None


def quote(text: str) -> str:
    """Hydra refuses `~`, accents, brackets and `=` outside quotes."""
    return QuotedString(text, Quote.single).with_quotes()


def _keep_as_typed(word: re.Match[str]) -> str:
    """Quote a name that Hydra would take for a number with another spelling, as it takes 1_1 for 11."""
    override = _parse_strictly(f"key={word[0]}")
    value = override and override.value()
    return quote(word[0]) if isinstance(value, int | float) and label_text(value) != word[0] else word[0]


def _quote_each(text: str) -> str:
    """Quote the items of a list or a sweep one by one, so that it stays a list or a sweep."""
    if text.startswith("[") and text.endswith("]"):
        return f"[{_quote_each(text[1:-1])}]"
    return ",".join(quote(item.strip()) for item in _COMMA_OUTSIDE_BRACES.split(text))
