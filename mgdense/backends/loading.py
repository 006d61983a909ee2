"""Reads a block's pieces in several threads, since the formats' libraries release the GIL."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor, wait

from mgdense.expr.work import Load
from mgdense.layout import Region, part_of

_MOST_THREADS = 16


def reader_count(threads: int | None) -> int:
    return threads or min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def readers(threads: int | None) -> Executor:
    return ThreadPoolExecutor(reader_count(threads), "mgdense-read")


def read_pieces(
    work: Load, pool: Executor, piece_bytes: int, read: Callable[[Region, Region], None]
) -> None:
    """Calls `read` with each piece's region in the file and its positions in the block."""
    most = piece_bytes // work.dtype.itemsize
    pieces = work.source.pieces(work.region, most) if all(work.region) else []
    regions = [part_of(work.region, piece) for piece in pieces]
    with work.source.reading(work.region):
        if len(pieces) < 2:
            list(map(read, regions, pieces))
            return
        futures = [pool.submit(read, *piece) for piece in zip(regions, pieces, strict=True)]
        try:
            for future in futures:
                future.result()
        finally:  # the block must outlive what still writes to it
            wait([future for future in futures if not future.cancel()])
