"""The base classes of the operations in `primitives/`.

To add one, subclass `Primitive` and write `lower`, and a constructor `of` that gives the node its
layout and type. Every other question has a default: those of `Op`, `Placeable` and `Lowerable`.
"""

from __future__ import annotations

from typing import Any

from mgdense.expr.nodes import Node
from mgdense.plan.lower.regions import Lowerable, Lowering
from mgdense.plan.place import Placeable
from mgdense.plan.steps import Value


class Primitive(Placeable, Lowerable):
    is_blockwise = True

    @classmethod
    def like(cls, source: Node, *fields: Any) -> Node:
        """A node of this operation, with the layout and type of its one argument."""
        return Node(source.layout, source.dtype, cls((source,), *fields))


class Action(Primitive):
    """A root that does something with each block, and gives other values than its layout's."""

    scans_arguments = True

    def lower_all(self, lowering: Lowering) -> list[Value]:
        raise NotImplementedError
