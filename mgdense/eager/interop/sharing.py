"""Whether two arrays read the same memory, which libraries ask before they write to one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mgdense.expr.nodes import Node
from mgdense.expr.operations import Stored
from mgdense.ops.leaves import leaves
from mgdense.runtime.base import Runtime


def overlap(
    test: Callable[[Any, Any], bool], runtime: Runtime, a: Any, b: Any, max_work: Any = None
) -> bool:
    """NumPy's `test`. Values leave as copies, so only borrowed memory is shared with NumPy."""
    if isinstance(a, Node) and isinstance(b, Node):
        return not {*leaves(a)}.isdisjoint(leaves(b))
    node, other = (a, b) if isinstance(a, Node) else (b, a)
    return any(
        isinstance(held.block, np.ndarray) and test(held.block, other)
        for leaf in leaves(node)
        if isinstance(op := leaf.op, Stored) and op.borrowed
        for held in op.blocks
    )
