"""Finds the work that several checkpoints of one call have in common, so that it is done once.

A checkpoint may fall anywhere in a loop's step, and the next one then reads the same history.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import NamedTuple
from weakref import ref

from mgdense.evaluation.cache import Cache
from mgdense.evaluation.checkpoints import Prerequisite
from mgdense.evaluation.reuse import cost_to_make, reads_most
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import View
from mgdense.runtime.base import Runtime

_LEAST_COST = 3
"""In reads of a stored element. Storing adds a write and a read, and takes memory."""


class Overlap(NamedTuple):
    """A prerequisite's part in the common work."""

    makes: list[Node]
    """Further arrays that it stores, for later prerequisites."""
    frees: list[Node]


def overlaps(
    runtime: Runtime, cache: Cache, prerequisites: Sequence[Prerequisite], substitutes: Sized
) -> list[Overlap]:
    """One for each prerequisite, and like those, last first."""
    found, held = [Overlap([], []) for _ in prerequisites], [0] * len(prerequisites)
    # Behind a substitute, only a part may be known, or there was no room for a checkpoint.
    if substitutes or len(prerequisites) < 2 or not all(x.is_whole for x in prerequisites):
        return found
    most_bytes = runtime.limits.reused_bytes
    most_bytes = min(most_bytes, runtime.n_workers * runtime.room(2 * most_bytes) // 2)
    maker, last_reader = dict[Node, int](), dict[Node, int]()

    def hold(node: Node, until: int) -> bool:
        turns = range(last_reader.get(node, maker[node] - 1) + 1, until + 1)
        if fits := all(held[turn] + node.nbytes <= most_bytes for turn in turns):
            last_reader[node] = until
            for turn in turns:
                held[turn] += node.nbytes
        return fits

    for number, each in enumerate(reversed(prerequisites)):
        stack, seen = [each.expression], set[Node]()
        while stack:
            if (node := stack.pop()) in seen or not node.op.args or ref(node) in cache.values:
                continue
            seen.add(node)
            is_shared = maker.setdefault(node, number) < number
            is_cached = node.placement is ON_CLIENT
            if is_shared and (is_cached or (_is_costly(node) and hold(node, number))):
                continue
            stack += node.op.args if reads_most(node) else ()
    for node, number in last_reader.items():
        found[maker[node]].makes.append(node)
        found[number].frees.append(node)
    return found[::-1]


def _is_costly(node: Node) -> bool:
    if type(node.op) is View or not node.size:
        return False
    return cost_to_make(node) > (0 if node.op.scans_arguments else _LEAST_COST)
