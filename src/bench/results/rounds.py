"""Which cases take a turn in each round, and in what order, so that a drift of the machine hits them all alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bench.results.estimator import LEAST_ROUNDS
from bench.results.findings import Findings
from bench.results.folder import CaseFolder, read_all
from bench.results.schema import Result


class Round(NamedTuple):
    """A turn for each of these cases. If they are `settled`, that turn runs no trial, and only ends the case."""

    number: int
    folders: list[CaseFolder]
    settled: bool = False


def in_order[T](cases: Sequence[T], round_number: int) -> list[T]:
    """Each round starts a third further down the list, so in three rounds a case runs early, midway and late."""
    start = round_number * max(1, round(len(cases) / 3)) % max(1, len(cases))
    return [*cases[start:], *cases[:start]]


def rounds(folders: Sequence[CaseFolder], others: Sequence[CaseFolder] = ()) -> Iterator[Round]:
    """The rounds until all these cases have ended. `others` are the rest of their campaign.

    A round is for the cases with the fewest trials, so a resumed campaign first completes the round that was cut short.
    """
    while waiting := {folder: folder.read() for folder in folders if not folder.ended}:
        counts = {len(result.trials) for result in waiting.values()}
        number = min(counts)
        if number >= LEAST_ROUNDS and len(counts) == 1 and (settled := _settle(waiting, [*folders, *others])):
            yield Round(number, settled, settled=True)
        else:
            due = [folder for folder in in_order(list(waiting), number) if len(waiting[folder].trials) == number]
            yield Round(number, due)


def _settle(waiting: Mapping[CaseFolder, Result], campaign: Sequence[CaseFolder]) -> list[CaseFolder]:
    """Mark the cases that are measured until sure and now are, and return them."""
    open_ended = {folder: result for folder, result in waiting.items() if result.config["repeats"] is None}
    if not open_ended:
        return []
    so_far = {folder: case.ended_as("ok", None) for folder, case in read_all(campaign).items() if case.metrics}
    unsure = Findings(so_far).unsure
    settled = [folder for folder, result in open_ended.items() if result.key not in unsure]
    for folder in settled:
        folder.save_progress(waiting[folder].model_copy(update={"settled": True}))
    return settled
