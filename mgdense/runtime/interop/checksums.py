"""Notices when a block that is computed again has other values than it had the first time.

On a cluster the checksums lie in the scheduler's metadata, where they outlive any worker.
"""

from __future__ import annotations

import asyncio
import uuid
import weakref
from functools import partial
from typing import Any

from mgdense.errors import DataLostError, InvalidDataError, MgdenseError
from mgdense.expr.calls import Verifier
from mgdense.runtime.base import Runtime


class BlockChanged(DataLostError):
    """A lost block came back with other values. If it was this call's own, a retry succeeds."""


class Checksums:
    """The checksums of one array's blocks, for as long as the array lives."""

    def __init__(self, runtime: Runtime, source: str) -> None:
        """`source` names what makes the array, for errors."""
        self._source, self._client = source, runtime.client
        self._name = f"mgdense-checksums-{uuid.uuid4().hex}"
        self._of_evaluations: Verifier | None = None

    def of_recoveries(self) -> Verifier | None:
        """For an array that is evaluated once, and so made again only if a worker is lost."""
        if self._of_evaluations or self._client is None:
            return self._of_evaluations
        return partial(_on_scheduler, self._source, self._name, once=True)

    def of_evaluations(self) -> Verifier:
        """For an array that each call computes anew."""
        if self._of_evaluations is None:
            if self._client is None:
                self._of_evaluations = partial(_in_process, self._source, {})
            else:
                from mgdense.runtime.dask_internals import clients

                self._of_evaluations = partial(_on_scheduler, self._source, self._name)
                weakref.finalize(self, clients.clear_metadata, self._client, self._name)
        return self._of_evaluations


def _in_process(source: str, firsts: dict[int, int], index: int, checksum: int) -> None:
    if firsts.setdefault(index, checksum) != checksum:
        raise _unrepeatable_error(source)


def _on_scheduler(source: str, name: str, index: int, checksum: int, once: bool = False) -> None:
    """With `once`, a block is compared only with what its own task gave before."""
    from distributed import get_worker

    from mgdense.runtime.dask_internals import servers, workers

    worker: Any = get_worker()

    def is_as_before(*keys: Any) -> bool:
        first = workers.set_default_metadata(worker, [*keys, name, index], f"{checksum:x}")
        found = asyncio.run_coroutine_threadsafe(first, servers.event_loop(worker)).result()
        return found == f"{checksum:x}"

    if not is_as_before(worker.get_current_task()):
        raise BlockChanged(
            f"a block was lost with a worker, and {source} gave other values when it ran "
            "again, so the arrays that came from it are lost too; make them again. A context "
            "with backup=True keeps such blocks on a second worker, and those of ctx.random "
            "can always be recomputed"
        )
    if not (once or is_as_before()):
        raise _unrepeatable_error(source)


def _unrepeatable_error(source: str) -> MgdenseError:
    return InvalidDataError(
        f"{source} gave other values for a block than when it first ran. Its result is too large "
        "to keep, so each use runs it again, and it must give the same answer each time. Take "
        "random values from ctx.random, or make the array again and first persist() it, or save "
        "it with mg.write and read that"
    )
