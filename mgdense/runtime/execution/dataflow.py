"""Orders the steps of a program that has peers: each runs as soon as its inputs are there.

The plan's tokens bound what is in flight, exactly as they do among tasks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any, Protocol

import numpy as np

from mgdense.plan.programs.stages import AWAITED_BY_PEER, URGENT, ProgramId, WorkerProgram
from mgdense.plan.steps import Value

Message = tuple[int, list[ProgramId], Any]
"""A value's rank, its receivers, and the value."""


class Peers(Protocol):
    def send(self, messages: Sequence[Message]) -> None: ...

    def receive(self, wait: bool) -> dict[Value, Any]: ...

    def await_room(self) -> None:
        """Waits until the receivers have taken enough of what was sent."""


def aligned(blocks: Sequence[Any]) -> list[Any]:
    """A received array may start at any byte, and NumPy then takes loops that round otherwise."""
    blocks, copies = list(blocks), {}
    for number, block in enumerate(blocks):
        if isinstance(block, np.ndarray) and not block.flags.aligned:
            if id(block) not in copies:  # a block is given once for each of its crops
                copies[id(block)] = block.copy("K")
            blocks[number] = copies[id(block)]
    return blocks


def ready_steps(
    program: WorkerProgram,
    values: list[Any],
    peers: Peers,
    wait_for_stream: Callable[[], None] | None,
) -> Iterator[int]:
    """Yields each step's number. The caller puts the step's result in `values`."""
    waiters, missing, uses, priorities = program.dependencies
    missing, uses, code, left = missing.copy(), uses.copy(), program.code, len(missing)
    ready = sorted(x for x, count in zip(priorities, missing, strict=True) if not count)

    def publish(registers: list[int]) -> None:
        """Sends these values on, and queues the steps that waited for them."""
        found = ((program.sent.get(program.values[x]), x) for x in registers)
        if messages := [(*route, values[x]) for route, x in found if route]:
            peers.send(messages)
        for register in registers:
            if not uses[register]:
                values[register] = None
            for number in waiters[register]:
                missing[number] -= 1
                if not missing[number]:
                    heappush(ready, priorities[number])

    def receive() -> None:
        arrived = peers.receive(wait=not ready)
        registers = [program.registers[value] for value in arrived]
        for register, block in zip(registers, aligned([*arrived.values()]), strict=True):
            values[register] = block
        publish(registers)

    while left:
        receive()
        if not ready:
            continue
        priority, batch = ready[0][0], [heappop(ready)[-1]]
        while priority == URGENT and ready and ready[0][0] == URGENT:
            batch.append(heappop(ready)[-1])
        if priority == AWAITED_BY_PEER:
            peers.await_room()
        yield from batch
        # Dask's comms know nothing of our stream, so it is waited for before anything is sent,
        # and before anything that they allocated is freed.
        if wait_for_stream:
            wait_for_stream()
        for register in (x for number in batch for x in code[number].reads):
            uses[register] -= 1
            if not uses[register]:
                values[register] = None
        publish([code[number].result for number in batch])
        left -= len(batch)
