"""Reads a block's pieces in several threads, since the formats' libraries release the GIL."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from mgdense.expr import work
from mgdense.layout import Box, part_of

PIECE_BYTES = 16 << 20
_MOST_THREADS = 16


def reader_count(threads: int | None) -> int:
    return threads or min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def read_pieces(spec: work.Load, threads: int | None, read: Callable[[Box, Box], None]) -> None:
    """Calls `read` with each piece's box in the file and its positions in the block."""
    pieces = (
        spec.source.pieces(spec.box, PIECE_BYTES // spec.dtype.itemsize) if all(spec.box) else []
    )
    boxes = [part_of(spec.box, piece) for piece in pieces]
    with spec.source.reading(spec.box):
        if min(len(pieces), count := reader_count(threads)) < 2:
            list(map(read, boxes, pieces))
            return
        with ThreadPoolExecutor(count, "mgdense-read") as pool:
            list(pool.map(read, boxes, pieces))
