"""Traces a loop's step. Its calls are planned as usual, and noted instead of run.

The step is given leaves whose handles are symbols. What it evaluates from them gets symbols too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from mgdense.evaluation.snapshot import Snapshot
from mgdense.expr.dtypes import DType
from mgdense.expr.nodes import Node, Op
from mgdense.expr.operations import Blocks, Local, Resident, Side, Stored
from mgdense.layout import Layout, region_shape
from mgdense.ops import client_vectors, views
from mgdense.ops.leaves import leaves
from mgdense.plan.programs.loop_body import Carried, Source, Wiring, made_by
from mgdense.plan.steps import Goal, Limits, Plan, Value


def needs_value(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "this call needs a value that depends on the state of mg.loop, which traces its step and "
        "does not call it each time. Write np.where(flag, a, b) for `if`, X[mask] and x[i] = v, "
        "and give the test that ends the loop as until=. For any other call that waits, such as "
        "cdist, a factorization or an index from the state, use a Python loop with mg.persist"
    )


class Symbol:
    """Stands for a block, or a small array, that each step of the loop has anew."""

    __array__ = __index__ = __bool__ = needs_value

    def __init__(self, number: int) -> None:
        self.number = number


class Form(NamedTuple):
    """All that a plan knows of a persisted array."""

    layout: Layout
    dtype: DType
    own_layout: Layout
    """The layout of its leaf. A solver's vector shows blocks, but its leaf is replicated."""
    side: Side | None


class RunsFunction(BaseException):
    """Ends a trace that meets a user's function, which only a real call can run."""


def trace_of(roots: Sequence[Node]) -> Trace | None:
    """The trace of a loop whose state the roots read, if there is one."""
    ops = (leaf.op for root in roots for leaf in leaves(root))
    traces = (op.blocks.trace for op in ops if isinstance(op, Stored | Resident))
    return next(filter(None, traces), None)


def leaf_of(persisted: Node) -> Node:
    return client_vectors.on_client(persisted) or persisted


def form_of(persisted: Node) -> Form:
    leaf = leaf_of(persisted)
    side = leaf.op.side if isinstance(leaf.op, Local | Resident) else None
    return Form(persisted.layout, persisted.dtype, leaf.layout, side)


def parts_of(leaf: Node) -> list[Any]:
    """What to ask of a leaf's `data`."""
    return [...] if type(leaf.op) is Local else [*range(leaf.layout.n_blocks)]


def _is_on_host(op: Op) -> bool:
    return type(op) is Local or (type(op) is Resident and op.on_host)


class _Call(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    numbers: tuple[int, ...]
    leaves: list[tuple[Op, int, bool]]
    """Each leaf that it made, the number of its node, and whether that is a root."""


class Trace:
    def __init__(self, state: Sequence[Node], limits: Limits) -> None:
        self.is_open = True
        self.calls: list[_Call] = []
        self.constants: dict[int, tuple[Op, Any]] = {}
        """By number, where to ask for each other input. A block's handle changes when it moves."""
        self._limits, self._count, self._blocks = limits, 0, dict[int, int]()
        forms = [*map(form_of, state)]
        # A counter follows the rest of the state, so that it needs no step of its own in NumPy.
        self._on_gpu = {Side.GPU} if Side.HOST in (x.side for x in forms) else {Side.GPU, Side.ANY}
        if limits.stay == "never" or any(x.own_layout.n_blocks > 1 for x in forms):
            self._on_gpu.discard(Side.ANY)
        self.state = [self._placeholder(node) for node in state]

    def close(self) -> None:
        """The evaluator's cache refers to the trace, which must not keep the cache's keys alive."""
        self.calls, self.constants, self.state = [], {}, []

    def check(self, goal: Goal, n_traces: int) -> None:
        """Refuses a call that cannot be noted."""
        if not self.is_open or n_traces > 1:
            raise TypeError(
                "this array was made from the state inside a step of mg.loop, and has a value only "
                "there; make it a part of the state, which the loop returns"
            )
        if goal != "persist":
            needs_value()

    def _placeholder(self, like: Node) -> Node:
        leaf, side = leaf_of(like), form_of(like).side
        symbols = [self._symbol() for _ in parts_of(leaf)]
        made = self.leaf(leaf, symbols, side, side is not None and side not in self._on_gpu)
        return views.relayout(made, like.layout)

    def _symbol(self) -> Symbol:
        self._count += 1
        return Symbol(self._count - 1)

    def leaf(self, like: Node, data: Sequence[Any], side: Side | None, on_host: bool) -> Node:
        (blocks := Blocks(data)).trace = self
        op = Stored((), blocks) if side is None else Resident((), blocks, side, on_host)
        return Node(like.layout, like.dtype, op, tuning=self._limits.tuning)

    def record(self, snapshot: Snapshot, plan: Plan, values: dict[Value, Any]) -> None:
        """Notes a call, and adds symbols for its outputs to its given `values`."""
        numbers = [
            self._number(snapshot.nodes[node].op, part, is_shared=not (x.on_host or x.crop))
            for x, (_, node, part) in plan.given.items()
        ]
        for value in made_by(plan):
            values[value] = symbol = self._symbol()
            numbers.append(symbol.number)
        self.calls.append(_Call(snapshot, plan, tuple(numbers), []))

    def _number(self, op: Op, part: Any, is_shared: bool) -> int:
        if type(data := op.data(part)) is Symbol:
            return data.number
        if not is_shared or (number := self._blocks.get(id(data))) is None:
            self.constants[number := self._symbol().number] = op, part
            self._blocks |= {id(data): number} if is_shared else {}
        return number

    def wiring(self, state: Sequence[Node], results: Sequence[Node], done: Node | None) -> Wiring:
        """For a loop from this real state, which has the forms of the traced one."""
        carried, stay = list[Carried](), self._limits.stay
        for real, traced in zip(map(leaf_of, state), map(leaf_of, self.state), strict=True):
            on_host, layout = _is_on_host(traced.op), traced.layout
            is_fetched = type(traced.op) is Resident and (stay != "calls" or not traced.ndim)
            places = on_host, _is_on_host(real.op), on_host or is_fetched
            carried += [
                Carried(region_shape(layout.region(n)), traced.dtype, layout.order, n, *places)
                for n in range(layout.n_blocks)
            ]
        sources = [
            Source(self._number(leaf.op, part, False), _is_on_host(leaf.op))
            for leaf in map(leaf_of, [*results, *filter(None, [done])])
            for part in parts_of(leaf)
        ]
        flag, plans = sources.pop() if done else None, tuple([x[1:3] for x in self.calls])
        return Wiring(self._limits, tuple(carried), plans, tuple(sources), flag)

    def replay(
        self,
        state: Sequence[Node],
        results: Sequence[Node],
        persist: Callable[[list[Node]], list[Node]],
    ) -> list[Node]:
        """Makes the noted calls from a real state. Returns the values of the traced `results`."""
        real = {leaf_of(x).op: leaf_of(y) for x, y in zip(self.state, state, strict=True)}
        for snapshot, _, _, made_leaves in self.calls:
            nodes: list[Node] = []
            for node in snapshot.nodes:
                args = tuple([nodes[snapshot.numbers[arg]] for arg in node.op.args])
                nodes.append(real.get(node.op) or node.with_args(args))
            made = persist([nodes[number] for number in snapshot.roots])
            stored = dict(zip(snapshot.roots, made, strict=True))
            # The evaluator has cached the others, and will find them.
            real |= {op: stored[n] if is_root else nodes[n] for op, n, is_root in made_leaves}
        return [views.relayout(real.get(leaf_of(x).op, leaf_of(x)), x.layout) for x in results]
