"""A worker's part in backups: it stores host copies of blocks, and sends them to its peers."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from distributed.protocol import to_serialize

from mgdense.backends.base import as_numpy
from mgdense.errors import DataLostError
from mgdense.expr.dtypes import HostArray
from mgdense.runtime.dask_internals import servers, workers
from mgdense.runtime.execution import host_memory
from mgdense.runtime.protocol.keys import Key

NAME = "mgdense-backup-store"
_RETRY_SECONDS = 0.05


class BackupStore:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        workers.extensions(worker)[NAME] = self
        servers.handlers(worker).update(
            mgdense_send_values=self._send, mgdense_store_backup=self._store
        )
        workers.allow_replaced_tasks(worker)  # the task that restores a block has the block's key

    async def recovered(self, key: Key) -> HostArray:
        """A block's values from any of its backups. The scheduler lists those on live workers."""
        while locations := await servers.scheduler_rpc(self._worker).mgdense_backups(key=key):
            for address, name in sorted(locations, key=lambda x: x[0] != self._worker.address):
                with suppress(OSError):
                    if (values := await self._fetch(address, name)) is not None:
                        return values
            await asyncio.sleep(_RETRY_SECONDS)
        raise DataLostError(
            "a block was lost together with its backup: backups need two workers, and "
            "survive one death at a time; make the array again"
        )

    async def _store(
        self, address: str, key: Any, name: str, if_spare: int | None
    ) -> int | str | None:
        """Stores a copy of what `address` has under `key`, and returns its size.

        It does nothing if it cannot spare the bytes that `if_spare` gives.
        The scheduler unpickles no error, so a lack of memory is a text, and a lost source None.
        """
        if if_spare is not None and if_spare > (room := host_memory.backup_room(self._worker)):
            return f"{max(room, 0):,} bytes are spare"
        try:
            if (values := await self._fetch(address, key)) is None:
                return None
            return workers.store(self._worker, {name: values})[name]
        except MemoryError as error:
            return str(error)
        except OSError:
            return None

    async def _fetch(self, address: str, key: Any) -> HostArray | None:
        if address == self._worker.address:
            return await self._on_host(key)
        peer = servers.rpc(self._worker, address)
        values: HostArray | None = (await peer.mgdense_send_values(key=key))["values"]
        return values

    async def _send(self, key: Any) -> dict[str, Any]:
        return {"values": to_serialize(await self._on_host(key))}

    async def _on_host(self, key: Any) -> HostArray | None:
        block = self._worker.data.get(key)
        return None if block is None else await asyncio.to_thread(as_numpy, block)
