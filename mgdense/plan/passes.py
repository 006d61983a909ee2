"""Finds the reductions and matrix-vector products that can share one pass over the data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mgdense.expr.nodes import (
    MAX_NODES,
    Apply,
    Blockwise,
    Node,
    Op,
    Product,
    Reduce,
    View,
    behind_views,
)
from mgdense.expr.reducers import MAX_WORDS, Reducer
from mgdense.expr.work import Scope
from mgdense.layout import Layout

MOST_ROW_COLUMNS = 1024
_MOST_COLUMN_WORDS = 2048  # a warp keeps a state for each column in its registers

Dims = tuple[int | None, ...]
"""For each axis of an argument, the dimension of the pass that it follows."""


class Member(NamedTuple):
    """A node as a reduction over a matrix's index space."""

    reducer: Reducer
    parameter: float
    scope: Scope
    arguments: tuple[tuple[Node, Dims], ...]
    frame: Layout
    """The matrix's layout, or for the scope "rows" the vector's."""


@dataclass(eq=False)
class Pass:
    """Members that run in one kernel. It walks whole rows if `by_rows`, and else along `axis`."""

    frame: Layout
    axis: int | None
    by_rows: bool = False
    members: dict[Node, Member] = field(default_factory=dict)

    def fits(self, member: Member) -> bool:
        members = [*self.members.values(), member]
        per_column = sum(m.reducer.words for m in members if m.scope == "columns")
        if self.by_rows and per_column * self.frame.shape[1] > _MOST_COLUMN_WORDS:
            return False
        weight = sum(m.arguments[0][0].weight for m in members)
        words = sum(m.reducer.words for m in members)
        return words <= MAX_WORDS and (weight <= 2 * MAX_NODES or not self.members)


def is_tall(layout: Layout) -> bool:
    if len(layout.shape) != 2 or layout.axis != 0 or layout.order != "C":
        return False
    return layout.shape[0] > 1 and 1 < layout.shape[1] <= MOST_ROW_COLUMNS


def _reduction(op: Reduce) -> Member:
    source = op.args[0]
    scope: Scope = "all" if op.axis is None else "across" if op.axis else "columns"
    arguments = tuple((arg, tuple(range(source.ndim))) for arg in op.args)
    return Member(
        op.reducer, op.parameter, "rows" if source.ndim == 1 else scope, arguments, source.layout
    )


def _matrix_vector(node: Node, op: Product) -> Member | None:
    (a, b), dot = op.args, Reducer("dot", node.dtype, node.dtype)
    if node.dtype.kind != "f":
        return None
    if b.shape[1] == 1 and b.small and (node.layout.axis, node.layout.parts) == (0, a.layout.parts):
        return Member(
            dot._replace(kind="row_dot"), 0, "across", ((a, (0, 1)), (b, (1, None))), a.layout
        )
    if b.shape[1] == 1 and node.small and (a.layout.axis, a.layout.order) == (1, "F"):
        frame = Layout(a.shape[::-1], 0, a.layout.parts)
        return Member(dot, 0, "columns", ((a, (1, 0)), (b, (0, None))), frame)
    if a.shape[0] == 1 and node.small:
        return Member(dot, 0, "columns", ((b, (0, 1)), (a, (None, 0))), b.layout)
    return None


class Passes:
    def __init__(self, ops: dict[Node, Op]) -> None:
        self.of: dict[Node, Pass] = {}
        self.across: dict[Node, Member] = {}
        """Reductions of each row of a tall matrix. A pass by rows does these on the way."""
        self.reads: dict[Node, frozenset[Layout]] = {}
        """The frames of the `across` nodes that each node's own elementwise work reads."""
        self._ops = ops
        self._members: dict[Node, Member] = {}
        self._depth: dict[Node, int] = {}
        self._level: dict[Node, int] = {}  # the depth, not counting `across` nodes
        for node, op in ops.items():
            self._note(node, op)
        self._group_by_rows({arg for op in ops.values() for arg in op.args})
        self._group_along_axes(ops)

    def _note(self, node: Node, op: Op) -> None:
        member = _reduction(op) if isinstance(op, Reduce) else None
        if isinstance(op, Product):
            member = _matrix_vector(node, op)
        if member is not None:
            self._members[node] = member
            if member.scope == "across" and is_tall(member.frame):
                self.across[node] = member
        ends = isinstance(op, Blockwise)
        self._depth[node] = max((self._depth[arg] for arg in op.args), default=0) + ends
        level = max((self._level[arg] for arg in op.args), default=0)
        self._level[node] = level + (ends and node not in self.across)
        through = op.args if isinstance(op, Apply | View) else ()
        own = [self.across[node].frame] if node in self.across else []
        self.reads[node] = frozenset(own).union(*(self.reads[arg] for arg in through))

    def _group_by_rows(self, used: set[Node]) -> None:
        found: dict[tuple[int, Layout], Pass] = {}
        for node, member in self._members.items():
            frame, level = member.frame, self._level[node]
            if member.scope == "rows":
                frames = [
                    x for x in self.reads[member.arguments[0][0]] if x.shape[:1] == frame.shape
                ]
                if len(frames) != 1:
                    continue
                frame = frames[0]
            elif member.scope == "across":
                # A result that the caller wants for itself is written on the way.
                if node in used or member.reducer.kind == "row_dot":
                    continue
                level += 1
            if is_tall(frame):
                shared = found.setdefault((level, frame), Pass(frame, 0, by_rows=True))
                if shared.fits(member):
                    shared.members[node] = member
        for shared in found.values():
            if self._saves_a_pass(shared):
                self.of.update(dict.fromkeys(shared.members, shared))

    def _saves_a_pass(self, shared: Pass) -> bool:
        members = shared.members.values()
        sums = [member for member in members if member.scope in ("columns", "all")]
        if not sums:
            return any(member.scope == "rows" for member in members)
        piped = any(shared.frame in self.reads[arg] for m in sums for arg, _ in m.arguments)
        # For BLAS, a lazy matrix would first be written out.
        matrices = [m.arguments[0][0] for m in sums if m.reducer.kind == "dot"]
        fuses = bool(matrices) and (
            len(sums) > 1 or isinstance(behind_views(matrices[0], self._ops.__getitem__), Apply)
        )
        return piped or fuses or len(sums) < len(members)

    def _group_along_axes(self, ops: dict[Node, Op]) -> None:
        filling: dict[tuple[Any, ...], list[Pass]] = {}
        rest = [(n, op) for n, op in ops.items() if isinstance(op, Reduce) and n not in self.of]
        # Totals come last: one can ride on a pass along an axis whose states reach the client.
        for node, op in sorted(rest, key=lambda pair: pair[1].axis is None):
            source, member = op.args[0], self._members[node]
            key = (self._depth[node], self._level[node], source.layout, source.small)
            place = (node.layout, node.small) if op.axis is not None else None
            for shared in filling.setdefault(key, []):
                first = next(iter(shared.members))
                same = shared.axis == op.axis and place in (None, (first.layout, first.small))
                rides = op.axis is None and first.small and source.size
                if (same or rides) and shared.fits(member):
                    break
            else:
                filling[key].append(shared := Pass(source.layout, op.axis))
            shared.members[node] = member
            self.of[node] = shared
