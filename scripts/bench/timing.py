"""Timing and tables."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def milliseconds(call: Callable[[], Any], repeats: int = 15, patience: float = 1.0) -> float:
    """The median wall time of `call`, which must wait for its own result, after one warm-up."""
    call()
    return 1e3 * statistics.median(seconds_of(call, repeats, patience, least=3))


def seconds_of(call: Callable[[], Any], repeats: int, patience: float, least: int) -> list[float]:
    """The wall times of up to `repeats` calls, or as few as `least` if they outlast `patience`."""
    times: list[float] = []
    while len(times) < repeats and (len(times) < least or sum(times) < patience):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def in_turns(*calls: Callable[[], Any]) -> list[float]:
    """Each call's milliseconds over several turns, so that drifting clocks touch all alike."""
    turns = [[milliseconds(call, 7) for call in calls] for _ in range(7)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def finished(result: Any) -> Any:
    """Waits for a peer's kernels, which all run on the default stream."""
    import cupy as cp

    cp.cuda.Stream.null.synchronize()
    return result


def copy_rate() -> float:
    """Bytes read plus written each millisecond by a device-to-device copy."""
    import cupy as cp

    source = cp.random.default_rng(0).random(1 << 30, np.float32)
    target = cp.empty_like(source)
    taken = milliseconds(lambda: finished(target.data.copy_from_device(source.data, source.nbytes)))
    rate = 2 * source.nbytes / taken
    source = target = None
    cp.get_default_memory_pool().free_all_blocks()
    print(f"A device copy moves {rate / 1e9:.2f} TB/s.\n")
    return rate


def agree(what: str, found: Any, expected: Any, tolerance: float = 1e-5) -> None:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        raise SystemExit(f"{what} is wrong: shape {found.shape}, not {expected.shape}")
    error = np.linalg.norm(found - expected)
    if not error <= tolerance * np.linalg.norm(expected):
        raise SystemExit(f"{what} is wrong: off by {error:g} of {np.linalg.norm(expected):g}")


def verdict(ratio: float, bar: float, *, at_least: bool = False) -> str:
    if np.isnan(ratio):
        return "-"
    met = ratio >= bar if at_least else ratio <= bar
    return f"{bar:g} {'met' if met else 'MISSED'}"


def heading(*names: str) -> None:
    row(*names)
    print("|" + "---|" * len(names))


def row(*cells: str | float | None) -> None:
    texts: Sequence[str] = [
        "-" if cell is None else cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells
    ]
    print("| " + " | ".join(texts) + " |", flush=True)
