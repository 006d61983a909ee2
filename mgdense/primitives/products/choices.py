"""The choices for each product that depend on the rest of the expression."""

from __future__ import annotations

from mgdense.expr.nodes import ON_CLIENT, REPLICATED, SPLIT, Node
from mgdense.expr.operations import Apply, Exchange
from mgdense.layout import Layout
from mgdense.plan.passes import Reducing
from mgdense.plan.place import Placer
from mgdense.primitives.products import variants
from mgdense.primitives.products.blocks import Matmul
from mgdense.primitives.products.tiling import tiled_products
from mgdense.primitives.reductions import Reduce
from mgdense.primitives.sources import Read


class Choices:
    def __init__(self, placer: Placer) -> None:
        graph, self._panel_bytes = placer.graph, placer.limits.panel_bytes
        self._roots, self._readers = graph.roots, graph.readers()
        self.tiled, self.why_stored = tiled_products(graph, self._readers)
        self._from_files: set[Node] = set()
        for node in graph.nodes:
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
