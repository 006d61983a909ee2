"""What is kept while one call is planned: values already made, the open panel, and counts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mgdense.errors import ShapeError
from mgdense.expr.nodes import Node, Op
from mgdense.layout import (
    Shape,
)
from mgdense.plan.pacing import Pacer
from mgdense.plan.snapshot import Snapshot
from mgdense.plan.steps import CLIENT, Given, Plan, Slot, Step, Value

MOST_PIECES = 250_000


@dataclass(eq=False)
class _Panel:
    after: tuple[Step, ...]


class Ledger:
    """Slots that are equal modulo `n_workers` share a worker."""

    def __init__(self, snapshot: Snapshot, n_workers: int, panel_bytes: int) -> None:
        self.n_workers = n_workers
        self.panel_bytes = panel_bytes
        self.pacer = Pacer(panel_bytes, n_workers)
        self._panel: _Panel | None = None
        self.roots, self.ops, self._snapshot = snapshot.roots, snapshot.ops, snapshot
        self.settled: dict[Node, Value] = {}
        self.copies: dict[tuple[Node, int], Value] = {}
        self._n_pieces = 0
        self._memo: dict[tuple[Any, ...], Any] = {}

    def plan(self, keep: Sequence[Value], fetch: Sequence[Value]) -> Plan:
        # It points back to us, and that cycle would keep dropped arrays' blocks until a collection.
        self._memo.clear()
        numbers, settled = self._snapshot.numbers, self.settled
        repeats = {
            x: settled[first] for x, first in self._snapshot.originals.items() if first in settled
        }
        settles = {numbers[node]: value for node, value in (settled | repeats).items()}
        copies = {(numbers[x], worker): copy for (x, worker), copy in self.copies.items()}
        return Plan(keep, fetch, settles, copies, self.n_workers)

    def op(self, node: Node) -> Op:
        return self.ops.get(self.original(node)) or node.op

    def original(self, node: Node) -> Node:
        return self._snapshot.originals.get(node, node)

    def leaf(self, node: Node, shape: Shape, slot: Slot, part: Any) -> Value:
        """Data that a node has: a NumPy array on the client, or a block on a slot."""
        order = None if slot is CLIENT else node.layout.order
        return Given(
            shape, node.dtype, order, slot, slot is CLIENT, self._snapshot.numbers[node], part
        )

    def constant(self, node: Node) -> Value:
        value: Value = self.once(("constant", node), lambda: self.leaf(node, (), CLIENT, None))
        return value

    def worker(self, slot: Slot) -> Slot:
        return CLIENT if slot is None else slot % self.n_workers

    def once(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    @contextmanager
    def panel(self, after: tuple[Step, ...]) -> Iterator[None]:
        """What is moved or loaded in here waits for `after`, and is not kept for other steps."""
        outer, self._panel = self._panel, _Panel(after)
        try:
            yield
        finally:
            self._panel = outer

    def _shared(self, make: Callable[[], Value]) -> Value:
        """Plans a value that outlasts the present panel."""
        outer, self._panel = self._panel, None
        value = make()
        self._panel = outer
        return value

    def _gated(self, made: Step) -> Step:
        if self._panel is not None:
            made.after = self._panel.after
        return made

    def _count_pieces(self, more: int, projection: float = 1) -> None:
        self._n_pieces += more
        if self._n_pieces * projection > MOST_PIECES:
            raise ShapeError(
                f"this call would cut its operands into over {MOST_PIECES:,} pieces, the limit, "
                "since each block needs a part of many others; use fewer, larger parts"
            )
