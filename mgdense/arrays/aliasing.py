"""Refuses the writes that NumPy would pass through a view to another array.

A slice, a transpose or a reshape is a snapshot, so such a write would not reach its source. Once no
source is left, nothing can tell the snapshot from a view, and it takes writes as any array does.

`v += 1` and `X[a:b] += 1` make the same call on a slice, and only the second goes on to assign it.
So that call is noted on each source, and using those elements before the assignment is an error.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple
from weakref import ref

from mgdense.expr.window import Window
from mgdense.layout import overlap

_REMEDY = (
    "To change that array, write X[...] = values with one index, as in X[0, 1] = 5 or X[i] *= 2. "
    "To change the slice alone, take it with .copy(), as in row = X[0].copy()"
)


class Place(NamedTuple):
    """The part of `array` that an index selected: `window`, or all of it for None."""

    array: ref[Any]
    window: Window | None


@dataclass(eq=False, slots=True)
class Source:
    """A chain of the arrays that a NumPy view would share its memory with, nearest first."""

    array: ref[Any]
    further: Source | None


@dataclass(eq=False, slots=True)
class Unassigned:
    """An in-place operator on a slice, which is harmless if the slice's place is assigned next."""

    place: Place
    slice: ref[Any]
    statement: str
    thread: int
    is_open: bool = True


def first_living(source: Source | None) -> Source | None:
    while source is not None and source.array() is None:
        source = source.further
    return source


def living(source: Source | None) -> Iterator[Any]:
    while source is not None:
        if (array := source.array()) is not None:
            yield array
        source = source.further


def check_writable(source: Source | None, name: str) -> None:
    for array in living(source):
        raise ValueError(
            f"{name} would change a slice, transpose or reshape, and not the array of shape "
            f"{array.shape} that it came from. {_REMEDY}"
        )


def note_update(source: Source | None, place: Place, part: Any, symbol: str) -> None:
    """Notes an update of the slice `part` on each source. A loop leaves only its latest one."""
    statement = f"{symbol} changed a slice of shape {part.shape}"
    update = Unassigned(place, ref(part), statement, get_ident())
    for array in living(source):
        array._unassigned = [*(x for x in array._unassigned if x.place is not place), update]


def overlapping(
    updates: Iterable[Unassigned], array: Any, window: Window | None
) -> list[Unassigned]:
    def is_apart(place: Place) -> bool:
        if place.array() is not array or place.window is None or window is None:
            return False
        return not overlap(place.window.region(), window.region())

    return [update for update in updates if not is_apart(update.place)]


def close(updates: Iterable[Unassigned], array: Any, window: Window | None) -> None:
    """Marks the updates of that window of `array` as assigned."""
    for update in updates:
        if update.place.array() is array and update.place.window == window:
            update.is_open = False


def check_assigned(updates: Iterable[Unassigned], shape: tuple[int, ...]) -> None:
    """Refuses an open update, unless it is another thread's, which may yet assign its slice."""
    for update in updates:
        if (update.thread == get_ident() or update.slice() is None) and update.is_open:
            update.is_open = False  # it is refused only once, so that the array stays usable
            raise ValueError(
                f"an earlier {update.statement}, and not this array of shape {shape}, which shares "
                f"elements with it. {_REMEDY}"
            )
