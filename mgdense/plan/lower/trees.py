"""Merges partial results in a tree that block indices fix."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mgdense.plan.steps import Slot, Value

# A merge of small partials costs a trip through the scheduler; one of large partials, memory.
_SMALL_FAN_IN = 8
_LARGE_FAN_IN = 2


def merge_tree(
    partials: Sequence[Value],
    merge: Callable[[Sequence[Value], Slot, bool], Value],
    root: Slot,
    small: bool,
) -> Value:
    """Calls `merge(group, slot, is_last)` up the tree. The last merge runs at `root`."""
    fan_in = _SMALL_FAN_IN if small else _LARGE_FAN_IN
    while len(partials) > fan_in:
        groups = [partials[start : start + fan_in] for start in range(0, len(partials), fan_in)]
        partials = [
            merge(group, group[0].slot, False) if group[1:] else group[0] for group in groups
        ]
    return merge(partials, root, True)
