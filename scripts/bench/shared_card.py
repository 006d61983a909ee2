"""A large product on four workers that share one GPU, beside `dask.array` on the same cluster.

This shows overhead and memory. It says nothing about scaling over several GPUs.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import cupy as cp
import dask.array as da
import numpy as np
from distributed import Client, wait

import mgdense as mg
from scripts.bench.dask_peer import normal, renamed
from scripts.bench.gemm import side
from scripts.bench.timing import agree, heading, milliseconds, row

WORKERS = 4


def _mark() -> int:
    """The worker's peak bytes since the last mark."""
    import rmm.statistics

    peak = rmm.statistics.pop_statistics().peak_bytes
    rmm.statistics.push_statistics()
    return peak


def _start_counting() -> None:
    import rmm.statistics

    rmm.statistics.enable_statistics()
    rmm.statistics.push_statistics()


def measured(client: Client, call: Callable[[], Any]) -> tuple[float, float]:
    """Milliseconds, and the most gigabytes that one worker holds beyond the operands."""
    taken = milliseconds(call, 5, 2.0)
    peaks = []
    for _ in range(5):  # where Dask places tasks, the peak varies from call to call
        time.sleep(0.3)  # for the last result to be released
        client.run(_mark)
        call()
        peaks += client.run(_mark).values()
    return taken, max(peaks) / 1e9


def ours(client: Client, size: int) -> None:
    with mg.Context(client) as ctx:
        a, b = (ctx.random((size, size), seed=seed, dtype=np.float32).persist() for seed in (1, 2))
        expected = a[:: size // 8].compute().astype(np.float64) @ b[:, -64:].compute()
        agree("gemm", (a @ b)[:: size // 8, -64:], expected)
        row("mgdense", f"{WORKERS} x 1", *measured(client, lambda: (a @ b).persist()))


def theirs(client: Client, size: int, grid: tuple[int, int]) -> None:
    chunks = da.core.normalize_chunks((size // grid[0], size // grid[1]), (size, size))
    meta = cp.empty((0, 0), np.float32)
    a, b = client.persist(
        [da.map_blocks(normal, seed=seed, chunks=chunks, meta=meta) for seed in (1, 2)]
    )
    wait([a, b])

    def product() -> None:
        result = client.persist(renamed(a) @ b)
        wait(result)
        for future in client.futures_of(result):
            if future.status == "error":
                future.result()
        client.run(cp.cuda.runtime.deviceSynchronize)

    row("`dask.array`", f"{grid[0]} x {grid[1]}", *measured(client, product))


def run(args: argparse.Namespace) -> None:
    with mg.Context.local(WORKERS, device="cuda") as ctx, Client(ctx.client.cluster) as client:
        client.run(_start_counting)
        print(f"Over {client.scheduler.address.partition(':')[0].upper()}.\n")
        heading("Library", "Blocks", "ms", "Peak GB on a worker, beyond A and B")
        ours(client, side(args))
        for grid in ((WORKERS, 1), (2, 2), (WORKERS, WORKERS)):
            theirs(client, side(args), grid)
