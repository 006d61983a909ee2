"""The one loop that runs steps: embedded, on the client, in a direct call and in a Dask task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import add
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from mgdense.backends.base import Backend, Block, BoundWork, Repeated, without_float_warnings
from mgdense.backends.loading import readers
from mgdense.errors import DataLostError
from mgdense.expr.work import Work
from mgdense.plan.programs.program import Program
from mgdense.plan.programs.stages import WorkerProgram
from mgdense.plan.steps import Step, Value
from mgdense.runtime.base import Item
from mgdense.runtime.execution.dataflow import Peers, aligned, ready_steps
from mgdense.runtime.execution.memory import MemoryManager
from mgdense.runtime.execution.prefetch import Prefetcher

if TYPE_CHECKING:
    from mgdense.backends.cuda.backend import CudaBackend


class Executor:
    """Runs programs on one back end, from any number of threads. A GPU's has a memory manager."""

    def __init__(self, backend: Backend, cpu: Backend, memory: MemoryManager | None = None) -> None:
        self.backend, self.cpu, self.memory = backend, cpu, memory
        # They are kept here, so that a program holds no back end and can be pickled.
        self._bound: WeakKeyDictionary[Program, list[BoundWork | None]] = WeakKeyDictionary()
        self._wholes: WeakKeyDictionary[Program, BoundWork | None] = WeakKeyDictionary()
        self._loops: WeakKeyDictionary[Program, Callable[..., Repeated]] = WeakKeyDictionary()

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
        values = _registers(program, inputs)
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
            elif not memory.gpu.uses_host and (whole := self._whole(program)):
                return self._run_whole(whole, program, values, on_step)
            else:
                with memory.gpu.active(), Prefetcher(memory, program, values, reserved) as ahead:
                    self._run_steps(program, values, order, on_step, ahead)
        finally:
            memory.running.values = outer
        return [*map(values.__getitem__, program.output_registers)]

    def _whole(self, program: Program) -> BoundWork | None:
        """Replays all steps as one, if the launches would otherwise cost more than the work."""
        if program not in self._wholes:
            gpu, made = self._gpu(program), sum(step.output.nbytes for step in program.steps)
            is_small = len(program.steps) > 1 and made <= program.tuning.unchecked_bytes
            reads = [program.values[x] for x in program.read_inputs]
            run = _unrecorded(gpu, program, reads, program.outputs)
            suits = is_small and _can_replay(gpu, program)
            self._wholes[program] = gpu.bind_whole(run) if suits else None
        return self._wholes[program]

    def _run_whole(
        self,
        whole: BoundWork,
        program: Program,
        values: list[Any],
        on_step: Callable[[Step], None] | None,
    ) -> list[Any]:
        for step in program.steps if on_step else ():
            cast(Any, on_step)(step)
        with (gpu := self.backend).active():
            results = whole([*map(values.__getitem__, program.read_inputs)])
            pairs = zip(program.outputs, results, strict=True)
            return [gpu.on_host(result) if value.on_host else result for value, result in pairs]

    def repeat(
        self,
        program: Program,
        state: list[Value],
        outputs: list[Value],
        given: Mapping[Value, Any],
        steps: int,
        tick: Callable[[int], bool],
    ) -> Repeated:
        """Repeats a program whose `outputs` are the next `state`, and perhaps a flag that ends it.

        It takes only those steps that a GPU can take with no work on the host, which may be none.
        """
        blocks = [given[x] for x in state]
        if not self.memory or self.memory.gpu.uses_host or any(x.on_host for x in outputs):
            return Repeated(blocks, 0)
        if not (_can_replay(gpu := self._gpu(program), program) and all(x.nbytes for x in state)):
            return Repeated(blocks, 0)
        inputs = _registers(program, [given[x] for x in program.inputs])
        read = {program.values[x]: inputs[x] for x in program.read_inputs}
        read |= {x: given[x] for x in outputs if x in given}
        constants = {x: block for x, block in read.items() if x not in state}
        if program not in self._loops:
            run = _unrecorded(gpu, program, [*state, *constants], outputs)
            self._loops[program] = gpu.bind_loop(run)
        with gpu.active():
            return self._loops[program](blocks, [*constants.values()], steps, tick)

    def _gpu(self, program: Program) -> CudaBackend:
        return cast("CudaBackend", self.backend.tuned(program.tuning))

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
            self._bound[program] = [None] * len(code)
            with self.backend.tuned(program.tuning).first_run(program.steps):
                return self._run_steps(program, values, order, on_step, prefetcher)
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


def _registers(program: Program, inputs: Sequence[Block]) -> list[Any]:
    """A run's values, with the inputs checked and cropped."""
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
    return values


def _can_replay(gpu: CudaBackend, program: Program) -> bool:
    """Whether each step can be, and none needs a result on the host."""
    fetched = {step.output for step in program.steps if step.output.on_host}
    stays = all(not x.on_host and fetched.isdisjoint(x.inputs) for x in program.steps)
    return stays and not program.exchanges and all(gpu.can_replay(x.work) for x in program.steps)


def _unrecorded(
    backend: Backend, program: Program, inputs: list[Value], outputs: list[Value]
) -> BoundWork:
    """All steps as one function, for a recording. It does not keep the program alive."""
    steps, code, named = program.steps, program.code, program.values

    def run(blocks: Sequence[Block]) -> tuple[Block, ...]:
        values = dict(zip(inputs, blocks, strict=True))
        with backend.first_run(steps):
            for step, (work, _, _, frees) in zip(steps, code, strict=True):
                values[step.output] = backend.run(work, [values[x] for x in step.inputs])
                for register in frees:
                    del values[named[register]]
        return tuple([values[x] for x in outputs])

    return run


def run_each(
    threads: int | None, function: Callable[[Any], Item], items: Sequence[Any]
) -> list[Item]:
    with readers(threads) as pool:
        return list(pool.map(function, items))
