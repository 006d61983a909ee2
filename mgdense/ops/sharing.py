"""Whether two arrays read the same memory, which libraries ask before they write to one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mgdense.expr.nodes import Node, Stored, walk
from mgdense.runtime.base import Runtime


def overlap(
    test: Callable[[Any, Any], bool], runtime: Runtime, a: Any, b: Any, max_work: Any = None
) -> bool:
    """NumPy's `test`. Values leave as copies, so only borrowed memory is shared with NumPy."""
    if isinstance(a, Node) and isinstance(b, Node):
        return not _sources(a).isdisjoint(_sources(b))
    node, other = (a, b) if isinstance(a, Node) else (b, a)
    return any(
        isinstance(held.block, np.ndarray) and test(held.block, other)
        for _, op in walk([node])
        if isinstance(op, Stored) and op.borrowed
        for held in op.blocks
    )


def _sources(node: Node) -> set[Node]:
    return {part for part, op in walk([node]) if not op.args}
