"""What a block primitive is. `backends/block_primitives/` defines them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from mgdense.expr.dtypes import DType
from mgdense.expr.formula import Fused
from mgdense.expr.work.base import Frozen, Inputs, ResultType, Work
from mgdense.layout import Region, Shape


class BlockPrimitive(Frozen):
    """Orders, counts, scans or searches one block, with any elementwise work fused in.

    It reads one matrix and some small arrays, its *tables*. A *line* is a row or a column, and
    `axis` runs along the lines. Results keep the matrix's orientation, but partial ones are flat.
    """

    run: ClassVar[Callable[..., Any]]
    """A method that takes the block as `BlockTiles`, and then the tables."""

    def temporary_bytes(self, work: RunPrimitive) -> int:
        return 0


class RunPrimitive(Work):
    """A primitive on the block at `region`. Gives an array of `shape` for each type, in C order."""

    primitive: BlockPrimitive
    values: Fused
    tables: tuple[Fused, ...]
    region: Region
    shape: Shape
    dtypes: tuple[DType, ...]

    def result(self, inputs: Inputs) -> ResultType:
        shape = (len(self.dtypes), *self.shape) if self.dtypes[1:] else self.shape
        return shape, self.dtypes[-1], "C"

    @property
    def formulas(self) -> Sequence[Fused]:
        return self.values, *self.tables

    @property
    def is_block_sized(self) -> bool:
        return self.shape == self.values.shape

    def temporary_bytes(self, nbytes: int) -> int:
        return self.primitive.temporary_bytes(self)

    def run(self, backend: Any, inputs: Inputs) -> Any:
        return backend.run_primitive(self, inputs)
