"""The first pass: chooses each product's variant, and makes every movement a node."""

from __future__ import annotations

from dataclasses import replace

from mgdense.expr.nodes import Node, behind_views
from mgdense.expr.operations import (
    ANYWHERE,
    ON_CLIENT,
    REPLICATED,
    SPLIT,
    Apply,
    Constant,
    Exchange,
    Local,
    Merge,
    Once,
    Placement,
    Position,
    Product,
    Read,
    Reduce,
    Select,
    Tiles,
    View,
)
from mgdense.expr.window import Axis, Window, viewed_layout
from mgdense.layout import Layout, whole
from mgdense.plan import variants
from mgdense.plan.graph import Graph
from mgdense.plan.passes import is_row_result
from mgdense.plan.programs.stages import MOST_MERGED_BYTES
from mgdense.plan.steps import Goal, Limits
from mgdense.plan.tiling import tiled_products


def place(graph: Graph, goal: Goal, limits: Limits) -> Graph:
    placer = _Placer(graph, goal == "fetch" and limits.n_workers > 1, limits.panel_bytes)
    for node in graph.nodes:
        placer.add(node)
    roots = [placer.as_declared(root) for root in graph.roots]
    numbers = {placer.placed[x]: n for x, n in graph.numbers.items() if placer.is_as_declared(x)}
    return graph._replace(nodes=placer.nodes, roots=roots, numbers=numbers, notes=placer.notes())


class _Placer:
    def __init__(self, graph: Graph, merges_on_client: bool, panel_bytes: int) -> None:
        self._panel = panel_bytes
        self.nodes: list[Node] = []
        self.placed: dict[Node, Node] = {}
        self._roots, self._readers = graph.roots, graph.readers()
        self._tiled, self._stored = tiled_products(graph, self._readers)
        self._moves: dict[tuple[Node, Layout | Placement], Node] = {}
        self._leaders: set[Node] = set()  # elementwise work on these goes to them
        self._fed: set[Node] = set()
        self._from_files: set[Node] = set()
        self._bound_for_client: set[Node] = set()
        self._distance = dict.fromkeys(graph.roots, 0)  # in results that could be cached
        for node in reversed(graph.nodes):
            cacheable = _may_be_cached(node)
            for arg in node.op.args:
                distance = self._distance[node] + cacheable
                self._distance[arg] = min(distance, self._distance.get(arg, distance))
            is_bound = node.placement is not SPLIT and self._bound_for_client >= {
                *self._readers[node]
            }
            if merges_on_client and is_bound:
                self._bound_for_client.add(node)

    def notes(self) -> tuple[tuple[Node, str], ...]:
        return tuple((self.placed[product], why) for product, why in self._stored.items())

    def add(self, node: Node) -> None:
        op, layout = node.op, node.layout
        args = [self.placed[arg] for arg in op.args]
        is_read = type(op) is Read or not self._from_files.isdisjoint(op.args)
        if is_read and not _may_be_cached(node):
            self._from_files.add(node)
        if not args:
            self.nodes.append(placed := node)
        elif type(op) is Product:
            placed = self._product(node, op, args)
        elif type(op) is Reduce:
            placed = self._reduction(node, op)
        elif type(op) is Apply or type(op) is View:
            placed = self._elementwise(node, op, args)
        else:
            if type(op) is not Exchange:
                args = [self._for_blocks(node, arg) for arg in op.args]
            placed = self._new(Node(layout, node.dtype, replace(op, args=tuple(args))))
        self.placed[node] = placed
        if type(op) in (Apply, View, Exchange) and not self._fed.isdisjoint(args):
            self._fed.add(placed)
        if placed.placement is SPLIT and (placed.layout is not layout or is_row_result(node)):
            self._leaders.add(placed)

    def is_as_declared(self, node: Node) -> bool:
        placed = self.placed[node]
        same_side = (placed.placement is ON_CLIENT) == (node.placement is ON_CLIENT)
        return placed.layout is node.layout and same_side

    def as_declared(self, node: Node) -> Node:
        """The placed node, in the layout that its caller was promised."""
        placed = self.placed[node]
        return placed if placed.layout is node.layout else self._moved(placed, node.layout)

    def _new(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _moved(self, node: Node, to: Layout | Placement) -> Node:
        if (node, to) not in self._moves:
            layout, reader = (to, None) if isinstance(to, Layout) else (node.layout, to)
            exchange = Exchange((node,), (whole(node.shape),), None, reader)
            self._moves[node, to] = moved = self._new(Node(layout, node.dtype, exchange))
            if node in self._fed:
                self._fed.add(moved)
        return self._moves[node, to]

    def _elementwise(self, node: Node, op: Apply | View, args: list[Node]) -> Node:
        layout, space = node.layout, Window.onto(whole(node.shape))
        leaders = [arg for arg in args if arg in self._leaders and node.placement is not ON_CLIENT]
        if isinstance(op, View):
            windows = [Window(node.shape, op.axes)]
            layout = viewed_layout(args[0].layout, windows[0], node.dtype.itemsize)
        else:
            windows = [space.before_broadcast(arg.shape) for arg in args]
            layout = next((arg.layout for arg in leaders if arg.shape == node.shape), layout)
        reader = Node(layout, node.dtype, replace(op, args=tuple(args)))
        near = [
            arg if _is_beside(arg, window.axes, reader) else self._moved(arg, reader.placement)
            for arg, window in zip(args, windows, strict=True)
        ]
        placed = self._new(Node(layout, node.dtype, replace(op, args=tuple(near))))
        if not self._leaders.isdisjoint(near) and placed.placement is SPLIT:
            self._leaders.add(placed)
        return placed

    def _for_blocks(self, reader: Node, arg: Node) -> Node:
        placed = self.as_declared(arg)
        if type(reader.op) is Once and reader.placement is ON_CLIENT:
            return placed if placed.placement is ON_CLIENT else self._moved(placed, ON_CLIENT)
        crosses = type(arg.op) is Exchange and arg.op.args[0].layout.order != arg.layout.order
        if type(reader.op) is Select and crosses and placed not in self._fed:
            # It is transposed once by the tiled kernel, where the scan would read it scattered.
            return self._new(Node(arg.layout, arg.dtype, Once((placed,))))
        return placed

    def _reduction(self, node: Node, op: Reduce) -> Node:
        source = self.placed[op.args[0]] if op.axis is None else self.as_declared(op.args[0])
        op = replace(op, args=(source, *(self.placed[arg] for arg in op.args[1:])))
        partial = source.layout.n_blocks > 1 and op.axis in (None, source.layout.axis)
        return self._result(node.layout, node, op, partial)

    def _result(self, layout: Layout, like: Node, op: Reduce | Product, partial: bool) -> Node:
        placed = self._new(Node(layout, like.dtype, op, merged=not partial))
        if not partial:
            return placed
        shares = len(op.variant.inner_parts) if type(op) is Product and op.variant else 0
        direct = like in self._bound_for_client and 0 < 8 * like.size * shares <= MOST_MERGED_BYTES
        direct = direct and like.placement is REPLICATED and layout.axis is None
        merged = self._new(
            Node(layout, like.dtype, Merge((placed,), ON_CLIENT if direct else None))
        )
        # Its readers work as they would on a replicated array, so their bits stay the same.
        return self._moved(merged, REPLICATED) if direct else merged

    def _product(self, node: Node, op: Product, args: list[Node]) -> Node:
        if op.distance:  # declared with whole rows, which no variant divides
            args = [*map(self.as_declared, op.args)]
        (a, b), target, itemsize = args, self._target(node), node.dtype.itemsize
        if node in self._tiled:
            layout = target if target is not None and target.axis is not None else node.layout
            variant = variants.by_result("C", a.layout, b.layout, layout)
        else:
            variant = variants.cheapest(a.layout, b.layout, itemsize, target)
            variant = variants.summed_whole(
                variant, op.symmetric, node in self._from_files, self._panel
            )
        to = REPLICATED if variant.layout.axis is None and not variant.inner_parts else SPLIT
        operands = tuple(
            self._moved(arg, to) if moves and arg.placement in (SPLIT, REPLICATED) else arg
            for arg, moves in zip(
                args, variants.travelling(variant, a.layout, b.layout), strict=True
            )
        )
        if node in self._tiled:
            made = Tiles(operands, op.precision, op.distance)
            self._fed.add(tiles := Node(variant.layout, node.dtype, made))
            return self._new(tiles)
        op = replace(op, args=operands, variant=variant)
        return self._result(variant.layout, node, op, sum(map(bool, variant.inner_parts)) > 1)

    def _target(self, product: Node) -> Layout | None:
        """The layout in which the only reader of a matrix product wants it.

        What is cached must not change the bits. So a vector ignores its readers, and a matrix
        those that lead only to results which may be cached.
        """
        node = product
        while min(product.shape) > 1 and node.placement is not ON_CLIENT:
            readers = [
                x
                for x in self._readers[node]
                if self._distance[x] == self._distance[node]
                and x.placement is not ON_CLIENT
                and type(x.op) is not Reduce
            ]
            if node in self._roots or len(readers) != 1:
                break
            (reader,), op = readers, readers[0].op
            moves = type(op) is Exchange and not op.args[1:]
            if not (moves or (type(op) is Apply and reader.shape == node.shape)):
                break
            if reader.layout is not product.layout:
                return reader.layout
            if any(arg is not node and arg.placement is SPLIT for arg in op.args):
                return reader.layout
            node = reader
        return None


def _may_be_cached(node: Node) -> bool:
    is_vector = type(node.op) in (Reduce, Product) and node.size in node.shape
    return is_vector or node.placement is ON_CLIENT


def _is_beside(arg: Node, axes: tuple[Axis, ...], reader: Node) -> bool:
    """Whether each block of `reader` finds what it reads of `arg` on its own slot."""
    if arg.placement is ON_CLIENT or not reader.size:
        return True
    if reader.placement is ON_CLIENT:
        return type(behind_views(arg).op) in (Constant, Position, Local)
    ours, theirs = reader.layout, arg.layout
    if arg.placement is ANYWHERE or ours.n_blocks == theirs.n_blocks == 1:
        return True
    if ours.axis is None or theirs.axis is None or axes[theirs.axis].dim != ours.axis:
        return False
    return axes[theirs.axis].step > 0 if type(reader.op) is View else ours.parts == theirs.parts
