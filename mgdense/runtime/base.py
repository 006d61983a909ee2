"""What the layers above need from a way of running plans."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from typing import Any, Generic, NoReturn, TypeVar

from mgdense.backends.base import Device, WorkerInfo
from mgdense.backends.cpu.backend import CpuBackend
from mgdense.errors import ContextError
from mgdense.expr.formula import Precision
from mgdense.layout import MOST_PARTS, power_at_most
from mgdense.plan.lower.pacing import panel_bytes
from mgdense.plan.steps import Limits, Plan, Value

logger = logging.getLogger("mgdense")

Item = TypeVar("Item")
_CPU_TILE_BYTES = 4 << 20
_PANELS_IN_A_TILE = 4
MOST_BLOCK_BYTES = {"cuda": 8 << 30, "cpu": 256 << 20}
"""Blocks are few, since each costs a task, yet small enough to spill."""
_BLOCKS_PER_MEMORY = {"cuda": 7, "cpu": 14}
"""A CPU worker's memory also holds the interpreter, and blocks on their way to disk."""
_ELSEWHERE = (
    "use threads, or pass X.compute() or a file from mg.write, and open a new Context there"
)


class Tier(StrEnum):
    """Where a GPU worker has a block."""

    ON_GPU = "on the GPU"
    IN_HOST = "in host memory"
    ON_DISK = "on disk"


ON_GPU, IN_HOST, ON_DISK = Tier


@dataclass(slots=True)
class _Entry(Generic[Item]):
    item: Item
    used: int


class Recent(Generic[Item]):
    """The most recently used items, safe to share between threads."""

    def __init__(self, most: int) -> None:
        self._items: dict[Hashable, _Entry[Item]] = {}
        self._most = most
        self._clock = count()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Item | None:
        if (entry := self._items.get(key)) is None:  # a plan's key is dear to hash, so only once
            return None
        entry.used = next(self._clock)
        return entry.item

    def put(self, key: Hashable, item: Item) -> None:
        with self._lock:
            self._items[key] = _Entry(item, next(self._clock))
            if len(self._items) > self._most:
                del self._items[min(self._items.items(), key=lambda pair: pair[1].used)[0]]


class Runtime(ABC):
    client: Any = None
    forked = False
    backup = False
    """Whether blocks that cannot be recomputed are kept on a second worker."""
    progress = False
    precision: Precision = "auto"
    """Of the products that ask for none."""
    worker_memory: int
    """What the smallest worker had when the context opened."""
    host_memory: int
    """What it could keep in host memory beside its GPU."""
    room_bytes: int | None = None
    """What the smallest CPU worker of a cluster can hold at once, with all else on disk."""
    tasks_at_once = 1
    """The most Dask threads that a CPU worker has. They share its memory."""

    def __init__(self, device: Device, threads: int | None, n_workers: int) -> None:
        self.device = device
        self.n_workers = n_workers
        self.epoch = 0
        """Changes when slots are dealt out to the workers anew."""
        self.panel_bytes = panel_bytes()
        self.closed = False
        self.cpu = CpuBackend(threads)
        self.plans: Recent[Plan] = Recent(64)
        _RUNTIMES.add(self)

    @property
    def limits(self) -> Limits:
        # A GPU needs large tiles to hide each launch, and a CPU small ones for its cache.
        tile = _PANELS_IN_A_TILE * self.panel_bytes
        return Limits(
            self.n_workers,
            self.panel_bytes,
            tile if self.device == "cuda" else min(tile, _CPU_TILE_BYTES),
            self.loaded_bytes,
            self.room_bytes,
        )

    @property
    def loaded_bytes(self) -> int:
        """How much of its files a worker holds at once, which leaves room for a filtered copy."""
        return self.worker_memory // 3

    @property
    def block_bytes(self) -> int:
        """The size of a block where a worker cannot hold them all, and so needs room for a few."""
        # A power of two, so that the parts do not follow small changes in free memory.
        blocks = self.tasks_at_once * _BLOCKS_PER_MEMORY[self.device]
        share = max(1, power_at_most(self.worker_memory // blocks))
        return min(share, MOST_BLOCK_BYTES[self.device])

    def bounded_parts(self, nbytes: int, block_bytes: int) -> int:
        rounds = -(-nbytes // (self.n_workers * block_bytes))
        return self.n_workers * max(1, min(rounds, MOST_PARTS // self.n_workers))

    def file_parts(self, nbytes: int) -> int:
        """The default parts of a file, of which each worker must be able to hold a few."""
        if nbytes <= self.n_workers * self.loaded_bytes:
            return self.default_parts(nbytes)
        return self.bounded_parts(nbytes, self.block_bytes)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a Context cannot be pickled or sent to another process; {_ELSEWHERE}")

    def check_open(self) -> None:
        if self.forked:
            raise ContextError(
                f"this context and its arrays cannot be used after a fork; {_ELSEWHERE}"
            )
        if self.closed:
            raise ContextError(
                "this context is closed; compute results inside its `with` block, or before close()"
            )

    @abstractmethod
    def run(self, plan: Plan, values: dict[Value, Any]) -> None:
        """Adds the plan's outputs to its given `values`: NumPy arrays, or handles to blocks."""

    @abstractmethod
    def map(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        """Host work on each item, done by the workers."""

    def futures(self, handles: Sequence[Any]) -> list[Any]:
        """Dask's own handles to these blocks."""
        raise NotImplementedError

    def memory(self) -> int:
        """What all workers could hold."""
        return sum(worker.memory for worker in self.workers())

    @abstractmethod
    def can_hold(self, nbytes: int) -> bool:
        """Whether this much more could be stored, with room left to work and nothing on disk."""

    @abstractmethod
    def would_store(self, nbytes: int, scratch: int) -> bool:
        """Whether what a filter keeps of a file is better stored than made again."""

    @abstractmethod
    def route(self, plan: Plan) -> str:
        """How `run` would run a plan, in words."""

    @abstractmethod
    def default_parts(self, nbytes: int) -> int: ...

    @abstractmethod
    def spread(self) -> None:
        """Gives slots to the workers that have joined."""

    @abstractmethod
    def misplaced(self, handles: Sequence[Any]) -> list[int]:
        """Which of an array's blocks lie on another worker than their slot's."""

    @abstractmethod
    def room(self, needed: int) -> int:
        """The bytes that one worker could still allocate, or any figure of at least `needed`."""

    @abstractmethod
    def host_room(self) -> int:
        """The same in the host memory beside a GPU."""

    @abstractmethod
    def room_to_keep(self, needed: int) -> int:
        """The same for all workers together, anywhere."""

    @abstractmethod
    def whereabouts(self, handles: Sequence[Any]) -> list[Tier | None]:
        """Where each of a GPU's blocks lies. None if it is being made again."""

    @abstractmethod
    def workers(self) -> tuple[WorkerInfo, ...]: ...

    @abstractmethod
    def holds(self, handle: Any) -> bool:
        """Whether a handle's block can still be read."""

    @abstractmethod
    def lost(self, handle: Any) -> bool:
        """Whether a handle's block is gone and cannot be recomputed."""

    @abstractmethod
    def cut_lineage(self, handles: Sequence[Any]) -> None:
        """Forgets how these blocks were made. Only a backup can then bring them back."""

    @abstractmethod
    def close(self) -> None: ...


_RUNTIMES: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disown() -> None:
    """A child has none of our threads, so it would wait for ever. Nor may it close our cluster."""
    for runtime in _RUNTIMES:
        runtime.closed = runtime.forked = True


os.register_at_fork(after_in_child=_disown)
