"""Where a `DirectLoader` stands in its epochs."""

import operator
from dataclasses import dataclass, replace


@dataclass
class Position:
    """An epoch, how many of its batches were delivered, and whether a pass over it has been asked for a batch."""

    epoch: int
    batches: int = 0
    begun: bool = False


class Passes:
    """Keeps the position of the latest pass. Each pass has its own, so that an older one cannot move the loader's."""

    def __init__(self) -> None:
        self.position = Position(0)

    def start_pass(self, n_batches: int) -> Position:
        """The position of a new pass over an epoch of so many batches."""
        position = self.position
        if position.begun:  # The previous pass was left before its end, though perhaps after its last batch.
            position = Position(position.epoch + 1 if position.batches == n_batches else position.epoch)
        self.position = replace(position)
        return self.position

    def choose(self, epoch: int) -> None:
        """Set the epoch of the next pass. A position that was loaded for this same epoch is kept."""
        if epoch != self.position.epoch or self.position.begun:
            self.position = Position(operator.index(epoch))

    def set_epoch(self, epoch: int) -> None:
        """As `choose`, but also for a pass that was made and has not begun.

        Lightning calls this on `loader.sampler` before each epoch. When it resumes, it has called `iter` by then.
        """
        waiting = self.position
        self.choose(epoch)
        if not waiting.begun:
            waiting.epoch, waiting.batches = self.position.epoch, self.position.batches
            self.position = waiting
