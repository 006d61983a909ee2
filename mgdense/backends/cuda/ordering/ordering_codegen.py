"""The constants of the kernels that work along lines."""

from __future__ import annotations

from mgdense.backends.block_primitives.line_kernels import Combine
from mgdense.expr.dtypes import TYPES, DType

COUNTERS = 12_288  # 48 KiB, which any card gives a thread block


def constants(axis: int | None, **others: int) -> str:
    values = {"AXIS": -1 if axis is None else axis, **others}
    return f"constexpr int {', '.join(f'{name} = {value:d}' for name, value in values.items())};"


def combining(combine: Combine, total: DType) -> str:
    return f"typedef {TYPES[total].c_name} Total;\n#define COMBINE mg_{combine}<Total>"


def counting(dtype: DType) -> str:
    """Atomic additions are unsigned."""
    return f"typedef Bits<{TYPES[dtype].c_name}> Count;"
