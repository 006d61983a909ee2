"""Notices when a block that is computed again has other values than it had the first time.

On a cluster the checksums lie in the scheduler's metadata, where they outlive any worker.
"""

from __future__ import annotations

import asyncio
import uuid
import weakref
from dataclasses import dataclass, field
from typing import Any

from mgdense.errors import DataLostError, InvalidDataError, MgdenseError
from mgdense.expr.calls import Verifier
from mgdense.runtime.base import Runtime


class BlockChanged(DataLostError):
    """A lost block came back with other values. If it was this call's own, a retry succeeds."""


class Checksums:
    """Those of one array, for as long as it lives."""

    def __init__(self, runtime: Runtime, source: str) -> None:
        """`source` names what makes the array, for errors."""
        self._source, self._client = source, runtime.client
        self._name = f"mgdense-checksums-{uuid.uuid4().hex}"
        self._of_evaluations: Verifier | None = None

    def of_recoveries(self) -> Verifier | None:
        """For an array that is evaluated once, and so made again only if a worker is lost."""
        if self._of_evaluations or self._client is None:
            return self._of_evaluations
        return _OnScheduler(self._source, self._name, across_calls=False)

    def of_evaluations(self) -> Verifier:
        """For one that each call computes anew."""
        if self._of_evaluations is None:
            if self._client is None:
                self._of_evaluations = _InProcess(self._source)
            else:
                self._of_evaluations = _OnScheduler(self._source, self._name, across_calls=True)
                weakref.finalize(self, _forget, self._client, self._name)
        return self._of_evaluations


def _forget(client: Any, name: str) -> None:
    if client.status == "running":
        client.loop.add_callback(client.scheduler.set_metadata, keys=[name], value={})


@dataclass(frozen=True)
class _InProcess:
    source: str
    firsts: dict[int, int] = field(default_factory=dict)

    def __call__(self, index: int, checksum: int) -> None:
        if self.firsts.setdefault(index, checksum) != checksum:
            raise _unrepeated(self.source)


@dataclass(frozen=True)
class _OnScheduler:
    source: str
    name: str
    across_calls: bool

    def __call__(self, index: int, checksum: int) -> None:
        from distributed import get_worker

        worker: Any = get_worker()

        def is_as_before(*keys: Any) -> bool:
            first = _first(worker.scheduler, [*keys, self.name, index], f"{checksum:x}")
            found = asyncio.run_coroutine_threadsafe(first, worker.loop.asyncio_loop).result()
            return found == f"{checksum:x}"

        # The scheduler drops what lies under a task's key when it forgets the task.
        if not is_as_before(worker.get_current_task()):
            raise BlockChanged(
                f"a block was lost with a worker, and {self.source} gave other values when it ran "
                "again, so the arrays that came from it are lost too; make them again. A context "
                "with backup=True keeps such blocks on a second worker, and those of ctx.random "
                "can always be recomputed"
            )
        if self.across_calls and not is_as_before():
            raise _unrepeated(self.source)


async def _first(scheduler: Any, keys: list[Any], value: str) -> str:
    if known := await scheduler.get_metadata(keys=keys, default=None):
        return str(known)
    await scheduler.set_metadata(keys=keys, value=value)
    return value


def _unrepeated(source: str) -> MgdenseError:
    return InvalidDataError(
        f"{source} gave other values for a block than when it first ran. Its result is too large "
        "to keep, so each use runs it again, and it must give the same answer each time. Take "
        "random values from ctx.random, or make the array again and first persist() it, or save "
        "it with mg.write and read that"
    )
