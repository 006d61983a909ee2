"""Checks that run on each block as it is evaluated, since a kernel cannot raise an error."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mgdense.expr import rounding
from mgdense.expr.dtypes import INT32, INT64, DType
from mgdense.expr.nodes import Node
from mgdense.primitives.by_block import MapBlocks


def check_blocks(node: Node, check: Callable[[Any], Any]) -> Node:
    """`check` gets each CuPy or NumPy block that has elements, and returns it or raises."""
    return MapBlocks.like(node, check, False, None)


def check_exponents(block: Any) -> Any:
    if (lowest := int(block.min())) < 0:
        raise negative_power(lowest)
    return block


def negative_power(exponent: Any) -> ValueError:
    return ValueError(
        f"integers cannot be raised to the negative power {exponent}; use astype(float)"
    )


def _check_range(dtype: DType, block: Any) -> Any:
    extremes = np.array([block.min().item(), block.max().item()])
    rounding.check_range(extremes, dtype, "the assigned array")
    return block


RANGE_CHECKS = {dtype: partial(_check_range, dtype) for dtype in (INT32, INT64)}
"""The checks for assignments to integers. A cached plan matches only the same function object."""
