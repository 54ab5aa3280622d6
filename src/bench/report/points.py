"""The parts of an answer, for the page, the terminal and Markdown alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.results.schema import Result


@dataclass(frozen=True)
class Point:
    """One line of an answer. A command, if there is one, follows the text."""

    topic: str
    text: str
    command: str = ""


@dataclass(frozen=True)
class Answer:
    """`best` is the case to choose under these conditions, if there is one.

    `on_model` are the points on whether the model is kept busy. They come first, and in the terminal before the tables.
    """

    headline: str
    conditions: str = ""
    points: Sequence[Point] = ()
    best: Result | None = None
    on_model: Sequence[Point] = ()

    @property
    def all_points(self) -> list[Point]:
        return [*self.on_model, *self.points]
