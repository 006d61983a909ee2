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


def note_update(place: Place, part: Any, symbol: str) -> Unassigned:
    statement = f"{symbol} changed a slice of shape {part.shape}"
    return Unassigned(place, ref(part), statement, get_ident())


def with_latest(updates: Iterable[Unassigned], latest: Unassigned) -> list[Unassigned]:
    """`latest` replaces the earlier updates of its slice, so that a loop leaves only one."""
    return [*(x for x in updates if x.place is not latest.place), latest]


def may_be_assigned(updates: Iterable[Unassigned]) -> bool:
    return all(update.slice() is not None for update in updates)


def overlapping(
    updates: Iterable[Unassigned], array: Any, window: Window | None
) -> list[Unassigned]:
    """The updates whose slices may overlap that window of `array`."""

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


def find_lost(updates: Iterable[Unassigned]) -> Unassigned | None:
    """An open update, unless it is another thread's, which may be about to assign its slice."""
    for update in updates:
        if (update.thread == get_ident() or update.slice() is None) and update.is_open:
            return update
    return None


def lost_update_error(update: Unassigned, shape: tuple[int, ...]) -> ValueError:
    """The error for a lost update. It is raised only once, so that the array stays usable."""
    update.is_open = False
    return ValueError(
        f"an earlier {update.statement}, and not this array of shape {shape}, which shares "
        f"elements with it. {_REMEDY}"
    )
