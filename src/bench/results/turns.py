"""The order in which cases take turns, so that a drift of the machine hits them all alike."""

from collections.abc import Iterator, Sequence

from bench.results.folder import CaseFolder


def in_order[T](cases: Sequence[T], round_number: int) -> list[T]:
    """Each round starts a third further down the list, so in three rounds a case runs early, midway and late."""
    start = round_number * max(1, round(len(cases) / 3)) % max(1, len(cases))
    return [*cases[start:], *cases[:start]]


def rounds(folders: Sequence[CaseFolder]) -> Iterator[tuple[int, list[CaseFolder]]]:
    """Each round's number and its cases, until all have ended. Give each of them a trial, or end it, before the next.

    A round is for the cases with the fewest trials, so a resumed campaign first completes the round that was cut short.
    """
    while waiting := [folder for folder in folders if not folder.ended]:
        n_trials = {folder: len(folder.read().trials) for folder in waiting}
        number = min(n_trials.values())
        yield number, [folder for folder in in_order(waiting, number) if n_trials[folder] == number]
