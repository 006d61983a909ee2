"""The block that a primitive runs on, cut into tiles along its lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from mgdense.backends.block_primitives.line_kernels import Tile
from mgdense.backends.space import addressing
from mgdense.backends.tiling import tile_size, with_products
from mgdense.expr.dtypes import INT64
from mgdense.expr.formula import Fused, Ramp
from mgdense.expr.work import Assemble, RunPrimitive, Select
from mgdense.layout import Region, as_index, replaced, spans

_LEAST_ROWS = 64  # so that a tile of a wide matrix outweighs what is kept for each column


def run_primitive(backend: Any, work: RunPrimitive, inputs: Sequence[Any]) -> Any:
    inputs = backend.resident(inputs)
    with backend.library() as xp:
        block = BlockTiles(backend, xp, work, inputs)
        return work.primitive.run(block, *(block.evaluated(x, inputs) for x in work.tables))


class BlockTiles:
    def __init__(self, backend: Any, xp: Any, work: RunPrimitive, inputs: Sequence[Any]) -> None:
        self.backend, self.xp, self.work, self.inputs = backend, xp, work, inputs
        self.tile_type: type[Tile] = backend.tile_type
        self.shape = work.values.shape

    @property
    def is_in_place(self) -> bool:
        """Whether `stored` gives whole rows with no copy."""
        if (read := self.work.values.plain) is None:
            return False
        block = self.inputs[read.input]
        if not isinstance(block, self.xp.ndarray):
            return False
        return addressing(read, block, 2)[1] == (self.shape[1], 1)

    def evaluated(self, values: Fused, inputs: Sequence[Any]) -> Any:
        """The result may be a view of an input, and so must not be changed."""
        return self.backend.run(Assemble.of(values, "C", in_transit=True), inputs)

    def stored(self, region: Region) -> Any:
        return self.evaluated(*self._part(region))

    def tile(self, region: Region) -> Tile:
        return self.tile_type(self.backend, *self._part(region))

    def _part(self, region: Region) -> tuple[Fused, Sequence[Any]]:
        part = self.work.values.part(region)
        (values,), inputs = with_products(self.backend, [part], self.inputs, "C")
        return values, inputs

    def flagged(self, flags: Any) -> Any:
        """A vector's true positions. The sanitizer finds a race in CuPy's own `nonzero`."""
        read = Fused.reading(0, flags.shape, flags.dtype)
        formula = Fused.reading(0, flags.shape, INT64).formula
        positions = Fused(formula, (Ramp(0, (1,)),), flags.shape)
        return self.backend.run(Select(read, positions), [flags])

    def strips(self, axis: int, least: int = 1, gain: int = 1) -> Iterator[Iterator[Region]]:
        """The tiles of some lines at a time. All but a line's last are at least `least` long.

        A kernel that streams reads `gain` elements for each one of scratch that it takes.
        """
        if not all(self.shape):
            return
        most = self.tile_type.scratch * (gain if self.tile_type.streams else 1)
        if self.work.values.products:
            most = min(most, tile_size(self.work.values))
        length, count = self.shape[axis], self.shape[1 - axis]
        lines = min(count, max(1, most // min(length, max(least, most if axis else _LEAST_ROWS))))
        for strip in spans(count, lines):
            along, beside = spans(length, max(least, most // lines)), repeat(strip)
            yield zip(beside, along, strict=False) if axis else zip(along, beside, strict=False)

    def tiles(self, axis: int, least: int = 1, gain: int = 1) -> Iterator[Region]:
        return chain.from_iterable(self.strips(axis, least, gain))

    def put(self, out: Any, region: Region, values: Any, result: int = 0) -> Any:
        """Writes a region of `out`, which is allocated if `None`. A whole result is not copied."""
        dtype, shape = self.work.dtypes[result], self.work.shape
        if values.shape == shape:
            return self.xp.ascontiguousarray(values, dtype)
        out = self.xp.empty(shape, dtype) if out is None else out
        out[as_index(region)] = values
        return out

    def by_lines(self, axis: int, make: Callable[[Region], Any], gain: int = 1) -> Any:
        """A result made from whole lines, and laid out like them."""
        out, everything = None, range(self.work.shape[axis])
        for region in self.tiles(axis, self.shape[axis], gain):
            out = self.put(out, replaced(region, axis, everything), make(region))
        return out
