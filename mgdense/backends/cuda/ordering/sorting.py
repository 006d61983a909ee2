"""CuPy's sorts, which are stable. It sorts a vector by radix, and a matrix by slower merges."""

from __future__ import annotations

from mgdense.backends.base import Block
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.elementwise import maps
from mgdense.backends.cuda.ordering.runs import Tile
from mgdense.expr.dtypes import INT64, TYPES
from mgdense.expr.keys import POSITIVE_NAN
from mgdense.layout import whole


def sort(gpu: Gpu, tile: Tile, axis: int) -> Block:
    values = tile.values if axis else tile.values.T
    if TYPES[values.dtype].is_real:  # radix goes by the bits, and would put a negative NaN first
        values = values.then(POSITIVE_NAN, values.dtype)
    rows = gpu.empty(values.shape, values.dtype)
    maps.evaluate_into(gpu, rows, whole(rows.shape), values, tile.inputs, "C")
    for lines in rows if _are_sorted_alone(gpu, rows) else [rows]:
        lines.sort()
    return rows if axis else rows.T


def argsort(gpu: Gpu, keys: Tile, axis: int) -> Block:
    rows = maps.contiguous(gpu, keys.values if axis else keys.values.T, keys.inputs, "C")
    if len(rows) == 1:
        order = rows[0].argsort()[None]
    elif _are_sorted_alone(gpu, rows):
        order = gpu.empty(rows.shape, INT64)
        for number, line in enumerate(rows):
            order[number] = line.argsort()
    else:
        order = rows.argsort()
    return order if axis else order.T


def _are_sorted_alone(gpu: Gpu, rows: Block) -> bool:
    return len(rows) == 1 or rows.shape[1] >= gpu.tuning.radix_length
