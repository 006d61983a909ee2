"""The plan builder: one call's steps so far, the open panel, and a count of the pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import DType
from mgdense.expr.formula import Fused
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.recursion import post_order
from mgdense.expr.work import Describe, Work
from mgdense.layout import Order, Shape
from mgdense.plan.lower.pacing import Pacer
from mgdense.plan.steps import CLIENT, Given, Limits, Role, Slot, Step, Value

MOST_PIECES = 250_000
Item = TypeVar("Item")
Waits = tuple[Value, ...]
"""The values that a step waits for."""


def slot_for(index: int, *nodes: Node) -> Slot:
    """Where to work on a block of these nodes: the client if it has them all."""
    return CLIENT if all(node.placement is ON_CLIENT for node in nodes) else index


class Inputs(dict[Value, int]):
    """One step's inputs, numbered in the order of first use."""

    def number(self, value: Value) -> int:
        return self.setdefault(value, len(self))

    def reading(self, value: Value) -> Fused:
        return Fused.reading(self.number(value), value.shape, value.dtype)


@dataclass(eq=False)
class _Panel:
    after: Waits


class PlanBuilder:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.worker, self.panel_bytes = limits, limits.worker, limits.panel_bytes
        self.pacer = Pacer(limits)
        self.steps: dict[Value, Step] = {}
        self.given: dict[Value, Given] = {}
        self.memo: dict[tuple[Any, ...], Any] = {}
        self._panel: _Panel | None = None
        self._n_pieces = 0

    def step(
        self,
        label: str,
        work: Work,
        inputs: Iterable[Value],
        slot: Slot,
        *,
        fetch: bool = False,
        on_host: bool = False,
        after: Waits = (),
        role: Role | None = None,
    ) -> Value:
        """With `fetch`, a worker's back end does the work, and the result is then on the host."""
        on_host, inputs = on_host or slot is CLIENT, tuple(inputs)
        output = Value(*work.result(inputs), slot, fetch or on_host)
        self.steps[output] = Step(label, work, inputs, output, on_host, after, role)
        return output

    def describe(self, value: Value, label: str, role: Role | None = None) -> Value:
        return self.step(label, Describe(), [value], value.slot, fetch=True, role=role)

    def input(
        self, given: Given, shape: Shape, dtype: DType, order: Order | None, slot: Slot
    ) -> Value:
        self.given[value := Value(shape, dtype, order, slot, slot is CLIENT)] = given
        return value

    def once(self, key: tuple[Any, ...], make: Callable[[], Item]) -> Item:
        if key not in self.memo:
            self.memo[key] = make()
        made: Item = self.memo[key]
        return made

    def once_per_panel(self, key: tuple[Any, ...], make: Callable[[], Item]) -> Item:
        """Like `once`, for data that is brought in for the open panel and freed with it."""
        return self.once((*key, self._panel), make)

    def depth_first(self, outputs: Sequence[Value]) -> list[Step]:
        """The steps that `outputs` need."""
        steps = self.steps
        needed = post_order(outputs, lambda x: steps[x].awaited if x in steps else ())
        return [steps[value] for value in needed if value in steps]

    @property
    def panel_waits(self) -> Waits:
        """What a step must wait for, if it brings data in for the open panel."""
        return self._panel.after if self._panel else ()

    def tokens(self, values: Iterable[Value]) -> Waits:
        """A small value made from each of these. Waiting for it keeps nothing large alive."""
        token = partial(self.describe, label="token", role=Role.TOKEN)
        return tuple(self.once((Role.TOKEN, x), partial(token, x)) for x in values)

    def in_panel(
        self, slot: int, nbytes: int, make: Callable[[], Value], after: Waits = ()
    ) -> Value:
        """Lowers one panel's work. What it brings in waits for room, and serves no other step."""
        with self.panel(_Panel((*after, *self.tokens(self.pacer.admit(slot, nbytes))))):
            made = make()
        self.pacer.used_by(made, slot, nbytes)
        return made

    @contextmanager
    def panel(self, panel: _Panel | None) -> Iterator[None]:
        """Opens a panel. None suspends the open one, to make a value that outlasts it."""
        outer, self._panel = self._panel, panel
        yield
        self._panel = outer

    def each(self, items: Sequence[Item]) -> Iterator[Item]:
        """Yields the items, and raises as soon as all of them would make too many pieces."""
        for done, item in enumerate(items):
            yield item
            if not done:  # the first also pays for what all share
                first = self._n_pieces
            else:
                self.count_pieces(0, (self._n_pieces - first) * (len(items) - 1 - done) // done)

    def each_block(self, node: Node) -> Iterator[int]:
        return self.each(range(node.layout.n_blocks))

    def count_pieces(self, more: int, expected: int = 0) -> None:
        self._n_pieces += more
        if self._n_pieces + expected > MOST_PIECES:
            raise ShapeError(
                f"this call would cut its operands into over {MOST_PIECES:,} pieces, the limit, "
                "since each block needs a part of many others, or is very large; use fewer, larger "
                "parts, or work on some of the array at a time"
            )
