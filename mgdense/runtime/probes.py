"""What `Context.probe` finds, and its measurement of one worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from mgdense.backends.base import Backend
from mgdense.backends.probes import copies_on_host
from mgdense.layout import power_at_most

# Well beyond the caches, and long enough on the fastest link to outweigh a message's latency.
_MOST_SAMPLE_BYTES = {"cuda": 256 << 20, "cpu": 32 << 20}
_SAMPLES_PER_ROOM = 8
_LEAST_SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True)
class ProbedWorker:
    """Rates are in bytes a second. Those to and from the host are `None` on the CPU."""

    address: str | None
    host: str
    name: str
    uuid: str | None
    sample_bytes: int
    intact: bool
    copy_rate: float
    to_host_rate: float | None
    from_host_rate: float | None


@dataclass(frozen=True)
class ProbedLink:
    """One direction between two workers, which are numbered by their place in `workers`."""

    source: int
    target: int
    sample_bytes: int
    rate: float | None
    problem: str | None = None


@dataclass(frozen=True)
class Machine:
    """What `Context.probe` measured: each worker's copy rates, and the links between workers.

    `transport` is the workers' protocol, such as "tcp" or "ucx", and `None` when embedded.
    """

    transport: str | None
    workers: tuple[ProbedWorker, ...]
    links: tuple[ProbedLink, ...]


def probe_worker(
    backend: Backend, address: str | None = None, host_limit: int | None = None
) -> ProbedWorker:
    wanted = _SAMPLES_PER_ROOM * _MOST_SAMPLE_BYTES[backend.device]
    share = min(backend.room(wanted), host_limit or wanted, wanted) // _SAMPLES_PER_ROOM
    nbytes = power_at_most(max(share, _LEAST_SAMPLE_BYTES))
    with backend.active():
        if backend.device == "cuda":
            from mgdense.backends.cuda.transfers.probes import copies_on_gpu

            copies = copies_on_gpu(cast(Any, backend), nbytes)
        else:
            copies = copies_on_host(nbytes)
        info = backend.info()
    return ProbedWorker(address, info.host, info.name, info.uuid, nbytes, *copies)
