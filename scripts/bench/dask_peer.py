"""The core table's work in `dask.array` over CuPy, on a `LocalCUDACluster` of one worker."""

from __future__ import annotations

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


def _synchronized(block: Any) -> Any:
    cp.cuda.get_current_stream().synchronize()
    return block


def _good_rows(block: Any) -> Any:
    return _synchronized(block.take(cp.flatnonzero(cp.isfinite(block).all(axis=1)), axis=0))


def _positive(block: Any) -> Any:
    return _synchronized(block[block > 0])


def _ways(client: Any, x: Any, y: Any) -> dict[str, Callable[[], Any]]:
    def blocks(function: Callable[[Any], Any]) -> None:
        futures = client.map(function, client.futures_of(x), pure=False)
        wait(futures)
        for future in futures:
            if future.status == "error":
                future.result()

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
        "drop_nonfinite": lambda: blocks(_good_rows),
        "copy_if": lambda: blocks(_positive),
    }


def best_times(shape: tuple[int, int]) -> dict[str, float]:
    """Each kind of work at its own best chunking."""
    best: dict[str, float] = {}
    with mg.Context.local(1, device="cuda") as ctx, Client(ctx.client.cluster) as client:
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
