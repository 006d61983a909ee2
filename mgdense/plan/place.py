"""The first pass: decides where each node is made, and makes every movement a node."""

from __future__ import annotations

from typing import Any

from mgdense.expr.dtypes import DType
from mgdense.expr.nodes import ANYWHERE, ON_CLIENT, PARTIAL, SPLIT, Node, Op, Placement
from mgdense.expr.operations import Elementwise, Exchange, Local, Merge, View, behind_views
from mgdense.expr.window import Axis, Window
from mgdense.layout import Layout, whole
from mgdense.plan.graph import Graph
from mgdense.plan.passes import is_row_result
from mgdense.plan.steps import Goal, Limits


class Placeable(Op):
    def place(self, placer: Placer, node: Node) -> Node:
        """Adds the node, after any moves that it needs. Arguments keep their declared layouts."""
        return placer.add(node.with_args(tuple(map(placer.as_declared, self.args))))


def place(graph: Graph, goal: Goal, limits: Limits) -> Graph:
    placer = Placer(graph, goal, limits)
    for node in graph.nodes:
        placer.place(node)
    roots = [placer.as_declared(root) for root in graph.roots]
    numbers = {placer.placed[x]: n for x, n in graph.numbers.items() if placer.is_as_declared(x)}
    return graph._replace(nodes=placer.nodes, roots=roots, numbers=numbers, notes=placer.notes)


class Placer:
    def __init__(self, graph: Graph, goal: Goal, limits: Limits) -> None:
        self.graph, self.goal, self.limits = graph, goal, limits
        self.nodes: list[Node] = []
        self.placed: dict[Node, Node] = {}
        self.notes: list[tuple[Node, str]] = []
        self.tiled: set[Node] = set()
        """The placed nodes that read a product's tiles."""
        self.choices: Any = None
        """The `Choices` for all products, which the first one works out."""
        self._moves: dict[tuple[Node, Layout | Placement], Node] = {}
        self._preferred: set[Node] = set()  # elementwise work on these takes their layout

    def place(self, node: Node) -> None:
        if isinstance(op := node.op, Placeable):
            placed = op.place(self, node)
        elif isinstance(op, Elementwise):
            placed = self._elementwise(node, op)
        else:
            placed = self.add(node.with_args(tuple(self.placed[arg] for arg in op.args)))
        self.placed[node] = placed
        if placed.placement is SPLIT and (placed.layout is not node.layout or is_row_result(node)):
            self._preferred.add(placed)

    def is_as_declared(self, node: Node) -> bool:
        placed = self.placed[node]
        same_side = (placed.placement is ON_CLIENT) == (node.placement is ON_CLIENT)
        return placed.layout is node.layout and same_side

    def as_declared(self, node: Node) -> Node:
        """The placed node, in the layout that its caller was promised."""
        placed = self.placed[node]
        return placed if placed.layout is node.layout else self.move(placed, node.layout)

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        if (op := node.op).makes_tiles or (op.is_transparent and self.tiled & {*op.args}):
            self.tiled.add(node)
        return node

    def move(self, node: Node, to: Layout | Placement) -> Node:
        """Adds a move into another layout, or to a reader with another placement."""
        if (node, to) not in self._moves:
            layout, reader = (to, None) if isinstance(to, Layout) else (node.layout, to)
            exchange = Exchange((node,), (whole(node.shape),), None, reader)
            self._moves[node, to] = self.add(Node(layout, node.dtype, exchange, reader))
        return self._moves[node, to]

    def merge(self, layout: Layout, dtype: DType, op: Op, at: Placement | None = None) -> Node:
        """Adds an operation that gives partial results, and their merge."""
        partial = self.add(Node(layout, dtype, op, PARTIAL))
        return self.add(Node(layout, dtype, Merge((partial,)), at))

    def _elementwise(self, node: Node, op: Elementwise) -> Node:
        args = [self.placed[arg] for arg in op.args]
        preferred = [x for x in args if x in self._preferred and node.placement is not ON_CLIENT]
        reader = node.with_args(tuple(args), op.layout_for(node, args, preferred))
        windows = op.windows(Window.onto(whole(node.shape)))
        near = tuple(
            arg if _is_beside(arg, window.axes, reader) else self.move(arg, reader.placement)
            for arg, (_, window) in zip(args, windows, strict=True)
        )
        placed = self.add(reader.with_args(near))
        if not self._preferred.isdisjoint(near) and placed.placement is SPLIT:
            self._preferred.add(placed)
        return placed


def _is_beside(arg: Node, axes: tuple[Axis, ...], reader: Node) -> bool:
    """Whether each block of `reader` finds what it reads of `arg` on its own slot."""
    if arg.placement is ON_CLIENT or not reader.size:
        return True
    if reader.placement is ON_CLIENT:
        return (source := behind_views(arg).op).is_generated or type(source) is Local
    ours, theirs = reader.layout, arg.layout
    if arg.placement is ANYWHERE or ours.n_blocks == theirs.n_blocks == 1:
        return True
    if ours.axis is None or theirs.axis is None or axes[theirs.axis].dim != ours.axis:
        return False
    return axes[theirs.axis].step > 0 if type(reader.op) is View else ours.parts == theirs.parts
