"""Runs plans in this process, with no cluster."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from mgdense.backends.base import Backend, Block, Device, WorkerInfo
from mgdense.backends.factory import make_backend
from mgdense.expr.dtypes import HostArray
from mgdense.plan.pacing import panel_bytes
from mgdense.plan.steps import Given, Value, in_order
from mgdense.runtime.base import Runtime, run_here


class Held:
    """A block that the runtime can take back when it closes."""

    def __init__(self, block: Block) -> None:
        self.block = block


class Embedded(Runtime):
    def __init__(self, device: Device, threads: int | None, stream: Any) -> None:
        super().__init__(device, threads, n_workers=1)
        self.backend: Backend = make_backend(device, threads, stream=stream)
        if device == "cuda":
            self.panel_bytes = panel_bytes(self.backend.info().memory)
        self._held: weakref.WeakSet[Held] = weakref.WeakSet()

    def hold(self, block: Block) -> Held:
        held = Held(block)
        self._held.add(held)
        return held

    def run(
        self, keep: Sequence[Value], fetch: Sequence[Value]
    ) -> tuple[list[Any], list[HostArray]]:
        wanted = [*keep, *fetch]
        values: dict[Value, Any] = {}
        # All steps share one stream, so one wait at the end serves the whole plan.
        with self.cpu.active(), self.backend.active():
            run_here(in_order(wanted), values, set(wanted), self.backend, self.cpu, _given)
        handles = [x.data if isinstance(x, Given) else self.hold(values[x]) for x in keep]
        return handles, [x.data if isinstance(x, Given) else values[x] for x in fetch]

    def default_parts(self, nbytes: int) -> int:
        return 1

    def workers(self) -> tuple[WorkerInfo, ...]:
        return (self.backend.info(),)

    def close(self) -> None:
        self.closed = True
        for held in self._held:
            held.block = None
        self.backend.close()
        self.backend = self.cpu  # the pool goes with the last reference to it


def _given(value: Given) -> Block:
    return value.data if value.in_numpy else value.data.block
