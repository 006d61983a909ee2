"""Merges partial results in a tree that block indices fix."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mgdense.plan.steps import Slot, Value

# A merge of small partials costs a trip through the scheduler; one of large partials, memory.
_FAN_IN_NUMPY = 8
_FAN_IN_BLOCKS = 2


def merge_tree(
    partials: Sequence[Value], merge: Callable[[Sequence[Value], Slot, bool], Value], root: Slot
) -> Value:
    """Calls `merge(group, slot, is_last)` up the tree. The last merge runs at `root`."""
    fan_in = _FAN_IN_NUMPY if partials[0].in_numpy else _FAN_IN_BLOCKS
    while len(partials) > fan_in:
        groups = [partials[start : start + fan_in] for start in range(0, len(partials), fan_in)]
        partials = [
            merge(group, group[0].slot, False) if group[1:] else group[0] for group in groups
        ]
    return merge(partials, root, True)
