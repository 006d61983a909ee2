"""Decides which products are made tile by tile inside their readers, and never stored."""

from __future__ import annotations

from typing import NamedTuple

from mgdense.expr.nodes import ON_CLIENT, SPLIT, Node, walk
from mgdense.expr.operations import View
from mgdense.plan.graph import Graph
from mgdense.primitives.indexing import Lookup
from mgdense.primitives.products.blocks import Matmul
from mgdense.primitives.products.variants import by_result, cheapest
from mgdense.primitives.reductions import Reduce

_SLICE = 8
"""A view of one part in this many, or less, is multiplied by itself."""

Readers = dict[Node, list[Node]]


class _Ends(NamedTuple):
    """Where the fusion of a product ends."""

    readers: list[tuple[Node, Node]]
    """Each last node that fuses, with what reads it."""
    sliced: bool
    is_root: bool


def tiled_products(graph: Graph, readers: Readers) -> tuple[set[Node], dict[Node, str]]:
    """The products to tile, and for each other one that a pass reads, why it is stored."""
    tiled, stored = set[Node](), dict[Node, str]()
    for node in reversed(graph.nodes):
        is_large = node.placement is SPLIT and min(node.shape) > 1
        if isinstance(op := node.op, Matmul) and is_large and op.args[0].size:
            ends = _ends(node, graph.roots, readers)
            passes = [_consumes(x, node) and x not in tiled for _, x in ends.readers]
            if any(passes) and (ends.is_root or not all(passes)):
                stored[node] = "its values are wanted too"
            elif any(passes) or (ends.sliced and not (passes or ends.is_root)):
                if reason := _obstacle(node, op, ends.readers):
                    stored[node] = reason
                else:
                    tiled.add(node)
    return tiled, stored


def _consumes(reader: Node, product: Node) -> bool:
    """Whether the reader takes tiles. Each block of a long lookup would make every tile again."""
    is_short = type(reader.op) is Lookup and _SLICE * reader.size <= product.size
    return is_short or reader.op.consumes_tiles


def _ends(product: Node, roots: list[Node], readers: Readers) -> _Ends:
    seen, stack, found, sliced = {product}, [product], [], False
    while stack:
        for reader in readers.get(node := stack.pop(), ()):
            op = reader.op
            if type(op) is View and _SLICE * reader.size <= product.size > _operands_size(product):
                sliced = True
            elif op.is_blockwise:
                found.append((node, reader))
            elif reader not in seen:
                seen.add(reader)
                stack.append(reader)
    return _Ends(found, sliced, not seen.isdisjoint(roots))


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
    moved = by_result("C", a.layout, b.layout, product.layout).moved * itemsize
    if moved > 2 * cheapest(a.layout, b.layout, itemsize, product.tuning.large_bytes).moved:
        return "summing partial products moves fewer bytes"
    rowwise = {reader for _, reader in passes if reader.placement is not ON_CLIENT}
    if not rowwise.isdisjoint(walk([last for last, _ in passes])):
        return "it is smaller than its operands, and read beside its own reductions"
    return ""
