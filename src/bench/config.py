"""The schemas of the settings that have no `_target_`, and the check of any section against its dataclass.

The files in conf/ hold the defaults, and explain them.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, TypedDict, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config

from bench.cells.errors import InputError, suggest

WHOLE_EPOCH = -1
# docs/sweeps.md states these limits.
MOST_CASES = 10_000
MOST_EPOCHS = 1_000_000
_MOST_REPEATS, _MOST_BATCH_ROWS = 1000, 10_000_000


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
    try:
        return dict(_adapter(cls).validate_python(values))
    except ValidationError as error:
        problems, known = error.errors(), [field.name for field in dataclasses.fields(cls) if field.init]
    problem = min(problems, key=lambda problem: problem["loc"][0] in known)  # A mistyped key also leaves one missing.
    name = problem["loc"][0]
    key = f"{section}.{name}" if section else name
    if name not in known:
        raise InputError(f"There is no setting {key}. {suggest(str(name), known)}")
    if name not in values:
        raise InputError(f"{key} has no default. Add {key}=...")
    value = values[str(name)]
    cause = problem["msg"].removeprefix("Input ").removeprefix("Value error, ").partition(", unable to parse")[0]
    raise InputError(f"{key}={'null' if value is None else value}: {cause}.")


@functools.cache
def _adapter(cls: type) -> TypeAdapter[Any]:
    """It checks a dict with the fields of `cls`. Checking `cls` itself would run a user's constructor."""
    try:
        hints = get_type_hints(cls, include_extras=True)
    except NameError:  # An annotation names something that is imported only for type checkers.
        hints = {}
    keys = {field.name: _key_for(field, hints.get(field.name, Any)) for field in dataclasses.fields(cls) if field.init}
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return TypeAdapter(with_config(config)(TypedDict(cls.__name__, keys)))  # type: ignore[operator]


def _key_for(field: dataclasses.Field[Any], hint: Any) -> Any:
    """A factory is left to the constructor, since it may give another value where the case runs."""
    if field.default is not dataclasses.MISSING:
        return Annotated[hint, Field(default=field.default)]
    return hint if field.default_factory is dataclasses.MISSING else NotRequired[hint]


def _count_names_or_file(genes: object) -> object:
    if isinstance(genes, list | tuple | str | None) or (type(genes) is int and genes > 0):
        return genes
    raise ValueError("should be a count above 0, a list of names, or a file")


@dataclass(frozen=True)
class Settings:
    batch_size: Annotated[Positive, Field(le=_MOST_BATCH_ROWS)]
    shuffle: bool
    drop_last: bool
    seed: Count
    n_samples: Integer | None
    max_seconds: Duration | None
    repeats: Annotated[Positive, Field(le=_MOST_REPEATS)] | None
    timeout_seconds: Duration
    page_cache: Literal["auto", "warm", "cold", "out_of_core", "asis"]
    output: Literal["native", "sparse", "dense"] | None
    step_ms: Amount
    data_dir: str | None
    store_url: str | None
    resume: bool
    dry_run: bool
    detach: bool
    # The training job. These have defaults here too, for the configs that release 0.1.0 saved.
    genes: Annotated[int | tuple[str, ...] | str | None, BeforeValidator(_count_names_or_file)] = None
    where: dict[str, Any] = dataclasses.field(default_factory=dict)
    extras: tuple[str, ...] | str = ()
    balance: str | tuple[str, ...] | None = None
    group_by: str | tuple[str, ...] | None = None
    cut_store: bool = False
    epochs: Annotated[Positive, Field(le=MOST_EPOCHS)] | None = None

    def __post_init__(self) -> None:
        if self.balance is not None and not self.shuffle:
            raise InputError(f"balance={self.balance} draws rows at random, so it needs shuffle=true.")
        if self.n_samples is not None and self.n_samples < 1 and self.n_samples != WHOLE_EPOCH:
            raise InputError(f"n_samples={self.n_samples}: should be greater than 0, or -1 for one whole epoch.")


@dataclass(frozen=True)
class Hardware:
    device: Literal["auto", "cpu", "cuda"]
    transfer: Literal["pinned", "sync"]
    cpus: Positive | None
    ranks: Positive
    stage_dir: str | None
    # Those with a default are for SLURM alone.
    partition: str | None = None
    prepare_partition: str | None = None
    account: str | None = None
    qos: str | None = None
    prepare_qos: str | None = None
    constraint: str | None = None
    nodes: Positive = 1
    gpus: Positive | None = None
    gpu_type: str | None = None
    mem_gb: Positive | None = None
    timeout_min: Positive | None = None
    exclusive: bool = False
    max_jobs: Positive = 1
    by_turns: bool = False
    setup: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.ranks % self.nodes:
            raise InputError(f"hardware.ranks={self.ranks} should be a multiple of hardware.nodes={self.nodes}.")
        if self.gpus and self.gpus < self.ranks_per_node:
            raise InputError(
                f"hardware.gpus={self.gpus} is too few: each of a node's {self.ranks_per_node} ranks needs one."
            )

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes


@dataclass(frozen=True)
class Tracking:
    tracking_uri: str | None
    experiment: str


@dataclass(frozen=True)
class LaminTracking:
    instance: str | None
    project: str | None
    key: str
