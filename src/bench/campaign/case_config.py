"""One case's config as plain data. Copying a config of Hydra's for each case would take minutes for a large grid."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bench.campaign.overrides import value_of
from bench.cells.errors import InputError

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class CaseConfig:
    """What Hydra composed, which many cases share, and the values that were then set for this one.

    `settings` is the outcome, and `hydra` is Hydra's own section. In neither are interpolations resolved.
    """

    composed: DictConfig
    settings: dict[str, Any]
    hydra: dict[str, Any]
    values: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, composed: DictConfig) -> Self:
        settings: Any = OmegaConf.to_container(composed)
        hydra = settings.pop("hydra")
        return cls(composed, settings, hydra)

    @property
    def overrides(self) -> list[str]:
        """Those that give this case alone."""
        return [*self.hydra["overrides"]["task"], *self.hydra["overrides"]["hydra"]]

    @property
    def choices(self) -> dict[str, str | None]:
        """The option of each group."""
        return dict(self.hydra["runtime"]["choices"])

    def with_value(self, key: str, text: str) -> Self:
        try:
            settings = _updated(self.settings, key, value_of(text))
        except (OmegaConfBaseException, ValueError) as error:
            raise InputError(f"Cannot set {key}={text}: {str(error).splitlines()[0]}") from None
        override = f"{key}={text}" if key.partition(".")[0] in self.settings else f"+{key}={text}"
        overrides = self.hydra["overrides"] | {"task": [*self.hydra["overrides"]["task"], override]}
        hydra = self.hydra | {"overrides": overrides}
        return replace(self, settings=settings, hydra=hydra, values=(*self.values, (key, text)))

    def in_full(self) -> DictConfig:
        """A config of its own, in which Hydra's section can be resolved against this case's values."""
        config = copy.deepcopy(self.composed)
        with open_dict(config):
            for key, text in self.values:
                OmegaConf.update(config, key, value_of(text), force_add=True)
        config.hydra.overrides.task = self.hydra["overrides"]["task"]
        return config


def needs_resolving(settings: Any) -> bool:
    """Whether there may be an interpolation or a missing value in it."""
    text = repr(settings)
    return "${" in text or "???" in text


def escaped(value: Any) -> Any:
    """A copy in which OmegaConf reads no `${` as an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _updated(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy with the value set. OmegaConf is left all but the usual case, a plain value in place of another."""
    name, dot, rest = key.partition(".")
    if name in settings and isinstance(value, _PLAIN) and not needs_resolving(value):
        if dot and isinstance(settings[name], dict):
            return settings | {name: _updated(settings[name], rest, value)}
        if not dot and isinstance(settings[name], _PLAIN):
            return settings | {name: value}
    config = OmegaConf.create(settings)
    OmegaConf.update(config, key, value, force_add=True)
    updated: Any = OmegaConf.to_container(config)
    return dict(updated)
