"""Random values as a pure function of a position and two keys. `math.cuh` has the same steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.expr.dtypes import HostArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LEAST_BITS, _LEAST_ROUNDS, _MIXED_BITS = 4, 6, 24


def keys(seed: int) -> tuple[np.int64, np.int64]:
    first, second = np.random.SeedSequence(seed).generate_state(2, np.uint64).view(np.int64)
    return first, second


def _mix(bits: Any) -> Any:
    """SplitMix64's finalizer."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _bits(position: HostArray, first: HostArray, second: HostArray) -> Any:
    # The second round keeps two seeds from giving shifted copies of one sequence.
    counter = position.astype(np.uint64) * _GOLDEN + first.astype(np.uint64)
    return _mix(_mix(counter) ^ second.astype(np.uint64))


def _fraction(bits: Any, precision: int) -> Any:
    return (bits >> (64 - precision)) * 2.0**-precision


def uniform(precision: int, position: HostArray, first: HostArray, second: HostArray) -> Any:
    return _fraction(_bits(position, first, second), precision)


def normal(position: HostArray, first: HostArray, second: HostArray) -> Any:
    """The Box-Muller transform."""
    bits = _bits(position, first, second)
    radius = np.sqrt(-2 * np.log(1 - _fraction(bits, 53)))
    return radius * np.cos(2 * np.pi * _fraction(_mix(bits + _GOLDEN), 53))


def permuted(position: HostArray, first: HostArray, second: HostArray, length: HostArray) -> Any:
    """A Feistel network on the next power of two, applied again until the result is in range."""
    count = int(length.flat[0])
    bits = max((count - 1).bit_length(), _LEAST_BITS)
    low, high = bits // 2, bits - bits // 2
    # Narrow halves mix slowly.
    rounds = 2 * max(_LEAST_ROUNDS // 2, -(-_MIXED_BITS // low))
    round_keys = _bits(np.arange(rounds), first.flat[:1], second.flat[:1])
    values = position.astype(np.uint64, order="C")
    flat = values.reshape(-1)
    pending = np.flatnonzero(flat < count)
    while pending.size:
        left, right = flat[pending] >> low, flat[pending] & (1 << low) - 1
        for even, odd in zip(round_keys[::2], round_keys[1::2], strict=True):
            left = left + _mix(right + even) & (1 << high) - 1
            right = right + _mix(left + odd) & (1 << low) - 1
        flat[pending] = walked = left << low | right
        pending = pending[walked >= count]
    return values
