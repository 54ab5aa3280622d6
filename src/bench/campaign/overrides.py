"""Read `key=value` as people type it, into Hydra's override grammar."""

import os
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from bench.contracts import InputError

_PARSER = OverridesParser.create()


@dataclass(frozen=True)
class Axis:
    """A key, without its `prefix` of `+`, `++` or `~`, and its one or more values, as Hydra reads them."""

    prefix: str
    key: str
    values: tuple[str, ...]

    @property
    def is_hydras(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    def override(self, value: str) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={value}"


def parse(argument: str) -> Axis:
    key, equals, text = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise InputError(f"Cannot read {argument}: settings are written key=value, without spaces. See `bench --help`.")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) and ",0" in text:
        raise InputError(
            f"{argument} would be a sweep over {text.replace(',', ' and ')}. Write {key}={text.replace(',', '')}."
        )
    is_path = key.endswith(("path", "dir", "uri")) and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
    override = (None if is_path else _try(argument)) or _try(f"{key}={_quoted(text, whole=is_path)}")
    if override is None:
        raise InputError(f"Cannot read {argument}: settings are written key=value. See `bench --help`.")
    name = override.get_key_element()
    bare = name.lstrip("+~")
    if override.is_delete():
        return Axis("~", bare, ("",))
    if not override.is_sweep_override():
        return Axis(name.removesuffix(bare), bare, (override.get_value_element_as_str(),))
    if not override.is_discrete_sweep() or override.is_hydra_override():
        raise InputError(f"Cannot sweep {argument}. List the values of a setting, as in key=1,2,3 or key=range(1,4).")
    if override.value_type is not None and override.value_type.name == "GLOB_CHOICE_SWEEP":
        return Axis(name.removesuffix(bare), bare, (text,))
    values = tuple(override.sweep_string_iterator())
    if not values:
        raise InputError(f"{argument} has no values.")
    return Axis(name.removesuffix(bare), bare, values)


def value_of(text: str) -> Any:
    return _PARSER.parse_override(f"key={text}").value()


def glob_filter(text: str, options: list[str]) -> list[str] | None:
    """The options that `glob(...)` picks, or None if `text` is something else."""
    pattern = value_of(text) if text.startswith("glob(") else None
    return None if pattern is None else list(pattern.filter(options))


def _try(argument: str) -> Override | None:
    try:
        return _PARSER.parse_override(argument)
    except HydraException:
        return None


def _quoted(text: str, *, whole: bool) -> str:
    """Hydra refuses `~`, accents, brackets and `=` outside quotes. Commas still make a list or a sweep."""
    if whole:
        return QuotedString(text, Quote.single).with_quotes()
    if text.startswith("[") and text.endswith("]"):
        return f"[{_quoted(text[1:-1], whole=False)}]"
    return ",".join(_quoted(item.strip(), whole=True) for item in text.split(","))
