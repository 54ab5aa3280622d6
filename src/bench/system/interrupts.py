"""Ctrl-C at a moment when it would lose something, or be lost."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_AGAIN_AFTER_SECONDS = 0.02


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
