"""Launches counts by bin. Integer additions commute, so atomics change no result."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.backends.base import Block
from mgdense.backends.block_primitives.line_kernels import Digit
from mgdense.backends.cuda.binding import Bound, Space
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import THREADS, Kernel, ceil_div
from mgdense.backends.cuda.ordering.ordering_codegen import COUNTERS, constants, counting
from mgdense.expr.formula import Fused
from mgdense.layout import power_at_least, power_at_most

_BLOCKS_PER_MULTIPROCESSOR = 16
_LEAST_SEGMENT, _MOST_SEGMENT = 16 * THREADS, 1 << 31  # the counters have 32 bits
_SECTOR = 8  # 4-byte values in the least that memory delivers


def count(
    gpu: Gpu,
    values: Fused,
    inputs: Sequence[Block],
    axis: int | None,
    binner: str,
    table: Block | None,
    counts: Block,
    shift: int = 0,
    skipped: int = 0,
) -> None:
    """Adds to `counts`, which has a row for each line. `binner` names a struct of `bins.cuh`."""
    space, (lines, bins) = Space(values.shape, "C", packs=False), counts.shape
    slots = min(32, power_at_most(COUNTERS // bins))
    together = 1 if axis != 0 else min(power_at_least(lines), slots or _SECTOR)
    groups, length = ceil_div(lines, together), space.size // lines
    wanted = ceil_div(gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, groups)
    segment = min(ceil_div(length, wanted * _LEAST_SEGMENT) * _LEAST_SEGMENT, _MOST_SEGMENT)
    segments, bound = ceil_div(length, segment), Bound(values, inputs, space)
    kernel = bound.kernel(
        "count_bins",
        constants(axis, LINES=together, SLOTS=slots, COUNTERS=COUNTERS),
        counting(counts.dtype),
        f"typedef {'int' if slots else 'i64'} Bin;\n#define BINNER {binner}",
    )
    entries = {"entries": table, "length": 0 if table is None else table.shape[-1]}
    fields = bound.fields | {"table": entries | {"shift": shift, "skipped": skipped}, "bins": bins}
    gpu.launch(
        kernel, groups * segments, **fields, segments=segments, segment=segment, counts=counts
    )


def choose(gpu: Gpu, digit: Digit, counts: Block, lows: Block, ranks: Block) -> tuple[Block, Block]:
    next_lows, next_ranks = gpu.empty(ranks.shape, ranks.dtype), gpu.empty(ranks.shape, ranks.dtype)
    kernel = Kernel("choose_digits", definitions=(counting(counts.dtype),))
    fields = {"items": ranks.size, "windows": lows.shape[1], "width": ranks.shape[1]}
    fields |= {"gap": digit.gap, "length": digit.length, "counts": counts}
    fields |= {"lows": lows, "ranks": ranks, "next_lows": next_lows, "next_ranks": next_ranks}
    gpu.launch(kernel, ceil_div(ranks.size * 32, THREADS), **fields)
    return next_lows, next_ranks
