"""The two product operations: one that makes blocks, and one that its readers compute in tiles."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from mgdense.expr.distances import Distance
from mgdense.expr.dtypes import FLOAT64, TYPES
from mgdense.expr.formula import Precision
from mgdense.expr.nodes import ON_CLIENT, REPLICATED, SPLIT, Node
from mgdense.expr.reducers import Reduction
from mgdense.expr.window import Window
from mgdense.layout import Layout
from mgdense.plan.lower.binding import Supply
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.passes import Member, Reducing, is_tall
from mgdense.plan.place import Placer
from mgdense.plan.steps import Slot, Value
from mgdense.primitives.products import variants
from mgdense.primitives.products.blocks import Matmul, ProductSteps
from mgdense.primitives.products.choices import Choices
from mgdense.primitives.reductions import block_from_pass
from mgdense.reducers import Back, find
from mgdense.tuning import DEFAULT


class Product(Matmul, Reducing):
    scans_arguments = consumes_tiles = True

    @staticmethod
    def of(
        a: Node, b: Node, symmetric: bool, precision: Precision, distance: Distance | None = None
    ) -> Node:
        """The product in the layout that is cheapest by itself. `place` suits it to its reader."""
        large = (b if a.tuning is DEFAULT else a).tuning.large_bytes  # one may be NumPy's
        layout = variants.cheapest(a.layout, b.layout, a.dtype.itemsize, large).layout
        return Node(layout, a.dtype, Product((a, b), symmetric, precision, distance))

    def note(self) -> str | None:
        assert self.variant
        summed = ", and partial products are summed" * (len(self.variant.inner_parts) > 1)
        return f"Variant: {self.variant.stationary} stays in place{summed}"

    def place(self, placer: Placer, node: Node) -> Node:
        # The operands of distances are declared with whole rows, which no variant divides.
        a, b = (placer.as_declared(x) if self.distance else placer.placed[x] for x in self.args)
        placer.choices = placer.choices or Choices(placer)
        choices: Choices = placer.choices
        variant = choices.variant(node, self, a.layout, b.layout)
        layout, dtype = variant.layout, node.dtype
        to = REPLICATED if layout.axis is None and not variant.inner_parts else SPLIT
        operands = tuple(
            placer.move(arg, to) if moves and arg.placement in (SPLIT, REPLICATED) else arg
            for arg, moves in zip((a, b), variant.moves(a.layout, b.layout), strict=True)
        )
        op = replace(self, args=operands, variant=variant)
        if node in choices.tiled:
            tiles = Tiles(operands, False, self.precision, self.distance)
            placed = placer.add(Node(layout, dtype, tiles))
        elif len(variant.shares()) < 2:
            placed = placer.add(Node(layout, dtype, op))
        elif choices.merges_on_client(node, variant):
            # Its readers work as they would on a replicated array, so their bits stay the same.
            placed = placer.move(placer.merge(layout, dtype, op, ON_CLIENT), REPLICATED)
        else:
            placed = placer.merge(layout, dtype, op)
        if why := choices.why_stored.get(node):
            placer.notes.insert(0, (placed, f"the {node.shape} product is stored: {why}"))
        return placed

    def as_member(self, node: Node) -> Member | None:
        if self.distance or not TYPES[node.dtype].is_real:
            return None
        (a, b), member = self.args, partial(Member, is_optional=True)
        beside_rows = (node.layout.axis, node.layout.parts) == (0, a.layout.parts)
        if b.shape[1] == 1 and b.placement is ON_CLIENT and beside_rows:
            row_dot = find("row_dot", node.dtype, node.dtype)
            return member(row_dot, 0, "across", ((a, (0, 1)), (b, (1, None))), a.layout)
        if node.placement is not ON_CLIENT:
            return None
        is_transposed = (a.layout.axis, a.layout.order) == (1, "F")
        dot, a_rows = find("dot", node.dtype, node.dtype), Layout(a.shape[::-1], 0, a.layout.parts)
        if b.shape[1] == 1 and is_transposed:
            return member(dot, 0, "columns", ((a, (1, 0)), (b, (0, None))), a_rows)
        if a.shape[0] == 1:
            return member(dot, 0, "columns", ((b, (0, 1)), (a, (None, 0))), b.layout)
        # What remains is `X.T @ E` or `E.T @ X`, for a thin E.
        if not is_transposed or a.layout.parts != b.layout.parts or not is_tall(b.layout):
            return None
        thin, width = sorted(node.shape)
        if not 1 < thin <= node.tuning.thin_columns or width > node.tuning.thin_width:
            return None
        if b.shape[1] <= a.shape[0]:
            back = Reduction(Back(FLOAT64, width), 0, node.dtype)
            return member(back, 0, "back", ((b, (0, 1)),), b.layout, (a, False))
        back = Reduction(Back(FLOAT64, width), 1, node.dtype)
        return member(back, 0, "back", ((a, (1, 0)),), a_rows, (b, True))

    def is_thin_product(self, node: Node, frame: Layout) -> bool:
        a, b = self.args
        if self.distance or node.layout is not frame or b.placement is not ON_CLIENT:
            return False
        return is_tall(a.layout) and a.layout.parts == frame.parts

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        if node in lowering.fusion.passes.of:
            return block_from_pass(lowering, node, index)
        steps = lowering.once(("product", node), partial(ProductSteps, lowering, node, self))
        if self.symmetric and node.layout.n_blocks > 1:
            return steps.from_triangle(index)
        return steps.region(node.layout.region(index), index)


class Tiles(Matmul):
    """A product that is never stored: each reader makes the part that it needs."""

    is_blockwise, makes_tiles = False, True

    def supply(self, lowering: Lowering, node: Node, window: Window, slot: Slot) -> Supply:
        """For a reader whose kernel cannot make tiles, a step of its own makes the region."""
        assert slot is not None
        make = partial(ProductSteps(lowering, node, self).region, region := window.region(), slot)
        return lowering.once(("tiles", node, region, slot), make), window.within_region()
