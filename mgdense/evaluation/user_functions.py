"""Gives the result of a user's function one value, though the function may be random.

The result lies behind a checkpoint, which its first evaluation fills. One that is too large for
that is computed for each use, and its blocks' checksums are compared with those of the first.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mgdense.evaluation.checkpoints import Prerequisite, cell_of
from mgdense.expr.calls import Call, Function
from mgdense.expr.nodes import CLIENT_DEPTH, MOST_WEIGHT, ON_CLIENT, Node
from mgdense.expr.operations import Cell, Checkpoint
from mgdense.ops.leaves import leaves_and_checkpoints
from mgdense.primitives.by_block import MapBlocks
from mgdense.runtime.base import Runtime
from mgdense.runtime.interop.checksums import Checksums

_RESULTS_PER_CHECKPOINT = 8  # at least, on the workers, where each one stores an array


@dataclass(eq=False)
class FunctionCell(Cell):
    is_function = True

    def __post_init__(self) -> None:
        self.lock = threading.RLock()
        self.started: tuple[Callable[[int], Function], Checksums] | None = None

    def fill(self, value: Node) -> None:
        super().fill(value)
        self.started = None

    def forget_if_failed(self, error: object, *_: object) -> None:
        """Nobody has seen the values of a first evaluation that failed, so the next may differ."""
        if error:
            self.started = None

    def for_evaluation(self, runtime: Runtime, keep: bool) -> Node:
        """The expression, for one evaluation."""
        node, op = self.expression, self.expression.op
        assert type(op) is MapBlocks and op.caller
        if self.started is None:
            name = getattr(op.function, "__name__", type(op.function).__name__)
            source = f"the {op.caller} function {name}"
            function_for = self._by_block(runtime, op.function, op.caller)
            self.started = function_for, Checksums(runtime, source)
        function_for, checksums = self.started
        verifier = checksums.of_recoveries() if keep else checksums.of_evaluations()
        call = Call(function_for, verifier, is_kept=keep, needs_backup=runtime.backup is True)
        return Node(node.layout, node.dtype, replace(op, function=call))

    def _by_block(
        self, runtime: Runtime, function: Function, caller: str
    ) -> Callable[[int], Function]:
        if runtime.client is None:  # the blocks draw from the user's own generators in turn
            return partial(_for_any_block, function)
        from mgdense.runtime.interop.generators import seeded_by_block

        return seeded_by_block(function, caller, self.serial)


def _for_any_block(function: Function, index: int) -> Function:
    return function


def _itself(block: Any) -> Any:
    return block


def add_checkpoint(runtime: Runtime, result: Node) -> Node:
    """A result stays stored while an expression reads it, so a large one weighs more."""
    weight, depth = 1, 0
    if 0 < result.nbytes <= _most_kept(runtime):
        count = runtime.tuning.function_bytes // result.nbytes
        weight = max(1, MOST_WEIGHT // max(count, _RESULTS_PER_CHECKPOINT))
        depth = max(0, CLIENT_DEPTH - count)
    op = Checkpoint((), FunctionCell(result), weight, depth)
    return Node(result.layout, result.dtype, op, tuning=runtime.tuning)


def with_checksums(runtime: Runtime, node: Node, dask_array: Any) -> Node:
    """Adds checksums to the copy of a Dask array, whose tasks may be random too."""
    if runtime.client is None or node.placement is ON_CLIENT:
        return node
    from mgdense.runtime.interop.pickling import is_pure

    call = Call(
        partial(_for_any_block, _itself),
        Checksums(runtime, "the Dask array's graph").of_recoveries(),
        needs_backup=runtime.backup is True and not is_pure(dask_array.__dask_graph__()),
    )
    return MapBlocks.like(node, call, False, None)


def prepare(
    runtime: Runtime,
    substitutes: dict[Node, Node],
    prerequisites: list[Prerequisite],
    stored: Collection[Node],
) -> ExitStack:
    """Prepares the functions among `substitutes`, for a call that stores the other arguments.

    Other threads wait for their results until what is returned is closed.
    """
    cells = {x: cell for x in substitutes if isinstance(cell := cell_of(x), FunctionCell)}
    oldest_first = sorted(cells, key=lambda x: cells[x].serial)
    with ExitStack() as stack:
        for node in oldest_first:
            stack.enter_context(cells[node].lock)
        due = [x for x in oldest_first if not cells[x].value and substitutes[x].op.args]
        kept = {*stored, *(each.checkpoint for each in prerequisites)}
        kept.update(_choose_stored(runtime, [x for x in due if x not in kept]))
        for node in due:
            if not (cells[node].started or prerequisites):
                stack.push(cells[node].forget_if_failed)
            substitutes[node] = cells[node].for_evaluation(runtime, node in kept)
        return stack.pop_all()


def _choose_stored(runtime: Runtime, results: Collection[Node]) -> list[Node]:
    """The results to store while room remains: the smallest first, and then the latest."""
    kept, total = list[Node](), 0
    for node in sorted(results, key=lambda x: (x.nbytes, -cell_of(x).serial)):
        if node.placement is ON_CLIENT or has_room(runtime, total := total + node.nbytes):
            kept.append(node)
    return kept


def _most_kept(runtime: Runtime) -> int:
    return runtime.n_workers * runtime.loaded_bytes


def has_room(runtime: Runtime, nbytes: int) -> bool:
    return nbytes <= _most_kept(runtime) and runtime.would_store(nbytes, nbytes)


def runs_unstored_function(runtime: Runtime, root: Node) -> bool:
    """Whether an evaluation would run a function whose result is too large to keep."""
    found = (x for x in leaves_and_checkpoints(root) if type(x.op) is Checkpoint)
    due = [x for x in found if cell_of(x).is_function and not cell_of(x).value]
    return len(_choose_stored(runtime, due)) < len(due)
