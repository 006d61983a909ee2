"""Checks of the arguments that many operations share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from mgdense.errors import ShapeError
from mgdense.expr.nodes import Node


def checked_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def checked_count(count: Any, name: str) -> int:
    if (number := checked_integer(count, name)) < 0:
        raise ShapeError(f"{name} must be 0 or more, got {number}")
    return number


def checked_axis(node: Node, axis: Any) -> int:
    if not -node.ndim <= (number := checked_integer(axis, "axis")) < node.ndim:
        raise ShapeError(f"axis {number} is out of range for an array of shape {node.shape}")
    return number % node.ndim


def check_choice(value: Any, name: str, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, got {value!r}")


def check_same_rows(arrays: Sequence[Node], function: str, advice: str = "") -> None:
    if any(not array.ndim or array.shape[:1] != arrays[0].shape[:1] for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ShapeError(
            f"{function} needs arrays with the same number of rows, got shapes {shapes}{advice}"
        )


def no_out(out: object) -> None:
    if out is not None:
        raise TypeError("out= is not supported here; assign the result instead")
