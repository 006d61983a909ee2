"""Work that moves a block between NumPy, a back end's memory and files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr.dtypes import INT64, DType
from mgdense.expr.files import Sink, Source
from mgdense.expr.formula import Fused
from mgdense.expr.work.base import Inputs, ResultType, Work
from mgdense.layout import Order, Region, Shape, part_of, region_shape

MemorySpace = Literal["gpu", "host"]


class Fetch(Work):
    """A new NumPy array."""

    values: Fused
    order: Order
    is_new, wants_gpu_inputs, can_stay_on_gpu = True, False, True

    def result(self, inputs: Inputs) -> ResultType:
        return self.values.shape, self.values.dtype, self.order


class Upload(Work):
    """A copy of a NumPy input, in the back end's memory."""

    order: Order
    is_new = True


class ImportChunk(Work):
    """A copy of a Dask array's chunk, which is a NumPy or CuPy array."""

    shape: Shape
    dtype: DType
    order: Order
    is_new = imports_data = True
    needs_task = "it reads a Dask array"

    def check_chunk(self, chunk: Any) -> None:
        if chunk.dtype.kind in "fV" and self.dtype.kind == "i":
            raise InvalidDataError(
                f"the Dask array's chunks hold {chunk.dtype}, not {self.dtype} values"
            )
        if (shape := np.shape(chunk)) != self.shape:
            raise ShapeError(
                f"the Dask array's chunks make shape {shape} where they declare {self.shape}"
            )


class SetMemorySpace(Work):
    """The input in a GPU's own memory or in the host's, where it then stays."""

    where: MemorySpace

    def run(self, backend: Any, inputs: Inputs) -> Any:
        """For the CPU, which has one memory space."""
        return inputs[0]

    def least_bytes(self, nbytes: int, of_inputs: Sequence[int]) -> int:
        return of_inputs[0]


class Load(Work):
    source: Source
    region: Region
    dtype: DType
    order: Order
    lasting: bool
    """Whether the block outlives the plan. If not, it may stay in the file until it is used."""
    is_new = reads_file = True

    def result(self, inputs: Inputs) -> ResultType:
        return region_shape(self.region), self.dtype, self.order

    def least_bytes(self, nbytes: int, of_inputs: Sequence[int]) -> int:
        return nbytes if self.lasting else 0


class Store(Work):
    values: Fused
    sink: Sink
    region: Region
    block: int
    beside: tuple[Fused, ...] = ()
    """More matrices of the same rows, for a table."""
    is_new, needs_task = True, "it reads or writes a file"
    shape, dtype, order = (), INT64, "C"
    wants_gpu_inputs = False

    def run(self, backend: Any, inputs: Inputs) -> None:
        members, sink = (self.values, *self.beside), self.sink

        def fetched(piece: Region) -> Any:
            if not self.beside:
                return backend.run(Fetch(self.values.part(piece), sink.order), inputs)
            parts = (x.part((piece[0], range(x.shape[1]))) for x in members)
            return [backend.run(Fetch(part, sink.order), inputs) for part in parts]

        nbytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in members)
        most = backend.tuning.slab_bytes * math.prod(self.values.shape) // max(nbytes, 1)
        cuts = sink.pieces(self.region, max(most, 1)) if all(self.region) else ()
        sink.write(self.block, ((part_of(self.region, piece), fetched(piece)) for piece in cuts))
