"""What the layers above need from a way of running plans."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from mgdense.backends.base import Backend, Device, WorkerInfo
from mgdense.backends.cpu.backend import CpuBackend
from mgdense.errors import ContextError
from mgdense.expr.dtypes import HostArray
from mgdense.plan.pacing import panel_bytes
from mgdense.plan.steps import Given, Step, Value


class Runtime(ABC):
    client: Any = None

    def __init__(self, device: Device, threads: int | None, n_workers: int) -> None:
        self.device = device
        self.n_workers = n_workers
        self.panel_bytes = panel_bytes()
        self.closed = False
        self.cpu = CpuBackend(threads)

    def check_open(self) -> None:
        if self.closed:
            raise ContextError(
                "this context is closed; compute results inside its `with` block, or before close()"
            )

    @abstractmethod
    def run(
        self, keep: Sequence[Value], fetch: Sequence[Value]
    ) -> tuple[list[Any], list[HostArray]]:
        """Waits for handles to the blocks `keep`, and for the NumPy values `fetch`."""

    @abstractmethod
    def default_parts(self, nbytes: int) -> int: ...

    @abstractmethod
    def workers(self) -> tuple[WorkerInfo, ...]: ...

    @abstractmethod
    def close(self) -> None: ...

    def holds(self, handle: Any) -> bool:
        """Whether a handle's block can still be read."""
        return True


def run_here(
    steps: Sequence[Step],
    values: dict[Value, Any],
    wanted: Collection[Value],
    backend: Backend,
    cpu: Backend,
    given: Callable[[Given], Any],
) -> None:
    """Runs steps in this process, into `values`, and frees each result after its last use."""
    uses = Counter(source for step in steps for source in step.inputs)
    for step in steps:
        inputs = [given(x) if isinstance(x, Given) else values[x] for x in step.inputs]
        values[step] = (cpu if step.on_cpu else backend).run(step.work, inputs)
        for source in step.inputs:
            uses[source] -= 1
            if not uses[source] and source not in wanted:
                values.pop(source, None)
