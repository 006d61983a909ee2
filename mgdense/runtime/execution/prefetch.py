"""Keeps a GPU busy through a program whose blocks do not all lie on it.

The next step's blocks are copied in a second stream, from host memory or a file, while this step
runs. Once the GPU is full, the program's results go to host memory until there is room for that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from mgdense.backends.base import Block, BoundWork
from mgdense.expr.work import Load
from mgdense.plan.programs.program import Program
from mgdense.runtime.execution.memory import MemoryManager

if TYPE_CHECKING:
    from mgdense.backends.cuda.transfers.spill import Transfer


class Prefetcher:
    """Serves one run of a program, inside the back end's `active()`."""

    def __init__(
        self, memory: MemoryManager, program: Program, values: list[Any], reserved: int
    ) -> None:
        """It leaves `reserved` bytes of the GPU free, beside the room for the steps' results."""
        self._memory, self._gpu, self._program, self._values = memory, memory.gpu, program, values
        self._reserved, self._overflows = reserved, memory.gpu.overflows
        self._copies: dict[int, Transfer] = {}
        """By register."""
        self._loads: dict[int, Transfer] = {}
        """By step."""
        self._begun: set[int] = set()
        self._results: list[int] = []
        """The registers that have not been considered for host memory, oldest first."""
        self._target = 0
        """The step for which blocks are being prefetched."""
        self._refused = math.inf

    def __enter__(self) -> Prefetcher:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # Memory that is being filled must not be freed.
        while transfers := self._copies or self._loads:
            with suppress(Exception):  # the program has failed already, or has no use for it
                transfers.pop(next(iter(transfers)))()
        if not kind and self._gpu.overflows > self._overflows:
            self._spill_results()

    def run(self, number: int, step: BoundWork) -> Any:
        """Runs a step, and starts the transfers for the next."""
        program, gpu, loads = self._program, self._gpu, self._loads
        _, reads, register, _ = program.code[number]
        if gpu.overflows > self._overflows:
            self._spill_results()
        self._begun.add(number)
        due = program.next_loads.get(number)
        if number in loads:
            # A source that cannot seek is read one block at a time.
            if due and cast(Load, program.code[due].work).source.seekable:
                self._start_load(number, due)
            result = loads.pop(number)()
        elif gpu.uses_host or self._copies:
            result = step(self._prefetched_inputs(number))
        else:
            result = step([*map(self._values.__getitem__, reads)])
        if due and due not in loads:
            self._start_load(number, due)
        self._results.append(register)
        return result

    def _spill_results(self) -> None:
        def newest_first() -> Iterator[tuple[int, Block]]:
            while self._results:
                if (register := self._results.pop()) in self._program.long_lived:
                    yield register, self._values[register]

        def move(register: int, block: Block) -> Block:
            self._gpu.wait()
            self._values[register], self._refused = self._gpu.to_host(block), math.inf
            return self._values[register]

        self._memory.evict(self._memory.excess() - self._bytes_in_flight(), newest_first(), move)

    def _prefetched_inputs(self, number: int) -> list[Any]:
        """The step's inputs, with copies on the GPU of those in host memory if there is room."""
        program, copies, now = self._program, self._copies, self._scanned_in_host(number)
        target = self._target
        while target < len(program.steps) and (
            target in self._begun or {*self._scanned_in_host(target)} <= {*now}
        ):
            target += 1
        self._target, later = target, self._scanned_in_host(target)
        # Copies for the steps in between are kept, or a block would be copied for each of them.
        between = range(number + 1, target)
        for register in [x for x in copies if x not in now + later]:
            readers = (n for n in between if register in program.scans.get(n, ()))
            if self._begun.issuperset(readers):
                copies.pop(register)()
        for register in (*now, *later):
            if register not in copies:
                start = partial(self._gpu.start_copy, self._values[register])
                steps = [number] if register in now else [number, *between, target]
                if transfer := self._try(start, register, steps):
                    copies[register] = transfer
        return [
            copies[x]() if x in now and x in copies else self._values[x]
            for x in program.code[number].reads
        ]

    def _start_load(self, number: int, due: int) -> None:
        work, _, register, _ = self._program.code[due]
        start = partial(self._gpu.start_load, cast(Load, work))
        if transfer := self._try(start, register, range(number + 1, due)):
            self._loads[due] = transfer

    def _try(
        self, start: Callable[[int], Transfer | None], register: int, steps: Sequence[int]
    ) -> Transfer | None:
        """Starts a transfer if that leaves room for the results of these steps.

        RMM logs each allocation that it refuses, so no request as large is made again.
        """
        program = self._program
        spare = self._reserved + max((program.steps[n].output.nbytes for n in steps), default=0)
        wanted = self._bytes_in_flight() + program.values[register].nbytes + spare
        if wanted >= self._refused:
            return None
        if (transfer := start(spare)) is None:
            self._refused = wanted
        return transfer

    def _bytes_in_flight(self) -> int:
        registers = [*self._copies, *(self._program.code[n].result for n in self._loads)]
        return sum(self._program.values[x].nbytes for x in registers)

    def _scanned_in_host(self, number: int) -> list[int]:
        scanned = self._program.scans.get(number, ())
        return [x for x in scanned if self._gpu.in_host(self._values[x])]
