"""Runs plans in this process, with no cluster."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

from mgdense.backends.base import Allowance, Backend, Block, Device, WorkerInfo
from mgdense.backends.factory import make_backend
from mgdense.backends.machine import host
from mgdense.backends.machine.detect import importing_main
from mgdense.plan.costs import peak_bytes
from mgdense.plan.programs.in_place import shared_blocks
from mgdense.plan.programs.loop_body import Body
from mgdense.plan.programs.program import Program, whole_program
from mgdense.plan.programs.rounds import loop_programs
from mgdense.plan.steps import Plan, Step, Value
from mgdense.progress import tracked
from mgdense.runtime.base import Item, Location, Runtime, Steps
from mgdense.runtime.execution import host_memory
from mgdense.runtime.execution.executor import Executor, run_each
from mgdense.runtime.execution.loops import Loop
from mgdense.runtime.execution.memory import MemoryManager
from mgdense.tuning import DEFAULT

if TYPE_CHECKING:
    from mgdense.backends.cuda.backend import CudaBackend


class Held:
    """A block that the runtime can move, and take back when it closes."""

    def __init__(self, block: Block, is_ours: bool) -> None:
        self.block = block
        self.is_ours = is_ours
        """False if its memory is another library's."""
        self.is_shared = not is_ours
        """Whether anything but one stored array has ever had it, or a view of its memory."""


class HeldBlocks(weakref.WeakValueDictionary[int, Held]):
    def all(self) -> list[Held]:
        """Oldest first. Other threads may add to them meanwhile."""
        return [held for reference in self.valuerefs() if (held := reference())]


class HeldStore:
    """The held blocks, as the memory manager's list."""

    def __init__(self, gpu: CudaBackend, held: HeldBlocks) -> None:
        self._gpu, self._held = gpu, held

    def usage(self) -> tuple[float, float]:
        return self._gpu.in_use, DEFAULT.gpu_held_share * self._gpu.limit

    def oldest_first(self) -> list[tuple[Held, Block]]:
        ours = [(held, held.block) for held in self._held.all() if held.is_ours]
        return [pair for pair in ours if self._gpu.can_leave(pair[1])]

    def evict(self, key: Held, block: Block) -> Block:
        key.block = self._gpu.to_host(block)
        return key.block

    def replace(self, copies: Sequence[tuple[Block, Block]]) -> None:
        by_id = {id(block): copy for block, copy in copies}
        for held in self._held.all():
            if id(held.block) in by_id:
                held.block = by_id[id(held.block)]


class Embedded(Runtime):
    def __init__(
        self,
        device: Device,
        threads: int | None,
        stream: Any,
        pool_size: Callable[[int], int | None],
    ) -> None:
        super().__init__(device, threads, n_workers=1)
        self._stream, self._allowance = stream, Allowance(host_memory.room, pool_size)
        self._held = HeldBlocks()
        if not importing_main():
            _ = self.worker_memory  # now, so that the GPU is the current one, and errors are prompt

    @cached_property
    def backend(self) -> Backend:
        return make_backend(self.device, self.cpu.threads, self._allowance, stream=self._stream)

    @cached_property
    def _executor(self) -> Executor:
        if self.backend.device == "cpu":
            return Executor(self.backend, self.backend)
        store = HeldStore(self._gpu, self._held)
        return Executor(self.backend, self.cpu, MemoryManager(self._gpu, store))

    @property
    def _gpu(self) -> CudaBackend:
        return cast("CudaBackend", self.backend)

    @cached_property
    def _memory(self) -> int:  # type: ignore[override]
        return self.backend.info().memory

    @cached_property
    def _host_memory(self) -> int:  # type: ignore[override]
        return host.total_bytes() if self.device == "cuda" else 0

    def hold(self, block: Block, is_ours: bool = False) -> Held:
        held = Held(block, is_ours)
        self._held[id(held)] = held
        return held

    def run(self, plan: Plan, values: dict[Value, Any]) -> None:
        program, memory = plan.derived(whole_program), self._executor.memory
        inputs = [values[x] if x.on_host else values[x].block for x in program.inputs]
        for value in program.shared:  # before a user's function can keep a block and then fail
            if value in values:
                values[value].is_shared = True
        if memory:
            memory.prepare(program, inputs, partial(plan.derived, peak_bytes), is_whole=True)
        run = self._run_with_progress if self.progress else self._executor.run
        for output, result in zip(program.outputs, run(program, inputs), strict=True):
            values[output] = result if output.on_host else self.hold(result, is_ours=True)
            if output in program.shared:
                values[output].is_shared = True
        if memory:
            memory.restore_room()

    def repeat(
        self, body: Body, inputs: list[Any], steps: int, show: Callable[[int], None]
    ) -> Steps:
        if isinstance(programs := loop_programs(body), str):
            return Steps(inputs, 0, cause=programs)
        (program,), given = programs, dict(zip(body.inputs, inputs, strict=True))
        for value in body.plan.derived(shared_blocks).union(body.results).intersection(given):
            if not value.on_host:
                given[value].is_shared = True

        def tick(count: int) -> bool:
            show(count)
            return True

        blocks = [given[x] if x.on_host else given[x].block for x in program.inputs]
        (outcome, *small), kept = Loop(self._executor, program, blocks).run(steps, tick)
        state = dict(zip(program.returned[1:], small, strict=True))
        # Two parts of the state may have one block.
        state |= {x: self.hold(block, True) for x, block in zip(program.kept, kept, strict=True)}
        for value in program.kept:
            state[value].is_shared = True
        if memory := self._executor.memory:
            memory.restore_room()
        return Steps([*map(state.get, body.state)], int(outcome[0]), bool(outcome[1]))

    def postponed(self, plan: Plan, values: dict[Value, Any]) -> Callable[[], None]:
        """Prepares a plan whose steps read only `values`. Returns the call that runs it."""
        backend, starts = self.backend, {}
        with backend.active():
            for step in plan.steps:
                inputs = [values[x] if x.on_host else values[x].block for x in step.inputs]
                starts[step.output] = backend.postponed(step.work, inputs)

        def run() -> None:
            with backend.active():
                results = {output: start() for output, start in starts.items()}
            # They are listed only when finished, or another thread could evict one too soon.
            for output, result in results.items():
                values[output] = self.hold(result, is_ours=True)

        return run

    def _run_with_progress(self, program: Program, inputs: Sequence[Block]) -> list[Any]:
        begun, steps = list[Step](), program.steps
        with tracked((step.label for step in steps), lambda: len(steps) - max(len(begun) - 1, 0)):
            return self._executor.run(program, inputs, begun.append)

    def map(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        return run_each(self.cpu.threads, function, items)

    def route(self, plan: Plan) -> str:
        return "embedded"

    def room(self, needed: int) -> int:
        return min(self.backend.room(needed), self.tuning.free_bytes)

    def host_room(self) -> int:
        return min(self.host_memory, self._gpu.host.room()) if self.host_memory else 0

    def room_to_keep(self, needed: int) -> int:
        room = self.room(needed)
        return room if room >= needed else room + self.host_room()

    def can_hold(self, nbytes: int) -> bool:
        needed = int(nbytes / self.tuning.stored_share)
        room = min(self.worker_memory, self.room(needed))
        return needed <= room or needed <= room + self.host_room()

    def would_store(self, nbytes: int, scratch: int) -> bool:
        return self.can_hold(nbytes + scratch)

    def locations(self, handles: Sequence[Held]) -> list[Location | None]:
        in_host = self._gpu.in_host
        return [Location.HOST if in_host(x.block) else Location.GPU for x in handles]

    def default_parts(self, nbytes: int) -> int:
        """One, unless the array could be stored only with a part of it in host memory."""
        if self.device == "cpu" or nbytes <= self.tuning.one_block_share * self.worker_memory:
            return 1
        could_be_stored = nbytes <= self.worker_memory + self.host_memory
        return self.bounded_parts(nbytes, self.block_bytes) if could_be_stored else 1

    def file_parts(self, nbytes: int) -> int:
        parts = super().file_parts(nbytes)
        # One block is fastest, and host memory can take a filtered copy of it.
        most = min(self.tuning.one_block_share * self.worker_memory, self.host_memory / 2)
        return 1 if nbytes <= most else parts

    def workers(self) -> tuple[WorkerInfo, ...]:
        return (self.backend.info(),)

    def close(self) -> None:
        self.closed = True
        for held in self._held.all():
            held.block = None
        if "backend" in vars(self):
            self.backend.close()
        # The pool goes with the last reference to the back end, and bound steps have some too.
        self.backend, self._executor = self.cpu, Executor(self.cpu, self.cpu)
