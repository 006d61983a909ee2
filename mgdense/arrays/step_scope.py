"""Refuses a loop's step that updates an array from outside it. A trace would do that only once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

from mgdense.layout import Shape

OPEN: dict[int, object] = {}
"""By thread, a token for the call of `step` or `until` that it is in."""


def current() -> object:
    return OPEN.get(get_ident())


@contextmanager
def opened() -> Iterator[None]:
    outer, OPEN[get_ident()] = current(), object()
    try:
        yield
    finally:
        if outer:
            OPEN[get_ident()] = outer
        else:
            del OPEN[get_ident()]


def check_update(name: str, shape: Shape, made_in: object) -> None:
    if current() not in (None, made_in):
        raise TypeError(
            f"{name} would change an array of shape {shape} from outside the step of mg.loop, "
            "which is not called each time; make it a part of the state, or change a copy"
        )
