"""A worker's part in backups: it lends and keeps host copies of blocks."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from distributed.protocol.serialize import to_serialize

from mgdense.backends.base import as_numpy
from mgdense.errors import DataLostError
from mgdense.expr.dtypes import HostArray
from mgdense.runtime.protocol.keys import Key

_RETRY_SECONDS = 0.05


class BackupStore:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        worker.extensions["mgdense-backup-store"] = self
        worker.handlers.update(mgdense_lend=self._lend, mgdense_keep=self._keep)
        self._compute = worker.stream_handlers["compute-task"]
        worker.stream_handlers["compute-task"] = self._compute_afresh

    def _compute_afresh(self, **task: Any) -> None:
        """A worker that once made a block remembers its inputs, and would wait for them for ever.

        The task that restores the block has the same key, and needs none.
        """
        state = self._worker.state
        if known := state.tasks.get(task["key"]):
            for source in [x for x in known.dependencies if x.key not in task["who_has"]]:
                known.dependencies.remove(source)
                source.dependents.discard(known)
                if source.state == "released" and not source.dependents:
                    state._transitions({source: "forgotten"}, stimulus_id=task["stimulus_id"])
        self._compute(**task)

    async def recovered(self, key: Key) -> HostArray:
        """A block's values from any of its backups. The scheduler lists those on live workers."""
        while places := await self._worker.scheduler.mgdense_backups(key=key):
            for address, name in sorted(places, key=lambda x: x[0] != self._worker.address):
                with suppress(OSError):
                    if (values := await self._fetched(address, name)) is not None:
                        return values
            await asyncio.sleep(_RETRY_SECONDS)
        raise DataLostError(
            "a block was lost together with its backup: backup=True needs two workers, and "
            "survives one death at a time; make the array again"
        )

    async def _keep(self, address: str, key: Any, name: str) -> int | str | None:
        """Stores a copy of what `address` has under `key`, and gives its size.

        The scheduler unpickles no error, so a lack of memory is a text, and a lost source None.
        """
        try:
            if (values := await self._fetched(address, key)) is None:
                return None
            return int(self._worker.update_data({name: values})["nbytes"][name])
        except MemoryError as error:
            return str(error)
        except OSError:
            return None

    async def _fetched(self, address: str, key: Any) -> HostArray | None:
        if address == self._worker.address:
            return await self._on_host(key)
        values: HostArray | None = (await self._worker.rpc(address).mgdense_lend(key=key))["values"]
        return values

    async def _lend(self, key: Any) -> dict[str, Any]:
        return {"values": to_serialize(await self._on_host(key))}

    async def _on_host(self, key: Any) -> HostArray | None:
        block = self._worker.data.get(key)
        return None if block is None else await asyncio.to_thread(as_numpy, block)
