"""Progress and notices. They go to stderr, so that stdout holds the results alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from bench.contracts import InputError

type Advance = Callable[[int], None]  # Given the number of steps just done.

_STEPS_IN_A_LOG = 5

# Markup is off because messages quote the user's paths and names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str, end: str = "\n") -> None:
    console.print(message, end=end)


def warn(message: str) -> None:
    console.print(f"Warning: {message}", style="yellow")


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal, and a line of percentages in a log."""
    if console.is_terminal:
        say(title)
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        if _STEPS_IN_A_LOG * (done + amount) // total > _STEPS_IN_A_LOG * done // total:
            say(f" {(done + amount) / total:.0%}", end="")
        done += amount

    say(title, end="")
    try:
        yield advance
    finally:
        say("")


def shown(path: Path) -> str:
    """A path as the user should see it: relative to the working folder, if it lies below it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def one_line(error: BaseException) -> str:
    """An exception's type and its first line, or its last line if a worker has put a traceback into the message."""
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if "Traceback" in str(error) else lines[0]
    return f"{type(error).__name__}: {line[:300]}".removesuffix(": ")


def explained(error: BaseException) -> str:
    """An `InputError`'s whole message, which was written for the user, or one line for any other error."""
    return str(error) if isinstance(error, InputError) else one_line(error)
