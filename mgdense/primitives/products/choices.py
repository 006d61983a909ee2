"""The choices for each product that depend on the rest of the expression, such as tiling."""

from __future__ import annotations

from collections import defaultdict

from mgdense.expr.nodes import ON_CLIENT, REPLICATED, SPLIT, Node, walk
from mgdense.expr.operations import Apply, Exchange, View
from mgdense.layout import Layout
from mgdense.plan.passes import Reducing
from mgdense.plan.place import Placer
from mgdense.primitives.indexing import Lookup
from mgdense.primitives.products import variants
from mgdense.primitives.products.blocks import Matmul
from mgdense.primitives.reductions import Reduce
from mgdense.primitives.sources import Read

_SLICE = 8
"""A view of one part in this many, or less, is multiplied by itself."""


class Choices:
    def __init__(self, placer: Placer) -> None:
        graph, self._panel_bytes = placer.graph, placer.limits.panel_bytes
        self._roots, self._readers = graph.roots, defaultdict[Node, list[Node]](list)
        self.tiled: set[Node] = set()
        """The products that are made tile by tile inside their readers, and never stored."""
        self.why_stored: dict[Node, str] = {}
        """For each other product that a pass reads."""
        self._from_files: set[Node] = set()
        for node in graph.nodes:
            for arg in dict.fromkeys(node.op.args):
                self._readers[arg].append(node)
            is_read = type(node.op) is Read or not self._from_files.isdisjoint(node.op.args)
            if is_read and not _may_be_cached(node):
                self._from_files.add(node)
        self._only_for_client: set[Node] = set()
        self._distance = dict.fromkeys(graph.roots, 0)  # from a root, in nodes that may be cached
        is_fetched = placer.goal == "fetch" and placer.limits.n_workers > 1
        for node in reversed(graph.nodes):
            for arg in node.op.args:
                distance = self._distance[node] + _may_be_cached(node)
                self._distance[arg] = min(distance, self._distance.get(arg, distance))
            for_client = self._only_for_client.issuperset(self._readers[node])
            if is_fetched and for_client and node.placement is not SPLIT:
                self._only_for_client.add(node)
            is_large = node.placement is SPLIT and min(node.shape) > 1
            if isinstance(op := node.op, Matmul) and is_large and op.args[0].size:
                self._choose_tiling(node, op)

    def variant(self, node: Node, op: Matmul, a: Layout, b: Layout) -> variants.Variant:
        target = self._target(node)
        if node in self.tiled:
            layout = target if target is not None and target.axis is not None else node.layout
            return variants.by_result("C", a, b, layout)
        variant = variants.cheapest(a, b, node.dtype.itemsize, node.tuning.large_bytes, target)
        reads_files = node in self._from_files
        return variants.summed_whole(variant, op.symmetric, reads_files, self._panel_bytes)

    def merges_on_client(self, node: Node, variant: variants.Variant) -> bool:
        """Whether the partial products go straight to the client, where the result is bound."""
        fits = 0 < 8 * node.size * len(variant.inner_parts) <= node.tuning.merged_bytes
        is_whole = node.placement is REPLICATED and variant.layout.axis is None
        return fits and is_whole and node in self._only_for_client

    def _choose_tiling(self, product: Node, op: Matmul) -> None:
        seen, stack, sliced = {product}, [product], False
        ends: list[tuple[Node, Node]] = []  # each last node that fuses, with what reads it
        grows = product.size > _operands_size(product)
        while stack:
            for reader in self._readers[node := stack.pop()]:
                if type(reader.op) is View and grows and _SLICE * reader.size <= product.size:
                    sliced = True
                elif reader.op.is_blockwise:
                    ends.append((node, reader))
                elif reader not in seen:
                    seen.add(reader)
                    stack.append(reader)
        is_root = not seen.isdisjoint(self._roots)
        passes = [_consumes(x, product) and x not in self.tiled for _, x in ends]
        if any(passes) and (is_root or not all(passes)):
            self.why_stored[product] = "its values are wanted too"
        elif any(passes) or (sliced and not (passes or is_root)):
            if reason := _obstacle(product, op, ends):
                self.why_stored[product] = reason
            else:
                self.tiled.add(product)

    def _target(self, product: Node) -> Layout | None:
        """The layout in which the only reader of a matrix product wants it.

        What is cached must not change the bits. So a vector ignores its readers, and a matrix
        ignores those that lead only to results which may be cached.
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
    is_vector = isinstance(node.op, Reducing) and node.size in node.shape
    return is_vector or node.placement is ON_CLIENT


def _consumes(reader: Node, product: Node) -> bool:
    """Whether the reader takes tiles. Each block of a long lookup would make every tile again."""
    is_short = type(reader.op) is Lookup and _SLICE * reader.size <= product.size
    return is_short or reader.op.consumes_tiles


def _operands_size(product: Node) -> int:
    return sum(operand.size for operand in product.op.args)


def _obstacle(product: Node, op: Matmul, passes: list[tuple[Node, Node]]) -> str:
    """Why the product cannot be tiled, if it cannot.

    Nothing here counts the readers, since one that is cached would then change the bits.
    """
    (a, b), itemsize = op.args, product.dtype.itemsize
    for last, reader in passes:
        if isinstance(reader.op, Matmul):
            left, right = reader.op.args
            is_wide = reader.shape[last is left] > product.tuning.reducing_columns
            if left is right or is_wide or reader.op.symmetric:
                return "a wide product reads it, and would make each tile many times"
    if product.size > _operands_size(product):
        return ""
    if op.symmetric or not all(type(reader.op) is Reduce for _, reader in passes):
        return "it is smaller than its operands"
    moved = variants.by_result("C", a.layout, b.layout, product.layout).moved * itemsize
    least = variants.cheapest(a.layout, b.layout, itemsize, product.tuning.large_bytes).moved
    if moved > 2 * least:
        return "summing partial products moves fewer bytes"
    rowwise = {reader for _, reader in passes if reader.placement is not ON_CLIENT}
    if not rowwise.isdisjoint(walk([last for last, _ in passes])):
        return "it is smaller than its operands, and read beside its own reductions"
    return ""
