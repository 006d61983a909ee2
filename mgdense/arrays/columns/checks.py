"""Columns pair up by position, so operands whose names are in another order are refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any, NamedTuple

from mgdense.arrays.columns import names
from mgdense.arrays.columns.names import COLUMNS, ROWS, Names
from mgdense.errors import InvalidDataError

Labels = tuple[str, ...]


class Rule(NamedTuple):
    """What an operation does with column names. Both functions take the operation's arguments."""

    check: Callable[..., None] | None = None
    names: Callable[..., Names | None] | None = None
    """Gives the result's names. It takes the result's shape first."""


def names_or_index(operand: Any) -> Names | None:
    """The names of an Array or a frame, or the text index of a Series, such as `frame.mean()`."""
    if (found := names.of(operand)) is not None or getattr(operand, "ndim", None) != 1:
        return found
    index = getattr(operand, "index", None)
    is_text = getattr(index, "inferred_type", None) == "string"
    return Names(tuple(index)) if is_text else None  # type: ignore[arg-type]


def _along(found: Names | None, axis: int) -> Labels:
    return found.labels if found is not None and found.axis == axis else ()


def _clash(ours: Labels, theirs: Labels, may_shift: bool) -> bool:
    """Whether the names that occur once on each side are reordered, or else shifted.

    A shift is usually allowed, because `X[:, 1:] - X[:, :-1]` is deliberate.
    """
    counts, places = (Counter(ours), Counter(theirs)), {x: n for n, x in enumerate(theirs)}
    here = [n for n, x in enumerate(ours) if counts[0][x] == counts[1][x] == 1]
    there = [places[ours[n]] for n in here]
    return there != (sorted(there) if may_shift else here) or sorted(ours) == sorted(theirs)


def _check(sides: Iterable[Labels], may_shift: bool = True) -> None:
    for ours, theirs in combinations(dict.fromkeys(filter(None, sides)), 2):
        if len(ours) == len(theirs) and _clash(ours, theirs, may_shift):
            place = next(n for n, label in enumerate(ours) if label != theirs[n])
            raise InvalidDataError(
                f"the columns are in another order: {ours[place]!r} would be paired with "
                f"{theirs[place]!r}, of ({names.format_labels(ours)}) and "
                f"({names.format_labels(theirs)}). Put them in one order, as in "
                "Y[list(X.columns)], or pair them by position with Y.with_columns(None)"
            )


def check_names(*found: Names | None) -> None:
    if len(named := {id(x): x for x in found if x is not None}.values()) > 1:
        for axis in (COLUMNS, ROWS):
            _check(_along(x, axis) for x in named)


def check_elementwise(*operands: Any, **more: Any) -> None:
    check_names(*map(names_or_index, (*operands, *more.values())))


def check_product(a: Any, b: Any, trans_a: bool = False, trans_b: bool = False, *_: Any) -> None:
    """The columns of `a` meet the rows of `b`, which have names in `X @ Y.T`."""
    if ours := _along(names_or_index(a), ROWS if trans_a else COLUMNS):
        axis = COLUMNS if trans_b or getattr(b, "ndim", 0) == 1 else ROWS
        _check((ours, _along(names_or_index(b), axis)))


def check_joined(arrays: Any, axis: Any = 0, *, stacks: bool = False) -> None:
    """In a join, shifted names are refused too. With `stacks`, vectors lie across `axis`."""
    across, tables, vectors = ROWS if axis % 2 else COLUMNS, [], []
    for operand in arrays:
        if (found := names_or_index(operand)) is not None and len(operand.shape) == 2:
            tables.append(_along(found, across))
        elif stacks:
            vectors.append(_along(found, COLUMNS))
    _check(tables, may_shift=False)
    _check((*tables, *vectors))


ELEMENTWISE = Rule(check_elementwise, names.elementwise)
PAIRWISE, PRODUCT = Rule(check_elementwise), Rule(check_product)
JOIN = Rule(check_joined, names.after_join)
