"""Decides which blocks lie on a GPU, and which in pinned host memory, where kernels can read them.

Reading a block from host memory evicts nothing. A block comes back only into free memory, so a
repeated scan of more than fits leaves each block where it is. Blocks leave the GPU when it is full:
first the newest results of the running program, and then the oldest stored blocks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from mgdense.backends.base import Block
from mgdense.plan.programs.program import Program
from mgdense.tuning import DEFAULT

if TYPE_CHECKING:
    from mgdense.backends.cuda.backend import CudaBackend

_LEAST_MOVED = 1 << 20
_MOST_MOVED_SHARE = 1 / 4
"""Of the GPU. Moving a larger block would cost its passes more than the room gains others."""
_SETTLED_SHARE = 3 / 4
"""Of the limit. What comes back in part stops here, or a call's own needs would push it out."""


class BlockStore(Protocol):
    """Where the stored blocks are listed: the embedded runtime's table, or Dask's store."""

    def usage(self) -> tuple[float, float]:
        """The bytes that are held on the GPU, and how many may be."""

    def oldest_first(self) -> list[tuple[Any, Block]]:
        """The blocks that might be evicted, with their keys."""

    def evict(self, key: Any, block: Block) -> Block:
        """Moves a block off the GPU. Returns its copy in pinned memory, or else the block."""

    def replace(self, copies: Sequence[tuple[Block, Block]]) -> None:
        """Lists the second block of each pair, which is on the GPU, in place of the first."""


class _Running(threading.local):
    values: Sequence[Any] = ()
    """Those of the program that this thread is running."""


class MemoryManager:
    def __init__(self, gpu: CudaBackend, store: BlockStore | None = None) -> None:
        self.gpu, self.store, self.running = gpu, store, _Running()

    def prepare(
        self, program: Program, inputs: list[Block], needed: Callable[[], int], is_whole: bool
    ) -> None:
        """Moves stored blocks for a program that is about to run, and updates `inputs` to match.

        `needed` gives the bytes that it will allocate. It `is_whole` if it is the worker's whole
        part in a call, and not one task of many.
        """
        if not (store := self.store):
            return
        if self.gpu.uses_host:
            scanned = {id(inputs[x]): inputs[x] for x in program.scanned_inputs}
            if copies := self._bring_back(store, [*scanned.values()], needed(), is_whole):
                store.replace(copies)
                _substitute(inputs, {id(block): copy for block, copy in copies})
        if wanted := program.wanted_on_gpu:
            absent = (x for x in wanted if x >= len(inputs) or self.gpu.in_host(inputs[x]))
            if (nbytes := sum(program.values[x].nbytes for x in absent)) > self.gpu.room(nbytes):
                _substitute(inputs, self._evict_stored(store, nbytes))

    def restore_room(self) -> None:
        """Leaves room on the GPU for blocks in host memory to pass through, after a program."""
        if self.store and self.gpu.uses_host and self.gpu.is_crowded:
            self._evict_stored(self.store, 0)

    def evict_for_allocation(self) -> bool:
        """Evicts one block of any size after an allocation has failed. False if none would help."""
        assert self.store
        in_use = {*map(id, self.running.values)}  # evicting those frees nothing
        for key, block in self.store.oldest_first():
            if id(block) not in in_use:
                self.store.evict(key, block)
                return True
        return False

    def evict(
        self,
        nbytes: float,
        candidates: Iterator[tuple[Any, Block]],
        move: Callable[[Any, Block], Block],
    ) -> dict[int, Block]:
        """Moves candidates that are worth it until `nbytes` are free. Returns the copies, by id."""
        copies, most = {}, _MOST_MOVED_SHARE * self.gpu.limit
        with suppress(MemoryError):  # the host is full, but the GPU may still hold the rest
            while nbytes > 0 and (candidate := next(candidates, None)):
                key, block = candidate
                if self.gpu.can_leave(block) and _LEAST_MOVED <= block.nbytes <= most:
                    copies[id(block)] = move(key, block)
                    nbytes -= block.nbytes
        return copies

    def excess(self) -> float:
        """By how many bytes all that is on the GPU cuts into the room for work."""
        return self.gpu.in_use - DEFAULT.gpu_held_share * self.gpu.limit

    def _evict_stored(self, store: BlockStore, coming: int) -> dict[int, Block]:
        held, limit = store.usage()
        if (excess := held + coming - limit) <= 0:
            return {}
        return self.evict(excess, iter(store.oldest_first()), store.evict)

    def _bring_back(
        self, store: BlockStore, blocks: list[Block], needed: int, is_whole: bool
    ) -> list[tuple[Block, Block]]:
        """Copies to the GPU those of the blocks that it has room for again."""
        gpu, copies, (held, limit) = self.gpu, [], store.usage()
        away, held = [block for block in blocks if gpu.was_spilled(block)], held + needed
        if not is_whole or held + sum(block.nbytes for block in away) > limit:
            limit *= _SETTLED_SHARE
        with gpu.selected():
            for block in away:
                if held + block.nbytes <= limit and (finish := gpu.start_copy(block, 0)):
                    copies.append((block, finish()))
                    held += block.nbytes
            if copies:
                gpu.wait()
        return copies


def _substitute(blocks: list[Block], copies: dict[int, Block]) -> None:
    blocks[:] = [copies.get(id(block), block) for block in blocks]
