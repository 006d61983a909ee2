"""Finds the work that several checkpoints of one call have in common, so that it is done once.

A checkpoint may fall anywhere in a loop's step, and the next one then reads the same history.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import ref

from mgdense.evaluation.cache import Cache
from mgdense.evaluation.checkpoints import Prerequisite
from mgdense.evaluation.reuse import cost_to_make
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import View


class Overlap(NamedTuple):
    """A prerequisite's part in the common work."""

    makes: list[Node]
    """Further arrays that it stores, for later prerequisites."""
    frees: list[Node]


def overlaps(in_order: Sequence[Prerequisite], cache: Cache, most_bytes: int) -> list[Overlap]:
    """One for each prerequisite, which stores no more than `most_bytes` for the others."""
    found = [Overlap([], []) for _ in in_order]
    maker, last_reader = dict[Node, int](), dict[Node, int]()
    for number, each in enumerate(in_order):
        stack, seen = [each.expression] if most_bytes else [], set[Node]()
        while stack:
            if (node := stack.pop()) in seen or not node.op.args or ref(node) in cache.values:
                continue
            seen.add(node)
            if (first := maker.setdefault(node, number)) < number:
                if node.placement is ON_CLIENT:  # it will have been cached
                    continue
                made = found[first].makes
                if node not in last_reader and _is_worth_it(node, made, most_bytes):
                    made.append(node)
                if node in made:
                    last_reader[node] = number
                    continue
            stack += node.op.args
    for node, number in last_reader.items():
        found[number].frees.append(node)
    return found


def _is_worth_it(node: Node, beside: list[Node], most_bytes: int) -> bool:
    fits = node.nbytes + sum(x.nbytes for x in beside) <= most_bytes
    return fits and type(node.op) is not View and cost_to_make(node) > 0
