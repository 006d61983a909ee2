"""The constants of the kernels that screen pairs of rows, and check the candidates."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from mgdense.backends.cuda.jit.codegen import THREADS, Kernel
from mgdense.expr.distances import Metric
from mgdense.expr.dtypes import FLOAT32, FLOAT64, TYPES, DType

TILE, RUN = 128, 64
PACKED_TILE_BYTES = 2 * TILE * RUN
_METRICS = ("euclidean", "cosine", "inner")
_BARRIER_BYTES = 64


class PointTypes(NamedTuple):
    """All that a search's kernels depend on. A grain is how many elements load together."""

    metric: Metric
    row_type: DType
    row_grain: int
    query_type: DType
    query_grain: int

    @property
    def wide(self) -> DType:
        """The type in which rows are centred."""
        is_single = self.metric != "cosine" and FLOAT64 not in (self.row_type, self.query_type)
        return FLOAT32 if is_single else FLOAT64

    @cache  # noqa: B019 (there are few of them)
    def kernel(self, template: str, threads: int = THREADS, **constants: int) -> Kernel:
        constants |= {
            "METRIC": _METRICS.index(self.metric),
            "ROW_GRAIN": self.row_grain,
            "QUERY_GRAIN": self.query_grain,
        }
        types = {"RowElement": self.row_type, "QueryElement": self.query_type, "Wide": self.wide}
        definitions = (
            *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
            *(f"typedef {TYPES[dtype].c_name} {name};" for name, dtype in types.items()),
        )
        return Kernel(template, definitions=definitions, threads=threads)


def query_tiles(wgmma: bool) -> int:
    """How many tiles of queries `screen_many` takes together."""
    return 2 if wgmma else 1


@cache
def screen_kernel(nearest: bool, wgmma: bool) -> Kernel:
    """It reads only packed tiles, so one serves every metric and type."""
    stages = (4 if wgmma else 3) * (query_tiles(wgmma) + 1) * PACKED_TILE_BYTES
    kernel = PointTypes("euclidean", FLOAT32, 1, FLOAT32, 1).kernel(
        "screen_many", 2 * THREADS, NEAREST=nearest
    )
    return kernel._replace(shared_bytes=stages + _BARRIER_BYTES, specific=wgmma)
