"""The terminal: all that is printed, and Ctrl-C at a moment when it would lose something or be lost.

Progress and notices go to stderr, so that stdout holds the results alone.
"""

import re
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from bench.cells.errors import InputError, cure_for, one_line

type Advance = Callable[[int], None]  # Given the number of steps just done.

_STEPS_IN_A_LOG = 5
# Control characters but newline and tab, those that reverse text, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]")

# Markup is off because messages quote the user's paths and names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_AGAIN_AFTER_SECONDS = 0.02


def printable(text: str) -> str:
    """With escapes for the characters that a terminal would obey, which a file's name or a label may hold."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0]).strip("'"), text)


def show(text: str = "") -> None:
    """Print to stdout."""
    print(printable(text), flush=True)  # noqa: T201


def say(message: str, end: str = "\n") -> None:
    console.print(printable(message), end=end)


def warn(message: str) -> None:
    console.print(f"Warning: {printable(message)}", style="yellow")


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


def command_line(arguments: Iterable[str]) -> str:
    """As `shlex.join`, but double quotes go around the single ones that Hydra gives a path, where that is safe."""
    return " ".join(
        f'"{argument}"' if "'" in argument and not re.search(r'["$`\\!\n]', argument) else shlex.quote(argument)
        for argument in arguments
    )


def explained(error: BaseException) -> str:
    """An `InputError`'s whole message, which was written for the user, or one line for any other error."""
    if isinstance(error, InputError):
        return str(error)
    return f"{one_line(error)}. {cure}" if (cure := cure_for(error)) else one_line(error)


@contextmanager
def ctrl_c_never_lost() -> Iterator[None]:
    """Python drops an exception that is raised in a finaliser, and h5py runs those all the time. So press it again."""
    earlier, main_thread = sys.unraisablehook, threading.get_ident()

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(_AGAIN_AFTER_SECONDS, signal.pthread_kill, (main_thread, signal.SIGINT)).start()
        else:
            earlier(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = earlier


def let_ctrl_c_interrupt() -> None:
    """Call this before a wait without a timeout. Importing polars makes the system resume such waits after Ctrl-C."""
    signal.siginterrupt(signal.SIGINT, True)


@contextmanager
def ctrl_c_held_back() -> Iterator[None]:
    """Raise `KeyboardInterrupt` only at the end of the block. Commands that it runs inherit the signal mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))  # Other threads may still take it.
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGINT, handler)
    if pressed:
        raise KeyboardInterrupt
