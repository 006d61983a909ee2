"""The core table's work in `dask.array` over CuPy, on a `LocalCUDACluster` of one worker."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

import cupy as cp
import dask
import dask.array as da
import numpy as np
from dask.graph_manipulation import clone
from distributed import Client, wait

import mgdense as mg
from scripts.bench.timing import milliseconds

CHUNK_COUNTS = (1, 2, 8)


def normal(block_info: Any = None, seed: int = 0) -> Any:
    info = block_info[None]
    generator = cp.random.default_rng(seed * 1000 + sum(info["chunk-location"]))
    return generator.standard_normal(info["chunk-shape"], np.float32)


def renamed(x: Any) -> Any:
    """Under the same keys, Dask might serve the last run's result."""
    return x.map_blocks(lambda block: block, name=f"fresh-{uuid.uuid4().hex}", meta=x._meta)


def _synchronized(block: Any) -> Any:
    cp.cuda.get_current_stream().synchronize()
    return block


def _positive(block: Any) -> Any:
    return block[block > 0]


def _ways(client: Any, x: Any, y: Any) -> dict[str, Callable[[], Any]]:
    def blocks(array: Any) -> None:
        futures = client.futures_of(
            client.persist(array.map_blocks(_synchronized, meta=array._meta))
        )
        wait(futures)
        for future in futures:
            if future.status == "error":
                future.result()

    def logistic() -> Any:
        z = renamed(x) @ cp.full(x.shape[1], 0.01, np.float32)
        loss, residual = (da.logaddexp(0, z) - labels * z).sum(), 1 / (1 + da.exp(-z)) - labels
        return dask.compute(loss, x.T @ residual, scheduler=client)

    labels = client.persist((y[:, 0] > 0).astype(np.float32))

    def fresh(*results: Any) -> Any:
        # Under the same keys, Dask might serve the last run's result.
        copies = clone(*results, omit=(x, y))
        return dask.compute(copies, scheduler=client)

    return {
        "vdot": lambda: fresh((x * y).sum()),
        "nrm2": lambda: fresh(da.linalg.norm(x)),
        "all_finite": lambda: fresh(da.isfinite(x).all()),
        "fused": lambda: fresh(da.linalg.norm(2 * x + y)),
        "moments": lambda: fresh(x.mean(axis=0), x.var(axis=0)),
        "drop_nonfinite": lambda: blocks(x[da.isfinite(renamed(x)).all(axis=1)]),
        "copy_if": lambda: blocks(
            renamed(x).map_blocks(_positive, drop_axis=1, meta=x._meta[:, :0].ravel())
        ),
        "logistic": logistic,
    }


def best_times(ctx: mg.Context, shape: tuple[int, int]) -> dict[str, float]:
    """Each kind of work at its own best chunking."""
    best: dict[str, float] = {}
    with Client(ctx.client.cluster) as client:
        for count in CHUNK_COUNTS:
            chunks = da.core.normalize_chunks((-(-shape[0] // count), -1), shape)
            meta = cp.empty((0, 0), np.float32)
            x, y = client.persist(
                [da.map_blocks(normal, seed=seed, chunks=chunks, meta=meta) for seed in (1, 2)]
            )
            wait([x, y])
            for name, way in _ways(client, x, y).items():
                try:
                    best[name] = min(best.get(name, np.inf), milliseconds(way, 5, 0.3))
                except MemoryError:
                    print(f"dask.array ran out of memory in {name} with {count} chunks")
            del x, y
    return best
