"""When the clock runs, and how the loop says so."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_MOST_LIMIT_SECONDS = 5


@dataclass(frozen=True)
class Window:
    """The clock stops at whichever limit comes first. `fresh_epoch` starts it on an epoch of its own.

    If the window then holds too few refills to trust its rate, the clock runs on, but not past `grows_to_seconds`.
    """

    seconds: float = math.inf
    samples: float = math.inf
    one_epoch: bool = False
    fresh_epoch: bool = False
    grows_to_seconds: float = 0


def seconds_for_limit(window_seconds: float) -> float:
    """How long the training step is timed alone, after a window of this length."""
    return min(window_seconds / 2, _MOST_LIMIT_SECONDS)


def _nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Hooks:
    """How the loop tells the trial where it is. All but `progress` are called off the clock."""

    before_epoch: Callable[[], None] | None = None
    epoch_abandoned: Callable[[], None] = _nothing
    meet_ranks: Callable[[], object] = _nothing
    window_starts: Callable[[], None] = _nothing
    window_ended: Callable[[], None] = _nothing
    progress: Callable[[int], None] = _nothing  # Given the bytes that the loop has kept so far.
