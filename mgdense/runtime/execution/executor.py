"""The one loop that runs steps: embedded, on the client, in a direct call and in a Dask task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import add
from typing import Any, cast
from weakref import WeakKeyDictionary

from mgdense.backends.base import Backend, Block, BoundWork, without_float_warnings
from mgdense.backends.loading import readers
from mgdense.errors import DataLostError
from mgdense.expr.work import Work
from mgdense.plan.programs.program import Program
from mgdense.plan.programs.stages import WorkerProgram
from mgdense.plan.steps import Step
from mgdense.runtime.base import Item
from mgdense.runtime.execution.dataflow import Peers, aligned, ready_steps
from mgdense.runtime.execution.memory import MemoryManager
from mgdense.runtime.execution.prefetch import Prefetcher


class Executor:
    """Runs programs on one back end, from any number of threads. A GPU's has a memory manager."""

    def __init__(self, backend: Backend, cpu: Backend, memory: MemoryManager | None = None) -> None:
        self.backend, self.cpu, self.memory = backend, cpu, memory
        # They are kept here, so that a program holds no back end and can be pickled.
        self._bound: WeakKeyDictionary[Program, list[BoundWork | None]] = WeakKeyDictionary()

    @without_float_warnings
    def run(
        self,
        program: Program,
        inputs: Sequence[Block],
        on_step: Callable[[Step], None] | None = None,
        peers: Peers | None = None,
    ) -> list[Any]:
        """Returns the outputs, once the stream has finished them.

        `on_step` is called before each step, and raises to stop the program.
        """
        values = aligned(inputs) + [None] * (len(program.values) - len(inputs))
        for register, shape in program.stored_shapes:
            if values[register].shape != shape:
                raise DataLostError(
                    f"a block of shape {shape} was lost, and came back as {values[register].shape} "
                    "when it was recomputed, so its source has changed; make the array again"
                )
        for register, offsets, shape in program.crops:
            starts = values[offsets].tolist()
            values[register] = values[register][*map(slice, starts, map(add, starts, shape))]
        order: Iterable[int] = range(len(program.code))
        memory, reserved = self.memory, 0
        if peers and program.exchanges:
            program = cast(WorkerProgram, program)
            order = ready_steps(program, values, peers, memory.gpu.wait if memory else None)
            reserved = program.incoming_bytes
        if memory is None:
            self._run_steps(program, values, order, on_step, None)
            return [*map(values.__getitem__, program.output_registers)]
        outer, memory.running.values = memory.running.values, values
        try:
            if program.only_fetches and not memory.gpu.uses_host:
                with memory.gpu.active(waits=False):  # each fetch has waited
                    self._run_steps(program, values, order, on_step, None)
            else:
                with memory.gpu.active(), Prefetcher(memory, program, values, reserved) as ahead:
                    self._run_steps(program, values, order, on_step, ahead)
        finally:
            memory.running.values = outer
        return [*map(values.__getitem__, program.output_registers)]

    def _run_steps(
        self,
        program: Program,
        values: list[Any],
        order: Iterable[int],
        on_step: Callable[[Step], None] | None,
        prefetcher: Prefetcher | None,
    ) -> None:
        code, read = program.code, values.__getitem__
        if (bound := self._bound.get(program)) is None:
            bound = self._bound[program] = [None] * len(code)
        for number in order:
            work, reads, result, frees = code[number]
            if on_step:
                on_step(program.steps[number])
            # Binding at the first use lets the GPU start while later steps are still unbound.
            if (step := bound[number]) is None:
                step = bound[number] = self._bind(program, program.steps[number], work)
            if prefetcher:
                values[result] = prefetcher.run(number, step)
            else:
                values[result] = step([*map(read, reads)])
            for register in frees:
                values[register] = None

    def _bind(self, program: Program, step: Step, work: Work) -> BoundWork:
        if step.on_host:
            return self.cpu.tuned(program.tuning).bind(work)
        fetch = step.output.on_host and self.memory is not None
        return self.backend.tuned(program.tuning).bind(work, fetch=fetch)


def run_each(
    threads: int | None, function: Callable[[Any], Item], items: Sequence[Any]
) -> list[Item]:
    with readers(threads) as pool:
        return list(pool.map(function, items))
