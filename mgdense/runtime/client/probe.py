"""Measures a cluster's workers and the links between them, with no two trials on a host at once.

Each transfer is timed by the worker that receives it, and takes the comms and serializers that
blocks take.
"""

from __future__ import annotations

import asyncio
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from distributed.protocol.serialize import to_serialize

from mgdense.backends.base import Block, Device
from mgdense.backends.probes import WORD, holds_pattern, patterned_block
from mgdense.errors import DeviceError
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.probes import Machine, ProbedLink, ProbedWorker, probe_worker
from mgdense.runtime.worker.plugin import worker_backend

_ENOUGH_ROUNDS = 56  # every ordered pair of eight workers on one host
_FIRST_BYTES, _GROWTH = 4 << 20, 8
_ENOUGH_SECONDS = 0.02
"""A transfer that takes this long outweighs its latency, and no larger one is tried."""
_MOST_OFFER_SECONDS = 600  # in case the client dies before it withdraws the samples

Group = tuple[int, ...]


class _Sample(NamedTuple):
    """A block that each worker hands out, whole or its first bytes, under this handler."""

    handler: str
    nbytes: int


def probe_cluster(runtime: Any) -> Machine:
    rpc: ClusterRpc = runtime._rpc
    device: Device = runtime.device
    rpc.await_workers()
    found = sorted(rpc.on_workers(_host).items(), key=lambda item: item[::-1])
    addresses, hosts = [address for address, _ in found], [host for _, host in found]

    def run(function: Callable[..., Any], calls: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Calls it on these workers at once, each with its own arguments."""

        def start(number: int) -> Any:
            return rpc.client.run(function, device, *calls[number], workers=[addresses[number]])

        try:
            answers = rpc.call_workers(lambda: asyncio.gather(*map(start, calls)))
        except OSError as error:
            raise DeviceError(f"a worker was lost while it was measured: {error}") from error
        return {n: answer[addresses[n]] for n, answer in zip(calls, answers, strict=True)}

    everyone = range(len(hosts))
    probed: dict[int, Any] = {}
    for singles in _in_rounds([(n,) for n in everyone], hosts):
        probed |= run(_probe, {n: (addresses[n],) for (n,) in singles})
    workers = tuple(probed[n] for n in everyone)
    links: list[ProbedLink] = []
    if rounds := link_rounds(hosts):
        nbytes = min(worker.sample_bytes for worker in workers)
        sample = _Sample(f"mgdense_sample_{uuid.uuid4().hex}", nbytes)
        try:
            run(_offer, {n: (sample, n) for n in everyone})
            for pairs in rounds:
                pulls = {to: (sample, n, to, addresses[n], rpc.timeout) for n, to in pairs}
                links += run(_pull, pulls).values()
                if any(measured.rate is None for measured in links):
                    break  # each further one might take the whole timeout
        finally:
            with suppress(DeviceError):
                rpc.on_workers(_withdraw, sample)
    links.sort(key=lambda measured: (measured.source, measured.target))
    transport = "+".join(sorted({address.partition(":")[0] for address in addresses}))
    return Machine(transport, workers, tuple(links))


def link_rounds(hosts: Sequence[str]) -> list[list[Group]]:
    """Pairs of a source and a target, for workers that are listed host by host.

    Each distance in that list makes every worker send once and receive once. The first reaches the
    neighbour, the second the next host, and more follow until there are enough rounds.
    """
    count, per_host = len(hosts), max(Counter(hosts).values(), default=0)
    rounds: list[list[Group]] = []
    for distance in dict.fromkeys((1, per_host, *range(2, count))):
        if 0 < distance < count and len(rounds) < _ENOUGH_ROUNDS:
            rounds += _in_rounds([(n, (n + distance) % count) for n in range(count)], hosts)
    return rounds


def _in_rounds(groups: Iterable[Group], hosts: Sequence[str]) -> list[list[Group]]:
    """Workers of one host share its buses and its network, so they take turns."""
    rounds: list[tuple[set[str], list[Group]]] = []
    for group in groups:
        needed = {hosts[number] for number in group}
        if (free := next((one for one in rounds if not one[0] & needed), None)) is None:
            rounds.append(free := (set(), []))
        free[0].update(needed)
        free[1].append(group)
    return [members for _, members in rounds]


# The rest runs on the workers, with the long parts in threads so that heartbeats go on.


def _host() -> str:
    return socket.gethostname()


async def _probe(device: Device, address: str, dask_worker: Any) -> ProbedWorker:
    backend, limit = worker_backend(device, None), dask_worker.memory_manager.memory_limit
    return await asyncio.to_thread(probe_worker, backend, address, limit)


async def _offer(device: Device, sample: _Sample, seed: int, dask_worker: Any) -> None:
    backend = worker_backend(device, None)
    block = await asyncio.to_thread(patterned_block, backend, sample.nbytes, seed)

    def send(nbytes: int) -> dict[str, Any]:
        return {"block": to_serialize(block[: nbytes // WORD])}

    dask_worker.handlers[sample.handler] = send
    asyncio.get_running_loop().call_later(_MOST_OFFER_SECONDS, _withdraw, sample, dask_worker)


def _withdraw(sample: _Sample, dask_worker: Any) -> None:
    dask_worker.handlers.pop(sample.handler, None)


async def _pull(
    device: Device,
    sample: _Sample,
    source: int,
    target: int,
    address: str,
    timeout: float,
    dask_worker: Any,
) -> ProbedLink:
    fetch, most = getattr(dask_worker.rpc(address), sample.handler), sample.nbytes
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
