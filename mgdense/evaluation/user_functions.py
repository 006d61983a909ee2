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

from mgdense.evaluation.checkpoints import Cell, Stage, cell_of
from mgdense.expr.calls import Call, Function
from mgdense.expr.nodes import CLIENT_DEPTH, MOST_WEIGHT, Node
from mgdense.expr.operations import ON_CLIENT, Checkpoint, MapBlocks
from mgdense.ops.leaves import leaves_and_cuts
from mgdense.runtime.base import Runtime
from mgdense.runtime.interop.checksums import Checksums

_HELD_BYTES = 256 << 20
"""About how much of the functions' results a loop's expression holds before it is cut."""
_RESULTS_PER_CUT = 8  # at least, on the workers, where a cut stores an array


@dataclass(eq=False)
class FunctionCell(Cell):
    is_function = True

    def __post_init__(self) -> None:
        self.lock = threading.RLock()
        self.begun: tuple[Callable[[int], Function], Checksums] | None = None

    def fill(self, value: Node) -> None:
        super().fill(value)
        self.begun = None

    def forget_if_failed(self, error: object, *_: object) -> None:
        """Nobody has seen the values of a first evaluation that failed, so the next may differ."""
        if error:
            self.begun = None

    def prepared(self, runtime: Runtime, keep: bool) -> Node:
        """The expression, for one evaluation."""
        node, op = self.expression, self.expression.op
        assert type(op) is MapBlocks and op.caller
        if self.begun is None:
            name = getattr(op.function, "__name__", type(op.function).__name__)
            source = f"the {op.caller} function {name}"
            self.begun = (
                self._by_block(runtime, op.function, op.caller),
                Checksums(runtime, source),
            )
        function_for, checksums = self.begun
        verifier = checksums.of_recoveries() if keep else checksums.of_evaluations()
        call = Call(function_for, verifier, is_kept=keep, needs_backup=runtime.backup)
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


def marked(runtime: Runtime, result: Node) -> Node:
    """A result stays stored while an expression reads it, so a large one has that cut sooner."""
    cell = FunctionCell(result)
    if 0 < result.nbytes <= _most_kept(runtime):
        count = _HELD_BYTES // result.nbytes
        cell.weight = max(1, MOST_WEIGHT // max(count, _RESULTS_PER_CUT))
        cell.depth = max(0, CLIENT_DEPTH - count)
    return Node(result.layout, result.dtype, Checkpoint((), cell))


def adopted(runtime: Runtime, node: Node, dask_array: Any) -> Node:
    """The copy of a Dask array, whose tasks may be as random as a function."""
    if runtime.client is None or node.placement is ON_CLIENT:
        return node
    from mgdense.runtime.interop.pickling import is_pure

    call = Call(
        partial(_for_any_block, _itself),
        Checksums(runtime, "the Dask array's graph").of_recoveries(),
        needs_backup=runtime.backup and not is_pure(dask_array.__dask_graph__()),
    )
    return Node(node.layout, node.dtype, MapBlocks((node,), call, False, None))


def prepare(
    runtime: Runtime, stand_ins: dict[Node, Node], stages: list[Stage], stored: Collection[Node]
) -> ExitStack:
    """Prepares the functions among `stand_ins`, for a call that stores these stages and nodes.

    Other threads wait for their results until what is returned is closed.
    """
    cells = {x: cell for x in stand_ins if isinstance(cell := cell_of(x), FunctionCell)}
    oldest_first = sorted(cells, key=lambda x: cells[x].serial)
    with ExitStack() as stack:
        for node in oldest_first:
            stack.enter_context(cells[node].lock)
        due = [x for x in oldest_first if not cells[x].value and stand_ins[x].op.args]
        kept = {*stored, *(stage.checkpoint for stage in stages)}
        kept.update(to_keep(runtime, [x for x in due if x not in kept]))
        for node in due:
            if not (cells[node].begun or stages):
                stack.push(cells[node].forget_if_failed)
            stand_ins[node] = cells[node].prepared(runtime, node in kept)
        return stack.pop_all()


def to_keep(runtime: Runtime, results: Collection[Node]) -> list[Node]:
    """As many as leave room to work: the smallest first, and then the latest."""
    kept, total = list[Node](), 0
    for node in sorted(results, key=lambda x: (x.nbytes, -cell_of(x).serial)):
        if node.placement is ON_CLIENT or has_room(runtime, total := total + node.nbytes):
            kept.append(node)
    return kept


def _most_kept(runtime: Runtime) -> int:
    return runtime.n_workers * runtime.loaded_bytes


def has_room(runtime: Runtime, nbytes: int) -> bool:
    return nbytes <= _most_kept(runtime) and runtime.would_store(nbytes, nbytes)


def reads_unkept(runtime: Runtime, root: Node) -> bool:
    """Whether an evaluation would run a function whose result is too large to keep."""
    cuts = (x for x in leaves_and_cuts(root) if type(x.op) is Checkpoint)
    due = [x for x in cuts if cell_of(x).is_function and not cell_of(x).value]
    return len(to_keep(runtime, due)) < len(due)
