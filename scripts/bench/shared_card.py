"""Several workers that share one GPU, beside one embedded context and beside `dask.array`.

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
from scripts.bench.gemm import side, square_product
from scripts.bench.timing import agree, heading, milliseconds, row, verdict

WORKERS = 4
TF32_BARS = {2: 2, 8: 4}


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


def ours(client: Client, size: int) -> tuple[float, float]:
    with mg.Context(client, precision="highest") as ctx:  # the same arithmetic as the peer's
        a, b = (ctx.random((size, size), seed=seed, dtype=np.float32).persist() for seed in (1, 2))
        expected = a[:: size // 8].compute().astype(np.float64) @ b[:, -64:].compute()
        agree("gemm", (a @ b)[:: size // 8, -64:], expected)
        return measured(client, lambda: (a @ b).persist())


def theirs(client: Client, size: int, grid: tuple[int, int]) -> tuple[float, float]:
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

    return measured(client, product)


def against_dask(size: int) -> None:
    with mg.Context.local(WORKERS, device="cuda") as ctx, Client(ctx.client.cluster) as client:
        client.run(_start_counting)
        print(f"Over {client.scheduler.address.partition(':')[0].upper()}.\n")
        heading("Library", "Blocks", "ms", "Peak GB on a worker, beyond A and B")
        row("mgdense", f"{WORKERS} x 1", *(own := ours(client, size)))
        found = []
        for grid in ((WORKERS, 1), (2, 2), (WORKERS, WORKERS)):
            found.append(theirs(client, size, grid))
            row("`dask.array`", f"{grid[0]} x {grid[1]}", *found[-1])
    time_share, memory_share = np.divide(own, min(found))
    bars = f"bars {verdict(time_share, 0.85)}, {verdict(memory_share, 1)}"
    print(
        f"\nOf its best, {time_share:.2f} of the time and {memory_share:.2f} of the memory: {bars}."
    )


def movements(ctx: mg.Context, size: int, rows: int) -> None:
    def chain() -> mg.Array:
        link = v
        for _ in range(20):
            link = (link + 1).persist()
        return link

    v = ctx.zeros(8000).persist()
    x = ctx.random((rows // 2, 256), seed=0, dtype=np.float32).persist()
    square = ctx.random((size, size), seed=1, dtype=np.float32).persist()
    order = ctx.permutation(len(x), seed=0)[::99_999].compute()
    agree("chain", chain().mean(), 20, 0)
    agree("shuffle", mg.shuffle(x, seed=0).persist()[::99_999], x[order], 0)
    agree("repartition", square.repartition("cols").persist()[::999], square[::999], 0)
    for label, call, bar in (
        ("20 dependent `persist()` of a vector", chain, 80),
        (f"`mg.shuffle` of {x.nbytes / 1e9:.1f} GB", lambda: mg.shuffle(x, seed=0).persist(), 200),
        (f"Rows to columns, {size:,} squared", lambda: square.repartition("cols").persist(), 50),
    ):
        row(label, "8", taken := milliseconds(call, 21, 2.0), None, verdict(taken, bar))


def run(args: argparse.Namespace) -> None:
    size, label = side(args), f"{side(args):,} cubed"
    heading("Work", "Workers", "ms", "Times embedded", "Bar")
    with mg.Context(device="cuda") as ctx:
        embedded = {x: square_product(ctx, size, "float32", x) for x in ("auto", "tf32")}
    for precision, taken in embedded.items():
        row(f"{label}, `{precision}`", "Embedded", taken, None, None)
    for count, bar in TF32_BARS.items():
        with mg.Context.local(count, device="cuda") as ctx:
            for precision, alone in embedded.items():
                times = (taken := square_product(ctx, size, "float32", precision)) / alone
                row(f"{label}, `{precision}`", str(count), taken, times, verdict(times, bar))
            if count == 8:
                movements(ctx, size, args.rows)
    print()
    if not args.no_dask:
        against_dask(size)
