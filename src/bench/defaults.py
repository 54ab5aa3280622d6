"""Let a user's class that subclasses nothing stand where a `Loader`, `Store`, `Dataset` or `Workload` is expected."""

import inspect
from types import MethodType
from typing import Any, cast


class WithDefaults:
    """Has the members of `original`, and for those that it lacks, the defaults of `base`."""

    def __init__(self, original: object, base: type) -> None:
        self._original = original
        self._base = base

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Such as the hooks that pickle looks for before `__init__` has run.
            raise AttributeError(name)
        if hasattr(self._original, name):
            return getattr(self._original, name)
        default = getattr(self._base, name)
        return MethodType(default, self._original) if inspect.isfunction(default) else default


def with_defaults[T](instance: object, base: type[T]) -> T:
    instance = original(instance)
    return instance if isinstance(instance, base) else cast("T", WithDefaults(instance, base))


def original(instance: Any) -> Any:
    """The user's own object, for code that needs its class or its fields."""
    return instance._original if isinstance(instance, WithDefaults) else instance


def missing_members(instance: object, base: type) -> list[str]:
    """The members for which `base` has no default, and which `instance` lacks."""
    attributes = [name for name in inspect.get_annotations(base) if not hasattr(base, name)]
    methods = sorted(getattr(base, "__abstractmethods__", ()))
    return [name for name in (*attributes, *methods) if not hasattr(instance, name)]
