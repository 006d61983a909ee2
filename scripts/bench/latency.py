"""The direct route on CPU workers, and where a small call's time goes."""

from __future__ import annotations

import argparse
import gc
import time
from typing import Any

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, wait

import mgdense as mg
from scripts.bench.core import logistic
from scripts.bench.dask_peer import renamed
from scripts.bench.timing import agree, heading, milliseconds, row, verdict


def compared(label: str, ours: float, theirs: float, bar: float) -> None:
    row(label, ours, theirs, theirs / ours, verdict(theirs / ours, bar, at_least=True))


def tiny() -> None:
    with mg.Context.local(8, device="cpu") as ctx:
        x, client = ctx.ones(800).persist(), ctx.client
        workers = list(client.scheduler_info(n_workers=-1)["workers"])
        agree("sum", float(x.sum()), 800, 0)

        def empty_tasks() -> None:
            client.gather([client.submit(int, workers=[worker], pure=False) for worker in workers])

        ours = milliseconds(lambda: float(x.sum()), 200)
        compared(
            "A tiny sum on 8 workers; an empty task on each", ours, milliseconds(empty_tasks), 7
        )


def medium() -> None:
    a, w = np.random.default_rng(0).standard_normal((200_000, 50)), np.full(50, 0.01)
    labels = (a[:, 0] > 0).astype(float)
    with mg.Context.local(2, device="cpu", threads=1) as ctx, Client(ctx.client.cluster) as client:
        x, y = ctx.asarray(a), ctx.asarray(labels)
        agree("nrm2", float(mg.nrm2(x)), np.linalg.norm(a))
        agree("gradient", logistic(x, y, w)[1], a.T @ (1 / (1 + np.exp(-a @ w - 0.5)) - labels))
        theirs = [dask_times(client, len(a), count, w) for count in (2, 4)]
        norm, gradient = np.min(theirs, axis=0)
        compared(
            "`nrm2` on 2 workers; `dask.array`",
            milliseconds(lambda: float(mg.nrm2(x)), 31),
            norm,
            3,
        )
        compared(
            "Logistic gradient; `dask.array`",
            milliseconds(lambda: logistic(x, y, w), 31),
            gradient,
            3,
        )


def dask_times(client: Client, rows: int, count: int, w: Any) -> list[float]:
    x = da.random.default_rng(0).standard_normal((rows, len(w)), chunks=(rows // count, -1))
    x, y = client.persist([x, (x[:, 0] > 0).astype(float)])
    wait([x, y])

    def gradient() -> Any:
        z = renamed(x) @ w + 0.5
        return dask.compute((da.logaddexp(0, z) - y * z).sum(), x.T @ (1 / (1 + da.exp(-z)) - y))

    return [milliseconds(lambda: da.linalg.norm(renamed(x)).compute()), milliseconds(gradient)]


def breakdown() -> None:
    """Each line adds one layer to the line before."""
    heading("A tiny sum on one GPU", "ms")
    with mg.Context(device="cuda") as ctx:
        x = ctx.ones(1000).persist()
        row("Building the expression", milliseconds(x.sum, 500))
        row(
            "Embedded: and finding its plan, launching, waiting",
            milliseconds(lambda: float(x.sum()), 500),
        )
    with mg.Context.local(1, device="cuda", rmm_pool_size="1GiB") as ctx:
        x, client = ctx.ones(1000).persist(), ctx.client
        (address,) = client.scheduler_info()["workers"]
        row("Through a worker: and a round trip", milliseconds(lambda: float(x.sum()), 500))
        row(
            "For comparison, an empty call over Dask's comms",
            milliseconds(lambda: client.sync(client.rpc(address).identity), 500),
        )
        row("An empty task", milliseconds(lambda: client.submit(int, pure=False).result(), 50))


def _resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def loop() -> None:
    """The scheduler shares the client's process."""
    heading("Descent, at step", "ms a step", "Client and scheduler, MB", "Worker, MB", "GPU, MB")
    with mg.Context.local(1, device="cuda", rmm_pool_size="1GiB") as ctx:
        x = ctx.random((200_000, 50), seed=0).persist()
        y, w, times = (x[:, 0] > 0).persist(), ctx.zeros(50), []
        for step in range(1, 2001):
            start = time.perf_counter()
            w -= 1e-6 * (x.T @ (mg.sigmoid(x @ w) - y))
            float(mg.nrm2(w))
            times.append(time.perf_counter() - start)
            if step in (100, 2000):
                held = (_resident(), *ctx.client.run(_resident).values(), ctx.workers()[0].in_use)
                row(str(step), 1e3 * np.mean(times[-72:]), *(size / 1e6 for size in held))


def run(args: argparse.Namespace) -> None:
    heading("Work; peer", "mgdense, ms", "Peer, ms", "Times faster", "Bar")
    tiny()
    medium()
    print()
    breakdown()
    print()
    loop()
