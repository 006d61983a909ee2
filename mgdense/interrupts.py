"""Lets a step that must not stop halfway finish before Ctrl-C takes effect."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def interrupt_deferred(can_hang: bool = True) -> Iterator[None]:
    """Holds back a signal that Python handles. If the step `can_hang`, a second gets through."""
    on_main = threading.current_thread() is threading.main_thread()
    outer = {n: own for n in _ENDING if on_main and callable(own := signal.getsignal(n))}
    pending: list[int] = []

    def restore() -> None:
        for number, handler in outer.items():
            signal.signal(number, handler)

    def hold(number: int, frame: object) -> None:
        pending.append(number)
        if can_hang:
            restore()

    try:
        for number in outer:
            signal.signal(number, hold)
        yield
    finally:
        restore()
        if pending:
            signal.raise_signal(pending[0])
