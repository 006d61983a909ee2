"""Finds the reductions and matrix-vector products that can share one pass over the data."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mgdense.expr.dtypes import FLOAT64, TYPES
from mgdense.expr.nodes import MOST_WEIGHT, Node, behind_views
from mgdense.expr.operations import (
    ON_CLIENT,
    PARTIAL,
    Apply,
    Blockwise,
    Exchange,
    Product,
    Reduce,
    View,
)
from mgdense.expr.reducers import Reducer, Reduction
from mgdense.expr.work import Scope
from mgdense.layout import Layout
from mgdense.plan.graph import Graph, maker
from mgdense.reducers import Back, find

MOST_ROW_COLUMNS = 8192
_MOST_THIN_COLUMNS, _MOST_THIN_WIDTH = 32, 1024  # of W, and of the X in X @ W
_WARP_COLUMNS = 1024  # a wider row is held by up to eight warps
_MOST_WORDS = 16  # more states than this would spill from a thread's registers
_MOST_COLUMN_WORDS = 2048  # a warp keeps a state for each column in its registers

Dims = tuple[int | None, ...]
"""For each axis of an argument, the dimension of the pass that it follows."""
Arguments = tuple[tuple[Node, Dims], ...]


class Member(NamedTuple):
    """A node as a reduction over a matrix's index space."""

    reduction: Reduction
    parameter: float
    scope: Scope
    arguments: Arguments
    frame: Layout
    """The matrix's layout, or for the scope "rows" the vector's."""
    matrix: tuple[Node, bool] | None = None
    """For the scope "back": the product's other operand, and whether its rows are the frame's."""


class Accumulator(NamedTuple):
    """A reducer's state in a pass. Members that are results of the same one share it."""

    reducer: Reducer
    arguments: Arguments
    scope: Scope | None


@dataclass(eq=False)
class Pass:
    """Members that run in one kernel. It walks whole rows if `by_rows`, and else along `axis`."""

    frame: Layout
    axis: int | None
    by_rows: bool = False
    members: dict[Node, Member] = field(default_factory=dict)

    @property
    def written(self) -> list[Node]:
        """The results for each row, which a pass by rows writes on the way."""
        return [
            x for x, member in self.members.items() if self.by_rows and member.scope == "across"
        ]

    @property
    def accumulators(self) -> list[Accumulator]:
        summed = (m for m in self.members.values() if not self.by_rows or m.scope != "across")
        in_order = sorted(summed, key=lambda member: member.scope == "back")
        return list(dict.fromkeys(map(self.accumulator, in_order)))

    @property
    def matrix(self) -> tuple[Node, bool] | None:
        return next((member.matrix for member in self.members.values() if member.matrix), None)

    @property
    def arguments(self) -> list[tuple[Node, Dims]]:
        return [argument for each in self.accumulators for argument in each.arguments]

    def accumulator(self, member: Member) -> Accumulator:
        scope = member.scope if self.by_rows else None
        return Accumulator(member.reduction.reducer, member.arguments, scope)

    def fits(self, member: Member) -> bool:
        if member.matrix:
            return self.matrix is None
        held = {self.accumulator(x) for x in (*self.members.values(), member) if not x.matrix}
        if self.by_rows:
            width = self.frame.shape[1]
            per_column = sum(each.reducer.words for each in held if each.scope == "columns")
            warps = 1 if width <= _WARP_COLUMNS else min(8, 2 * -(-width // _WARP_COLUMNS))
            if per_column * width > _MOST_COLUMN_WORDS * warps:
                return False
        weight = sum(each.arguments[0][0].weight for each in held)
        words = sum(each.reducer.words for each in held)
        return not self.members or (words <= _MOST_WORDS and weight <= 2 * MOST_WEIGHT)


def is_tall(layout: Layout) -> bool:
    if len(layout.shape) != 2 or layout.axis != 0 or layout.order != "C":
        return False
    return layout.shape[0] > 1 and 1 < layout.shape[1] <= MOST_ROW_COLUMNS


def as_member(node: Node) -> Member | None:
    op, on_client = maker(node), node.placement is ON_CLIENT
    if type(op) is Reduce:
        source = op.args[0]
        scope: Scope = "all" if op.axis is None else "across" if op.axis else "columns"
        arguments = tuple((arg, tuple(range(source.ndim))) for arg in op.args)
        scope = "rows" if source.ndim == 1 else scope
        return Member(op.reduction, op.parameter, scope, arguments, source.layout)
    if type(op) is not Product or op.distance or not TYPES[node.dtype].is_real:
        return None
    (a, b), dot = op.args, find("dot", node.dtype, node.dtype)
    beside_rows = (node.layout.axis, node.layout.parts) == (0, a.layout.parts)
    if b.shape[1] == 1 and b.placement is ON_CLIENT and beside_rows:
        row_dot = find("row_dot", node.dtype, node.dtype)
        return Member(row_dot, 0, "across", ((a, (0, 1)), (b, (1, None))), a.layout)
    if b.shape[1] == 1 and on_client and (a.layout.axis, a.layout.order) == (1, "F"):
        frame = Layout(a.shape[::-1], 0, a.layout.parts)
        return Member(dot, 0, "columns", ((a, (1, 0)), (b, (0, None))), frame)
    if a.shape[0] == 1 and on_client:
        return Member(dot, 0, "columns", ((b, (0, 1)), (a, (None, 0))), b.layout)
    return _as_back(node, a, b) if on_client else None


def _as_back(node: Node, a: Node, b: Node) -> Member | None:
    """`X.T @ E` or `E.T @ X`, for a thin E."""
    if (a.layout.axis, a.layout.order) != (1, "F") or a.layout.parts != b.layout.parts:
        return None
    if not is_tall(b.layout) or not 1 < min(node.shape) <= _MOST_THIN_COLUMNS:
        return None
    if (width := max(node.shape)) > _MOST_THIN_WIDTH:
        return None
    if b.shape[1] <= a.shape[0]:
        reduction = Reduction(Back(FLOAT64, width), 0, node.dtype)
        return Member(reduction, 0, "back", ((b, (0, 1)),), b.layout, (a, False))
    reduction, frame = (
        Reduction(Back(FLOAT64, width), 1, node.dtype),
        Layout(a.shape[::-1], 0, a.layout.parts),
    )
    return Member(reduction, 0, "back", ((a, (1, 0)),), frame, (b, True))


def is_thin_product(node: Node, frame: Layout) -> bool:
    """Whether a pass by the rows of `frame` can make the node on the way."""
    if type(op := node.op) is not Product or op.distance or node.layout is not frame:
        return False
    a, b = op.args
    return b.placement is ON_CLIENT and is_tall(a.layout) and a.layout.parts == frame.parts


def is_row_result(node: Node) -> bool:
    """Whether a pass by rows can make the node on the way."""
    member = as_member(node)
    return member is not None and member.scope == "across" and is_tall(member.frame)


class Passes:
    def __init__(self, graph: Graph, copied: Container[Node]) -> None:
        """`copied` are the nodes that cannot be read where they lie."""
        self._copied = copied
        self.of: dict[Node, Pass] = {}
        self.members: dict[Node, Member] = {}
        self.across: dict[Node, Member] = {}
        """Reductions of each row of a tall matrix. A pass by rows does these on the way."""
        self._reads: dict[Node, frozenset[Node]] = {}  # those that a node's elementwise work reads
        self._depth: dict[Node, int] = {}
        self._level: dict[Node, int] = {}  # the depth, not counting `across` nodes
        for node in graph.nodes:
            if node.placement is not PARTIAL:
                self._note(node)
        self._group_by_rows(graph)
        self._group_along_axes()

    def _note(self, node: Node) -> None:
        op = maker(node)
        if (member := as_member(node)) is not None:
            self.members[node] = member
            if is_row_result(node):
                self.across[node] = member
        ends = isinstance(op, Blockwise)
        self._depth[node] = max((self._depth[arg] for arg in op.args), default=0) + ends
        level = max((self._level[arg] for arg in op.args), default=0)
        self._level[node] = level + (ends and node not in self.across)
        through = op.args if isinstance(op, Apply | View) else ()
        own = [node] if node in self.across else []
        self._reads[node] = frozenset(own).union(*(self._reads[arg] for arg in through))

    def _piped(self, member: Member) -> list[Node]:
        return [x for arg, _ in member.arguments for x in self._reads[arg]]

    def _group_by_rows(self, graph: Graph) -> None:
        found: dict[tuple[int, Layout], Pass] = {}
        used = {arg for node in graph.nodes for arg in node.op.args}
        for node, member in self.members.items():
            frame, level = member.frame, self._level[node]
            if member.scope == "rows":
                frames = {self.across[x].frame for x in self._piped(member)}
                if len(frames := {x for x in frames if x.shape[:1] == frame.shape}) != 1:
                    continue
                (frame,) = frames
            elif member.scope == "across":
                # A result that the caller wants for itself is written on the way.
                if node in used or type(node.op) is Product:
                    continue
                level += 1
            elif member.matrix and not self._closes_a_loop(member, member.matrix[0]):
                continue
            if is_tall(frame):
                shared = found.setdefault((level, frame), Pass(frame, 0, by_rows=True))
                if shared.fits(member):
                    shared.members[node] = member
        moves = (node.op for node in graph.nodes if type(node.op) is Exchange)
        gathered = [behind_views(op.args[0]) for op in moves if op.to is ON_CLIENT]
        for (level, frame), shared in found.items():
            if self._saves_a_pass(shared):
                piped = {x for member in shared.members.values() for x in self._piped(member)}
                for node in gathered:  # so is one that the client gathers, if it is made anyway
                    fresh = node in piped and node not in self.of and self._level[node] + 1 == level
                    if fresh and self.across[node].frame is frame:
                        shared.members[node] = self.across[node]
                self.of.update(dict.fromkeys(shared.members, shared))

    def _closes_a_loop(self, back: Member, matrix: Node) -> bool:
        """Whether the thin operand comes from a product of a matrix like this one."""
        seen, stack = set[Node](), [back.arguments[0][0]]
        while stack and matrix not in self._copied:
            if is_thin_product(node := stack.pop(), back.frame):
                if node.op.args[0].size == matrix.size and node.op.args[0] not in self._copied:
                    return True
            elif type(node.op) in (Apply, View) or node in self.across:
                stack += [arg for arg in node.op.args if arg not in seen]
                seen.update(node.op.args)
        return False

    def _saves_a_pass(self, shared: Pass) -> bool:
        if shared.matrix:
            return True
        members = shared.members.values()
        sums = [member for member in members if member.scope in ("columns", "all")]
        if not sums:
            return any(member.scope == "rows" for member in members)
        piped = any(self.across[x].frame is shared.frame for m in sums for x in self._piped(m))
        # For BLAS, a lazy matrix would first be written out.
        matrices = [m.arguments[0][0] for m in sums if m.reduction.name == "dot"]
        fuses = bool(matrices) and (len(sums) > 1 or type(behind_views(matrices[0]).op) is Apply)
        return piped or fuses or len(sums) < len(members)

    def _group_along_axes(self) -> None:
        filling: dict[tuple[Any, ...], list[Pass]] = {}
        ops = ((node, maker(node)) for node in self.members if node not in self.of)
        rest = [(node, op) for node, op in ops if type(op) is Reduce]
        # Totals come last: one can ride on a pass along an axis whose states reach the client.
        for node, op in sorted(rest, key=lambda pair: pair[1].axis is None):
            source, member = op.args[0], self.members[node]
            key = (
                self._depth[node],
                self._level[node],
                source.layout,
                source.placement is ON_CLIENT,
            )
            place = (node.layout, node.placement) if op.axis is not None else None
            for shared in filling.setdefault(key, []):
                first = next(iter(shared.members))
                same = shared.axis == op.axis and place in (None, (first.layout, first.placement))
                rides = op.axis is None and first.placement is ON_CLIENT and source.size
                if (same or rides) and shared.fits(member):
                    break
            else:
                filling[key].append(shared := Pass(source.layout, op.axis))
            shared.members[node] = member
            self.of[node] = shared
