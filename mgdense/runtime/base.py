"""What the layers above need from a way of running plans."""

from __future__ import annotations

import logging
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Any, Generic, Literal, NamedTuple, NoReturn, TypeVar

from mgdense.backends.base import Device, WorkerInfo
from mgdense.backends.cpu.backend import CpuBackend
from mgdense.errors import ContextError
from mgdense.expr.formula import Precision
from mgdense.layout import MOST_PARTS, power_at_most
from mgdense.plan.lower.pacing import panel_room
from mgdense.plan.programs.loop_body import Body
from mgdense.plan.steps import Limits, Plan, Stay, Value
from mgdense.tuning import DEFAULT, Tuning

logger = logging.getLogger("mgdense")

Item = TypeVar("Item")
Settings = tuple[Device, int | None]
"""A context's device and threads, by which a worker picks its back end."""
Backup = bool | Literal["auto"]
"""Whether blocks that cannot be recomputed are kept on a second worker: "auto" if one has room."""
_PANELS_IN_A_TILE = 4
_ELSEWHERE = (
    "use threads, or pass X.compute() or a file from mg.write, and open a new Context there"
)


class Location(StrEnum):
    """Where a GPU worker has a block."""

    GPU = "on the GPU"
    HOST = "in host memory"
    DISK = "on disk"


class Steps(NamedTuple):
    """The state of a loop, as NumPy arrays and handles, and how it came about."""

    state: Sequence[Any]
    taken: int
    is_done: bool = False
    generations: int = 0
    """How many steps the lineage of its blocks spans."""
    cause: str = ""
    """Why the next step must be a call of its own, if it must."""


class Recent(Generic[Item]):
    """The most recently used items, safe to share between threads."""

    def __init__(self, most: int) -> None:
        # Unlike an OrderedDict, it hashes a key only once, and a plan's key is slow to hash.
        self._cell: Callable[[Hashable], Any] = lru_cache(most)(lambda _: [None])

    def get(self, key: Hashable) -> Item | None:
        item: Item | None = self._cell(key)[0]
        return item

    def put(self, key: Hashable, item: Item) -> None:
        self._cell(key)[0] = item


class Runtime(ABC):
    """Runs plans, and holds the blocks that they store. A *handle* stands for such a block."""

    client: Any = None
    forked = False
    backup: Backup = False
    progress = False
    precision: Precision = "auto"
    """Of the products that ask for none."""
    tuning: Tuning = DEFAULT
    """It may be replaced between calls."""
    _memory: int
    """What the smallest worker had when the context opened."""
    _host_memory = 0
    """What it could keep in host memory beside its GPU."""
    _cpu_panel_room = sys.maxsize
    room_bytes: int | None = None
    """What the smallest CPU worker of a cluster can hold at once, with all else on disk."""
    tasks_at_once = 1
    """The most Dask threads that a CPU worker has. They share its memory."""

    def __init__(self, device: Device, threads: int | None, n_workers: int) -> None:
        self.device = device
        self.n_workers = n_workers
        self.epoch = 0
        """Changes when slots are assigned to other workers."""
        self.closed = False
        self.cpu = CpuBackend(threads)
        self.plans: Recent[Plan] = Recent(64)
        self.growing: dict[int, Any] = {}
        """By id, the nodes that get a checkpoint at their next use: see `evaluation/growing.py`."""
        self.loops: Recent[Body] = Recent(16)
        _RUNTIMES.add(self)

    @property
    def backs_up(self) -> bool:
        return self.backup is True or (self.backup == "auto" and self.n_workers > 1)

    @property
    def worker_memory(self) -> int:
        return min(self._memory, self.tuning.worker_bytes)

    @property
    def host_memory(self) -> int:
        return min(self._host_memory, self.tuning.host_bytes)

    @property
    def panel_bytes(self) -> int:
        room = panel_room(self._memory) if self.device == "cuda" else self._cpu_panel_room
        return min(room, self.tuning.panel_bytes)

    @property
    def tile_bytes(self) -> int:
        # A GPU needs large tiles to hide each launch, and a CPU small ones for its cache.
        tile = _PANELS_IN_A_TILE * self.panel_bytes
        return tile if self.device == "cuda" else min(tile, self.tuning.cpu_tile_bytes)

    @property
    def limits(self) -> Limits:
        sizes = self.panel_bytes, self.tile_bytes, self.loaded_bytes, self.room_bytes
        stays = self.device in self.tuning.resident_devices
        # On a cluster, the client's copy outlives any worker, and costs no round trip of its own.
        stay: Stay = "never" if not stays else "calls" if self.client is None else "plan"
        return Limits(self.n_workers, *sizes, self.tuning, stay)

    @property
    def loaded_bytes(self) -> int:
        return int(self.tuning.loaded_share * self.worker_memory)

    @property
    def block_bytes(self) -> int:
        """The size of a block where a worker cannot hold them all, and so needs room for a few."""
        tuning, is_gpu = self.tuning, self.device == "cuda"
        blocks = self.tasks_at_once * (tuning.blocks_per_gpu if is_gpu else tuning.blocks_per_cpu)
        # A power of two, so that the parts do not follow small changes in free memory.
        share = max(1, power_at_most(self.worker_memory // blocks))
        return min(share, tuning.gpu_block_bytes if is_gpu else tuning.cpu_block_bytes)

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
    def repeat(
        self, body: Body, inputs: list[Any], steps: int, show: Callable[[int], None]
    ) -> Steps:
        """Repeats a body from these values of its inputs, and tells `show` the count on the way."""

    @abstractmethod
    def map(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        """Host work on each item, done by the workers."""

    @abstractmethod
    def route(self, plan: Plan) -> str:
        """How `run` would run a plan, in words."""

    @abstractmethod
    def workers(self) -> tuple[WorkerInfo, ...]: ...

    @abstractmethod
    def locations(self, handles: Sequence[Any]) -> list[Location | None]:
        """Where each of a GPU's blocks lies. None if it is being made again."""

    @abstractmethod
    def default_parts(self, nbytes: int) -> int: ...

    @abstractmethod
    def can_hold(self, nbytes: int) -> bool:
        """Whether this much more could be stored, with room left to work and nothing on disk."""

    @abstractmethod
    def would_store(self, nbytes: int, scratch: int) -> bool:
        """Whether a result that could be made again is better stored."""

    @abstractmethod
    def room_to_keep(self, needed: int) -> int:
        """The bytes that all workers could still store, or any figure of at least `needed`."""

    @abstractmethod
    def close(self) -> None: ...

    def room(self, needed: int) -> int:
        """The most bytes that one worker could allocate, or any figure of at least `needed`."""
        return min(self.worker_memory, self.tuning.free_bytes)

    def host_room(self) -> int:
        """The most bytes that one worker could keep in the host memory beside its GPU."""
        return self.host_memory

    def memory(self) -> int:
        """What all workers could hold."""
        return sum(worker.memory for worker in self.workers())

    # One process has no workers that come and go, loses no block and keeps no lineage.

    def futures(self, handles: Sequence[Any]) -> list[Any]:
        """Dask's own handles to these blocks."""
        raise NotImplementedError

    def spread(self) -> None:  # noqa: B027
        """Gives slots to the workers that have joined."""

    def misplaced(self, handles: Sequence[Any]) -> list[int]:
        """Which of an array's blocks lie on another worker than their slot's."""
        return []

    def holds(self, handle: Any) -> bool:
        """Whether a handle's block can still be read."""
        return True

    def lost(self, handle: Any) -> bool:
        """Whether a handle's block is gone and cannot be recomputed."""
        return False

    def cut_lineage(self, handles: Sequence[Any], is_overdue: bool) -> bool:
        """Forgets how these blocks were made, once they have any backup that they will get.

        Returns False, and does nothing, if a backup is not due yet.
        """
        return True


_RUNTIMES: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disable_after_fork() -> None:
    """A child has none of our threads, so it would wait for ever. Nor may it close our cluster."""
    for runtime in _RUNTIMES:
        runtime.closed = runtime.forked = True


os.register_at_fork(after_in_child=_disable_after_fork)
