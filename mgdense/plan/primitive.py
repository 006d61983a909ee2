"""The base classes of the operations in `primitives/`.

To add one, subclass `Primitive` and write `lower`, and a constructor `of` that gives the node its
layout and type. Every other question has a default: those of `Op`, `Placeable` and `Lowerable`.
"""

from __future__ import annotations

from mgdense.plan.lower.regions import Lowerable, Lowering
from mgdense.plan.place import Placeable
from mgdense.plan.steps import Value


class Primitive(Placeable, Lowerable):
    is_blockwise = True


class Action(Primitive):
    """A root that does something with each block, and gives other values than its layout's."""

    scans_arguments = True

    def lower_all(self, lowering: Lowering) -> list[Value]:
        raise NotImplementedError
