"""Check a section of config against the dataclass behind it, and say what is wrong in one line."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from bench.cells.errors import InputError, suggest


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


type Integer = Annotated[int, BeforeValidator(_not_bool)]
type Count = Annotated[Integer, Field(ge=0)]
type Positive = Annotated[Integer, Field(gt=0)]
type Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
type Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]


def checked(cls: type, values: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """Every field of `cls`, in its declared type, from `values` or else from its default."""
    prefix = f"{section}." if section else ""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    for key in values:
        if key not in fields:
            raise InputError(f"There is no setting {prefix}{key}. {suggest(str(key), fields)}")
    result = {}
    for name, field in fields.items():
        if name in values:
            result[name] = _coerced(_adapter(cls, name), values[name], prefix + name)
        elif field.default is not dataclasses.MISSING:
            result[name] = field.default
        elif field.default_factory is dataclasses.MISSING:
            raise InputError(f"{prefix}{name} has no default. Add {prefix}{name}=...")
    return result


@functools.cache
def _adapter(cls: type, name: str) -> TypeAdapter[Any]:
    try:
        hint = get_type_hints(cls, include_extras=True)[name]
    except NameError:  # An annotation names something that is imported only for type checkers.
        hint = Any
    # The tuple lets the config apply to every kind of type: pydantic refuses one for a bare dataclass.
    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return TypeAdapter(tuple[hint], config=config)  # type: ignore[valid-type]


def _coerced(adapter: TypeAdapter[Any], value: object, key: str) -> Any:
    try:
        return adapter.validate_python((value,))[0]
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
        problem = problem.partition(", unable to parse")[0]
        raise InputError(f"{key}={'null' if value is None else value}: {problem}.") from None
