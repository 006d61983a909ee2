"""Measures how fast a back end copies, on values that can be checked wherever they arrive."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mgdense.backends.base import Backend, Block, as_numpy
from mgdense.expr.dtypes import HostArray
from mgdense.expr.work import Upload

WORD = 8
_SLAB = 1 << 19
_MIXER = np.int64(0x5851F42D4C957F2D)  # odd, so no two words are equal, and no compressor gains


class Copies(NamedTuple):
    """Bytes a second, each byte counted once. The CPU has no host apart from itself."""

    intact: bool
    within: float
    to_host: float | None = None
    from_host: float | None = None


def pattern(start: int, stop: int, seed: int) -> HostArray:
    words = np.arange(start + (seed << 32), stop + (seed << 32), dtype=np.int64)
    words *= _MIXER
    return words


def patterned_block(backend: Backend, nbytes: int, seed: int) -> Block:
    host = pattern(0, nbytes // WORD, seed)
    with backend.active():
        return backend.run(Upload("C"), [host])


def holds_pattern(block: Block, nbytes: int, seed: int) -> bool:
    count = nbytes // WORD
    return block.shape == (count,) and all(
        np.array_equal(as_numpy(block[at : at + _SLAB]), pattern(at, min(at + _SLAB, count), seed))
        for at in range(0, count, _SLAB)
    )


def best_rate(nbytes: int, copy: Callable[[], object]) -> float:
    return nbytes / min(timeit.repeat(copy, number=1, repeat=3))


def copies_on_host(nbytes: int) -> Copies:
    source = pattern(0, nbytes // WORD, 0)
    target = np.zeros_like(source)
    rate = best_rate(nbytes, lambda: np.copyto(target, source))
    return Copies(holds_pattern(target, nbytes, 0), rate)
