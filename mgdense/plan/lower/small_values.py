"""Moves work on small values from the client to the GPU that their inputs are on.

Lowering gives the client all such work. That suits the results of several blocks, which pass
through a host anyway. Those of the first slot alone need not leave its GPU between two passes.

Work that rounds otherwise in NumPy runs on the side that its inputs have, so its bits do not depend
on what is cached or wanted. Exact work runs wherever that saves a transfer.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from mgdense.expr.formula import Elements, Fused
from mgdense.expr.operations import Side
from mgdense.expr.window import Window
from mgdense.expr.work import Alias, Assemble, Fetch, Upload, Work
from mgdense.layout import Order, Shape, whole
from mgdense.plan.steps import Limits, Step, Value


class SmallValues:
    """A plan's steps, with a *twin* on the GPU for each small value that is made there."""

    def __init__(
        self,
        steps: Sequence[Step],
        given: Mapping[Value, Side],
        wanted: Collection[Value],
        limits: Limits,
    ) -> None:
        """`given` has the sides of the small inputs. The `wanted` results should stay on a GPU."""
        self.sides = dict(given)
        self.steps: dict[Value, Step] = {}
        """By output. Those that nothing needs are still among them."""
        self._limits = limits
        self._twins: dict[Value, Value] = {}
        self._in_c_order: dict[Value, Value] = {}
        self._views: set[Value] = set()  # what may share a stored block's memory
        moved = self._choose(steps, wanted)
        for step in steps:
            if step.output in moved:
                self._move(step)
            else:
                self._add(self._reading_twins(step))

    def cached(self, value: Value) -> Value | None:
        """What to keep of an intermediate result, or None if it is only a view of a block."""
        twin = self._twins.get(value, value)
        return None if twin in self._views else twin

    def owned(self, value: Value) -> Value:
        """The value where it is made, in memory that no other array has."""
        twin = self._twins.get(value, value)
        return self._copy(twin, twin.order or "C", False) if twin in self._views else twin

    def _choose(self, steps: Sequence[Step], wanted: Collection[Value]) -> set[Value]:
        """Notes each small value's side. Returns the values to make on the GPU."""
        sides, near, bound = self.sides, set[Value](), set[Value]()
        for step in (x for x in steps if x.output.on_host):
            made, work = step.output, step.work
            if step.on_host:
                side = max((sides.get(x, Side.HOST) for x in step.inputs), default=Side.ANY)
            elif type(work) is Fetch and work.values.plain and step.inputs[0] in sides:
                side = sides[step.inputs[0]]
            else:
                side = Side.GPU if step.slot == 0 else Side.HOST
            can_move = work.can_stay_on_gpu and all(x.nbytes for x in (made, *step.inputs))
            sides[made] = Side.HOST if side is Side.GPU and not can_move else side
            if not can_move or side is Side.HOST:
                continue
            if not step.on_host or (work.is_exact and not near.isdisjoint(step.inputs)):
                near.add(made)
            elif side is Side.GPU and not work.is_exact:
                near.add(made)
                bound.add(made)
        moved = bound | near.intersection(wanted)
        for step in reversed(steps):
            if step.output in moved or not step.on_host:
                moved.update(near.intersection(self._read_on_gpu(step)))
        return moved

    def _read_on_gpu(self, step: Step) -> Sequence[Value]:
        """The inputs that the step would take as they lie on the first worker's GPU."""
        if self._limits.worker(step.slot):
            return ()
        if step.work.can_stay_on_gpu or type(step.work) is Upload:
            return step.inputs
        return [*step.work.elements_read(step.inputs)]

    def _add(self, step: Step) -> None:
        shares = not (step.work.is_new or step.output.on_host)
        if shares and any(x in self._views or x not in self.steps for x in step.inputs):
            self._views.add(step.output)
        self.steps[step.output] = step

    def _move(self, step: Step) -> None:
        value, work = step.output, step.work
        on_gpu = self._reading_twins(step._replace(on_host=False))
        if type(work) is Fetch:
            # A view of a part would keep the whole block alive.
            is_whole = bool(work.values.plain) and value.nbytes == step.inputs[0].nbytes
            work = Assemble.of(work.values, work.order, in_transit=is_whole)
            on_gpu = on_gpu._replace(label="view" if is_whole else "map", work=work)
        elif step.on_host and not work.is_exact:
            on_gpu = self._without_views(on_gpu)
        twin = self._twins[value] = Value(value.shape, value.dtype, value.order, 0, False)
        self._add(on_gpu._replace(output=twin))
        value.slot = 0
        self.steps[value] = Step("fetch", Alias(), (twin,), value, False)

    def _without_views(self, step: Step) -> Step:
        """Copies the slices and transposes that a product or a reduction reads.

        Its bits depend on its operands' strides, and a cached operand would be in C order.
        """
        inputs, copies = [*step.inputs], dict[tuple[Elements, Shape], Elements]()

        def dense(read: Elements, shape: Shape) -> Elements:
            source, window = inputs[read.input], Window(shape, read.axes)
            dims = [x.dim for x in read.axes if x.dim is not None and shape[x.dim] > 1]
            if not dims or (dims == sorted(dims) and window.region() == whole(source.shape)):
                return read
            if (key := (read, shape)) not in copies:
                copies[key] = Elements(len(inputs), Window.onto(whole(shape)).axes)
                values = Fused.reading(0, source.shape, source.dtype).through(window)
                inputs.append(self._copy(source, "C", False, values))
            return copies[key]

        work = step.work.with_formulas(lambda x: x.with_reads(lambda y: dense(y, x.shape)))
        return step._replace(work=work, inputs=tuple(inputs))

    def _reading_twins(self, step: Step) -> Step:
        if step.on_host or not (read := self._twins.keys() & self._read_on_gpu(step)):
            return step
        if type(work := step.work) is Upload:
            source = self._twins[step.inputs[0]]
            copy = self._copy(source, work.order, may_view=source not in self._views)
            return self.steps.pop(copy)._replace(output=step.output, after=step.after)
        inputs = tuple(self._operand(x, work) if x in read else x for x in step.inputs)
        return step._replace(inputs=inputs)

    def _operand(self, value: Value, reader: Work) -> Value:
        """A NumPy operand is uploaded in C order, and cuBLAS's bits depend on the order."""
        twin = self._twins[value]
        if (
            reader.is_view
            or twin.order != "F"
            or max(twin.shape, default=1) == math.prod(twin.shape)
        ):
            return twin
        if twin not in self._in_c_order:
            self._in_c_order[twin] = self._copy(twin, "C", False)
        return self._in_c_order[twin]

    def _copy(
        self, source: Value, order: Order, may_view: bool, values: Fused | None = None
    ) -> Value:
        values = values or Fused.reading(0, source.shape, source.dtype)
        copy = Value(values.shape, source.dtype, order, 0, False)
        self.steps[copy] = Step("map", Assemble.of(values, order, may_view), (source,), copy, False)
        return copy
