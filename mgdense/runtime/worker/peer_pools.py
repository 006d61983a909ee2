"""Frees a dead worker's GPU memory, which its peers' UCX would keep mapped until they exit.

Its successor could not reserve a pool otherwise. Opening a mapped pool again gives the same
address, so each worker learns where its peers' pools lie by mapping them itself. Turning off UCX's
cache of mappings is no way out: each transfer then takes 130 ms, and one mapping stays anyway.
"""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from distributed.comm import get_address_host

from mgdense.backends.factory import cuda_ipc
from mgdense.runtime.dask_internals import servers, workers

_SWAP = "mgdense_swap_pools"
_GRACE_SECONDS = 0.5  # for transfers that were under way to fail


class PeerPools:
    def __init__(self, worker: Any) -> None:
        self._worker, self._ipc = worker, cuda_ipc()
        self._handle: bytes | None = self._ipc.pool_handle()
        self._mapped: dict[str, Future[int | None]] = {}
        self._thread = servers.new_threads(worker, "mgdense-ipc", 1)
        workers.on_peer_removed(worker, self._on_removed)
        servers.handlers(worker)[_SWAP] = self._swap
        servers.call_soon(worker, self._swap_with_neighbours)

    @classmethod
    def keep_for(cls, worker: Any) -> None:
        if worker.address.startswith("ucx") and _SWAP not in servers.handlers(worker):
            cls(worker)

    async def _swap_with_neighbours(self) -> None:
        own = self._worker.address
        with suppress(OSError):  # the cluster is closing
            everyone = await workers.all_addresses(self._worker)
            near = {x for x in everyone if get_address_host(x) == get_address_host(own)}
            # One that is not set up yet fails, and calls this one when it is.
            await asyncio.gather(*map(self._swap_with, near - {own}), return_exceptions=True)

    async def _swap_with(self, peer: str) -> None:
        swap = getattr(servers.rpc(self._worker, peer), _SWAP)
        self._swap(peer, await swap(peer=self._worker.address, handle=self._handle))

    def _swap(self, peer: str, handle: bytes | None) -> bytes | None:
        if handle is not None and peer not in self._mapped:
            self._mapped[peer] = self._thread.submit(self._ipc.map_pool, handle)
        return self._handle

    def _on_removed(self, peer: str) -> None:
        if (mapping := self._mapped.pop(peer, None)) is not None:
            servers.call_later(self._worker, _GRACE_SECONDS, self._release, mapping)

    def _release(self, mapping: Future[int | None]) -> None:
        with suppress(RuntimeError):  # this worker is closing too
            self._thread.submit(lambda: (at := mapping.result()) and self._ipc.unmap_pool(at))
