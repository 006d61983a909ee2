"""Keeps the record of how stored blocks were made, and cuts it before it grows long."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from mgdense.errors import TransferLost
from mgdense.evaluation import losses
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Blocks, Local, Stored
from mgdense.runtime.base import Runtime, logger

LINEAGE_DEPTH = 32
"""After this many generations of stored blocks, the record of how they were made is dropped."""


def back_up(runtime: Runtime, handles: Sequence[Any]) -> None:
    """Ensures that lost blocks are restored from backups, and not by running a function again."""
    runtime.cut_lineage(handles, is_overdue=True)
    if not all(map(runtime.holds, handles)):
        raise TransferLost("a function's result was lost with a worker before it was backed up")


def stored(
    runtime: Runtime, read: Sequence[Node], handles: Sequence[Any], generations: int = 1
) -> Stored:
    """The operation for blocks that were just made, in so many generations, from these nodes."""
    if runtime.client is None:
        return Stored((), Blocks(handles, runtime.epoch))
    sources = {x: x.op.blocks for x in read if type(x.op) is Stored and not x.op.blocks.trace}
    if old := {x: blocks for x, blocks in sources.items() if blocks.generation >= LINEAGE_DEPTH}:
        _cut(runtime, old)
    sent = (x for x in read if type(x.op) is Local and x.placement is not ON_CLIENT)
    origins = chain((blocks.origin for blocks in sources.values()), map(losses.sent_origin, sent))
    generation = generations + max((x.generation for x in sources.values()), default=0)
    return Stored((), Blocks(handles, runtime.epoch, generation, next(filter(None, origins), None)))


def _cut(runtime: Runtime, old: dict[Node, Blocks]) -> None:
    """All at once, since a loop's arrays are made from each other."""
    is_overdue = max(x.generation for x in old.values()) >= runtime.tuning.most_generations
    if runtime.cut_lineage([*chain(*old.values())], is_overdue):
        for node, blocks in old.items():
            outcome = "is backed up" if runtime.backs_up else "can now not be recomputed"
            logger.info("cut the lineage of %s, which %s", losses.describe(node), outcome)
            blocks.generation, blocks.origin = 0, losses.CUT
