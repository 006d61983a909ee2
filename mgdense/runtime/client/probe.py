"""Measures a cluster's workers and the links between them, with no two trials on a host at once.

Each transfer is timed by the worker that receives it, and takes the comms and serializers that
blocks take.
"""

from __future__ import annotations

import asyncio
import socket
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from mgdense.backends.base import Device
from mgdense.errors import DeviceError
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.probes import Machine, ProbedLink
from mgdense.runtime.worker import probes

_ENOUGH_ROUNDS = 56  # every ordered pair of eight workers on one host

Group = tuple[int, ...]


def probe_cluster(rpc: ClusterRpc, device: Device) -> Machine:
    rpc.await_workers()
    found = sorted(rpc.on_workers(socket.gethostname).items(), key=lambda item: item[::-1])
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
        probed |= run(probes.measure, {n: (addresses[n],) for (n,) in singles})
    workers = tuple(probed[n] for n in everyone)
    links: list[ProbedLink] = []
    if rounds := link_rounds(hosts):
        nbytes = min(worker.sample_bytes for worker in workers)
        sample = probes.Sample(f"mgdense_sample_{uuid.uuid4().hex}", nbytes)
        try:
            run(probes.offer, {n: (sample, n) for n in everyone})
            for pairs in rounds:
                pulls = {to: (sample, n, to, addresses[n], rpc.timeout) for n, to in pairs}
                links += run(probes.pull, pulls).values()
                if any(measured.rate is None for measured in links):
                    break  # each further one might take the whole timeout
        finally:
            with suppress(DeviceError):
                rpc.on_workers(probes.withdraw, sample)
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


def describe_slow_link(ends: Collection[probes.LinkEnd]) -> str | None:
    """Names the slow way that some blocks take, if there is one, and the remedy."""
    if not all(end.protocol.startswith("ucx") for end in ends):
        on_gpus = any(end.uuid for end in ends)
        return "over TCP" + on_gpus * (
            "; between the GPUs of one host, UCX (protocol ucx, which is not encrypted) is about "
            "100 times faster"
        )
    if len({end.host for end in ends}) > 1 and not all(end.has_infiniband for end in ends):
        return (
            "with a UCX that has no InfiniBand, so between hosts over TCP; install a full UCX, and "
            "set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true (docs/clusters.md has the steps)"
        )
    used = {end.uuid for end in ends}
    for end in ends:
        if apart := sorted(used.intersection(end.no_peer_access), key=str):
            return (
                f"through host memory, since the GPU {end.uuid} has no peer access to {apart[0]}; "
                "pick GPUs that have it (`nvidia-smi topo -p2p r`) with CUDA_VISIBLE_DEVICES"
            )
    return None
