"""A worker's part in measuring a cluster. Long steps run in threads, so that heartbeats go on."""

from __future__ import annotations

import asyncio
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

from distributed.protocol import to_serialize

from mgdense.backends.base import Block, Device
from mgdense.backends.machine import driver
from mgdense.backends.probes import WORD, holds_pattern, patterned_block
from mgdense.runtime.dask_internals import servers, workers
from mgdense.runtime.probes import ProbedLink, ProbedWorker, probe_worker
from mgdense.runtime.worker.plugin import worker_backend

_FIRST_BYTES, _GROWTH = 4 << 20, 8
_ENOUGH_SECONDS = 0.02
"""A transfer that takes this long outweighs its latency, and no larger one is tried."""
_MOST_OFFER_SECONDS = 600  # in case the client dies before it withdraws the samples


class Sample(NamedTuple):
    """A block that each worker hands out, whole or its first bytes, under this handler."""

    handler: str
    nbytes: int


class LinkEnd(NamedTuple):
    protocol: str
    host: str
    uuid: str | None
    no_peer_access: tuple[str, ...]
    """The GPUs of its host that it has no peer access to."""
    has_infiniband: bool


def link_end(device: Device, dask_worker: Any) -> LinkEnd:
    on_gpu = device == "cuda"
    return LinkEnd(
        dask_worker.address.partition(":")[0],
        socket.gethostname(),
        driver.survey().gpus[0].uuid if on_gpu else None,
        driver.no_peer_access(0) if on_gpu else (),
        # UCX loads this module if it was built with verbs.
        b"libuct_ib" in Path("/proc/self/maps").read_bytes(),
    )


async def measure(device: Device, address: str, dask_worker: Any) -> ProbedWorker:
    backend, limit = worker_backend(device, None), workers.memory_limit(dask_worker)
    return await asyncio.to_thread(probe_worker, backend, address, limit)


async def offer(device: Device, sample: Sample, seed: int, dask_worker: Any) -> None:
    backend = worker_backend(device, None)
    block = await asyncio.to_thread(patterned_block, backend, sample.nbytes, seed)

    def send(nbytes: int) -> dict[str, Any]:
        return {"block": to_serialize(block[: nbytes // WORD])}

    servers.handlers(dask_worker)[sample.handler] = send
    asyncio.get_running_loop().call_later(_MOST_OFFER_SECONDS, withdraw, sample, dask_worker)


def withdraw(sample: Sample, dask_worker: Any) -> None:
    servers.handlers(dask_worker).pop(sample.handler, None)


async def pull(
    device: Device,
    sample: Sample,
    source: int,
    target: int,
    address: str,
    timeout: float,
    dask_worker: Any,
) -> ProbedLink:
    fetch, most = getattr(servers.rpc(dask_worker, address), sample.handler), sample.nbytes
    nbytes, intact = min(_FIRST_BYTES, most), True

    def is_whole(block: Block) -> bool:
        with worker_backend(device, None).active():
            return holds_pattern(block, nbytes, source)

    async def timed() -> float:
        nonlocal intact
        start = time.perf_counter()
        reply = await asyncio.wait_for(fetch(nbytes=nbytes), timeout)
        seconds = time.perf_counter() - start
        intact &= await asyncio.to_thread(is_whole, reply.pop("block"))
        return seconds

    try:
        # The first of each size may connect, map a peer's memory or grow a pool.
        while (seconds := min(await timed(), await timed())) < _ENOUGH_SECONDS and nbytes < most:
            nbytes = min(_GROWTH * nbytes, most)
    except OSError as error:
        reason = str(error) or f"no answer in {timeout:g} s"
        return ProbedLink(source, target, nbytes, None, f"nothing arrived: {reason}")
    problem = None if intact else "the bytes that arrived are not those that were sent"
    return ProbedLink(source, target, nbytes, nbytes / seconds, problem)
