"""Reads in parallel what can only be decoded from its start, such as a Parquet column."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from mgdense.layout import Region

_MOST_OPEN = 32
"""Twice the reading threads, so that they seldom meet in one stream."""

Batches = Iterator[tuple[int, Any]]


def interleaved(streams: list[list[Region]]) -> list[Region]:
    """A piece of each stream in turn, so that threads which take them in order do not wait."""
    waiting, pieces = deque(map(deque, filter(None, streams))), []
    active: deque[deque[Region]] = deque()
    while waiting or active:
        stream = waiting.popleft() if waiting and len(active) < _MOST_OPEN else active.popleft()
        pieces.append(stream.popleft())
        if stream:
            active.append(stream)
    return pieces


class _Cursor:
    """Hands each numbered batch to the thread that asks for it, in whatever order they come."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._lock = batches, threading.Lock()
        self._ready: dict[int, Any] = {}
        self._failure: Exception | None = None

    def take(self, number: int) -> Any:
        with self._lock:
            while number not in self._ready:
                if self._failure is not None:
                    raise self._failure
                try:
                    self._ready.update([next(self._batches)])
                except Exception as error:
                    self._failure = error
            return self._ready.pop(number)


class Cursors:
    """The open streams of one source, for one reading at a time."""

    def __init__(self) -> None:
        self._in_use, self._rows = threading.Lock(), range(0)
        self._open: dict[Hashable, _Cursor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, ()

    @contextmanager
    def over(self, rows: range) -> Iterator[None]:
        with self._in_use:
            self._rows = rows
            try:
                yield
            finally:
                self._open.clear()

    def take(self, stream: Hashable, number: int, batches: Callable[[range], Batches]) -> Any:
        """`batches` lazily gives those that hold any of the reading's rows."""
        return self._open.setdefault(stream, _Cursor(batches(self._rows))).take(number)
