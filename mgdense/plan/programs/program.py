"""A program: the steps of a plan that one process runs, with all that a repeat does not change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from mgdense.expr.work import SetMemorySpace, Work
from mgdense.layout import Shape
from mgdense.plan.costs import scanned
from mgdense.plan.programs.in_place import in_place, shared_blocks
from mgdense.plan.steps import Plan, Step, Value, with_offsets
from mgdense.tuning import Tuning

_TO_GPU = SetMemorySpace("gpu")


class CompiledStep(NamedTuple):
    """A step, with registers in place of its values."""

    work: Work
    reads: tuple[int, ...]
    result: int
    frees: list[int]
    """What no later step reads. It is empty where the order of the steps is not fixed."""


@dataclass(frozen=True, eq=False)
class Program:
    """A run keeps its values in a list, and a value's *register* is its position there."""

    steps: Sequence[Step]
    inputs: list[Value]
    outputs: list[Value]
    stored: list[Value]
    """The inputs that are stored blocks, whose shapes a recomputation must not have changed."""
    tuning: Tuning
    received: Sequence[Value] = ()
    """What other workers send while it runs."""
    sent: Collection[Value] = ()
    shared: Collection[Value] = ()
    """Of a whole plan: the blocks whose memory has more than one owner once it has run."""

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached properties, which the receiver works out for itself."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def exchanges(self) -> bool:
        """Whether it has peers. Its steps then run as they become ready, and not in order."""
        return bool(self.received or self.sent)

    @cached_property
    def only_fetches(self) -> bool:
        """Whether every result goes to NumPy, so that no step leaves anything on a GPU."""
        return not self.exchanges and all(step.output.on_host for step in self.steps)

    @cached_property
    def values(self) -> list[Value]:
        return [*self.inputs, *self.received, *[step.output for step in self.steps]]

    @cached_property
    def registers(self) -> dict[Value, int]:
        return {value: register for register, value in enumerate(self.values)}

    @cached_property
    def code(self) -> list[CompiledStep]:
        register = self.registers.__getitem__
        works = in_place(self.steps, {*self.outputs, *self.sent}, not self.exchanges)
        code = [
            CompiledStep(work, tuple(map(register, step.inputs)), register(step.output), [])
            for step, work in zip(self.steps, works, strict=True)
        ]
        for value, number in () if self.exchanges else self.last_reads.items():
            code[number].frees.append(register(value))
        return code

    @cached_property
    def last_reads(self) -> dict[Value, int]:
        """For each intermediate result, the last step that reads it."""
        private = {step.output for step in self.steps}.difference(self.outputs)
        return {x: n for n, step in enumerate(self.steps) for x in step.inputs if x in private}

    @cached_property
    def output_registers(self) -> list[int]:
        return [self.registers[value] for value in self.outputs]

    @cached_property
    def read_inputs(self) -> list[int]:
        """The registers of the inputs, without the offsets of crops."""
        return sorted({x for step in self.code for x in step.reads if x < len(self.inputs)})

    @cached_property
    def stored_shapes(self) -> list[tuple[int, Shape]]:
        return [(self.registers[value], value.shape) for value in self.stored]

    @cached_property
    def crops(self) -> list[tuple[int, int, Shape]]:
        """For each input that is cropped: its register, that of its offsets, and the shape."""
        crops = ((self.registers[x], x.crop) for x in self.inputs if x.crop)
        return [(register, self.registers[x.offsets], x.shape) for register, x in crops]

    @cached_property
    def scans(self) -> dict[int, list[int]]:
        """By step, the registers that are worth copying from host memory to the GPU for it.

        An urgent step must not wait for a copy, so it reads its blocks where they are.
        """
        found = ((n, scanned(step)) for n, step in enumerate(self.steps) if not step.urgent)
        return {n: [self.registers[x] for x in blocks] for n, blocks in found if blocks}

    @cached_property
    def scanned_inputs(self) -> list[int]:
        return sorted({x for scan in self.scans.values() for x in scan if x < len(self.inputs)})

    @cached_property
    def wanted_on_gpu(self) -> list[int]:
        """The registers of the blocks that are persisted with `where="gpu"`."""
        return [step.reads[0] for step in self.code if step.work == _TO_GPU]

    @cached_property
    def next_loads(self) -> dict[int, int]:
        """For each step that reads a block from a file, the next such step."""
        loads = [n for n, x in enumerate(self.steps) if x.work.reads_file and not x.on_host]
        return dict(pairwise(loads))

    @cached_property
    def long_lived(self) -> set[int]:
        """The registers of the outputs, and of results that wait while other slots have a turn."""
        turns = [*accumulate((a.slot != b.slot for a, b in pairwise(self.steps)), initial=0)]
        made = {step.output: turn for step, turn in zip(self.steps, turns, strict=False)}
        waiting = (x for x, number in self.last_reads.items() if turns[number] > made[x])
        return {self.registers[x] for x in (*self.outputs, *waiting)}


def program_of(plan: Plan, steps: Sequence[Step], outputs: list[Value] | None = None) -> Program:
    """By default its outputs are whatever the rest of the plan needs from it."""
    reads = Counter([x for step in steps for x in step.inputs])
    if outputs is None:
        everywhere = plan.derived(_uses)
        outputs = [step.output for step in steps if everywhere[step.output] > reads[step.output]]
    made = {step.output for step in steps}
    inputs = [x for x in reads if x not in made]
    used = {x for step in steps if step.work.reads_values for x in step.inputs}
    stored = [x for x in inputs if x in used and x in plan.given and plan.given[x].kind == "block"]
    return Program(steps, with_offsets(inputs), outputs, stored, plan.limits.tuning)


def _uses(plan: Plan) -> Counter[Value]:
    return Counter([*plan.outputs, *[x for step in plan.steps for x in step.inputs]])


def whole_program(plan: Plan) -> Program:
    """The plan as one process runs it."""
    wanted = {*plan.outputs}
    outputs = [step.output for step in plan.steps if step.output in wanted]
    return replace(program_of(plan, plan.steps, outputs), shared=shared_blocks(plan))
