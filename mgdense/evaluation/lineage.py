"""Keeps the record of how stored blocks were made, and cuts it before it grows long."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mgdense.errors import TransferLost
from mgdense.evaluation import losses
from mgdense.evaluation.snapshot import Snapshot
from mgdense.expr.nodes import ON_CLIENT
from mgdense.expr.operations import Blocks, Local, Stored
from mgdense.runtime.base import Runtime, logger

LINEAGE_DEPTH = 32
"""After this many generations of stored blocks, the record of how they were made is dropped."""


def back_up(runtime: Runtime, handles: Sequence[Any]) -> None:
    """Ensures that lost blocks are restored from backups, and not by running a function again."""
    runtime.cut_lineage(handles)
    if not all(map(runtime.holds, handles)):
        raise TransferLost("a function's result was lost with a worker before it was backed up")


def stored(runtime: Runtime, snapshot: Snapshot, handles: Sequence[Any]) -> Stored:
    """The operation for blocks that were just made from `snapshot`."""
    generation, origin = 0, None
    for node in snapshot.nodes if runtime.client is not None else ():
        if type(op := node.op) is Stored:
            if (blocks := op.blocks).generation >= LINEAGE_DEPTH:
                runtime.cut_lineage(blocks)
                outcome = "is backed up" if runtime.backup else "can now not be recomputed"
                logger.info("cut the lineage of %s, which %s", losses.describe(node), outcome)
                blocks.generation, blocks.origin, origin = 0, losses.CUT, losses.CUT
            generation, origin = max(generation, blocks.generation), origin or blocks.origin
        elif type(op) is Local and node.placement is not ON_CLIENT:
            origin = origin or losses.sent_origin(node)
    return Stored((), Blocks(handles, runtime.epoch, generation + 1, origin))
