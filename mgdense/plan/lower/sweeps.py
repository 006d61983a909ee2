"""Orders a plan whose files do not fit in memory as sweeps, each over the blocks in turn.

Every step that can use a block runs while it is loaded. A step that must wait for other blocks, as
centring waits for a mean, reads it again in the next sweep. The arithmetic is the same.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from mgdense.expr.recursion import Recursion, call_each, trampoline
from mgdense.plan.lower.builder import PlanBuilder
from mgdense.plan.steps import Limits, Step, Value


class _Turn(NamedTuple):
    """The time during which one block is loaded."""

    sweep: int
    slot: int


def is_swept(steps: list[Step], outputs: list[Value], limits: Limits) -> bool:
    """Whether some worker could not hold all that it reads from files."""
    loaded, kept = Counter[int | None](), set(outputs)
    for step in steps:
        if step.work.reads_file and step.output not in kept:
            loaded[limits.worker(step.slot)] += step.output.nbytes
    return max(loaded.values(), default=0) > limits.loaded_bytes


def in_sweeps(builder: PlanBuilder, steps: list[Step], outputs: list[Value]) -> list[Step]:
    """Reorders `steps`, which are depth first, unless each worker can hold all that it reads."""
    if not is_swept(steps, outputs, builder.limits):
        return steps
    sweeps = _Sweeps(builder, set(outputs))
    for step in steps:
        sweeps.add(step)
    return builder.depth_first([*sorted(sweeps.turns, key=sweeps.turns.__getitem__), *outputs])


class _Sweeps:
    def __init__(self, builder: PlanBuilder, kept: set[Value]) -> None:
        self._builder, self._kept = builder, kept
        self.turns: dict[Value, _Turn] = {}
        """The turn of each value that derives from a file and is held until its last use."""
        self._transient: dict[Value, tuple[Step, Value | None]] = {}
        """Loaded blocks and values as large, each with the last held value that it waits for."""
        self._made: dict[Value, dict[_Turn, Value]] = {}

    def add(self, step: Step) -> None:
        awaited = (self._transient[x][1] if x in self._transient else x for x in step.awaited)
        held = (x for x in awaited if x is not None and x in self.turns)
        last = max(held, key=self.turns.__getitem__, default=None)
        reads = any(x in self._transient for x in step.inputs)
        is_large = step.work.reads_file or (reads and step.work.is_block_sized)
        if is_large and not step.output.on_host and step.output not in self._kept:
            self._transient[step.output] = step, last
        elif reads:
            (sweep, reached), slot = self.turns[last] if last else (0, 0), step.slot or 0
            self.turns[step.output] = turn = _Turn(sweep + (slot < reached), slot)
            inputs = tuple(trampoline(self._in_turn(x, turn, last)) for x in step.inputs)
            self._builder.steps[step.output] = step._replace(inputs=inputs)
        elif last:
            self.turns[step.output] = self.turns[last]

    def _in_turn(self, value: Value, turn: _Turn, last: Value | None) -> Recursion[Value]:
        """A transient value, made again for each turn that reads it."""
        if value not in self._transient:
            return value
        if turn not in (made := self._made.setdefault(value, {})):
            step = self._transient[value][0]
            output = Value(value.shape, value.dtype, value.order, value.slot, False)
            made[turn] = output = output if made else value
            # Otherwise a worker that waits for the others would load its whole next sweep.
            waits = (last,) if last and turn.sweep and not step.inputs else ()
            self._builder.steps[output] = step._replace(
                inputs=(yield from call_each(self._in_turn(x, turn, last) for x in step.inputs)),
                output=output,
                after=(*step.after, *waits),
            )
        return made[turn]
