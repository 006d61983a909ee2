"""Plans a shared pass: one kernel for each block, and then a tree of merges."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node, Op
from mgdense.layout import Box, box_shape, replaced, strips
from mgdense.plan.fusion import fuse_rows
from mgdense.plan.passes import Pass, Passes
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Inputs, Slot, Value, step
from mgdense.plan.trees import merge_tree


def passes_of(planner: Planner) -> Passes:
    passes: Passes = planner.once(("passes",), lambda: Passes(planner.ops))
    return passes


def reduced_block(planner: Planner, node: Node, op: Op, index: int) -> Value:
    shared = passes_of(planner).of[node]
    planned: _Planned = planner.once(("pass", shared), lambda: _Planned(planner, shared))
    shape = box_shape(node.layout.box(index))
    results: Value
    if node in planned.written:
        results, place = (
            planned.row_pass(index, shared.frame.box(index)),
            1 + planned.written.index(node),
        )
    else:
        results = planner.once(("results", shared, index), lambda: planned.results(index))
        place = planned.summed.index(node)
    if planned.summed == [node]:
        return results
    slot = CLIENT if results.in_numpy else results.slot
    return step("pick", work.Pick(place), [results], slot, shape, node.dtype)


class _Planned:
    def __init__(self, planner: Planner, shared: Pass) -> None:
        self._planner, self._shared = planner, shared
        members = shared.members
        self.written = [n for n, m in members.items() if shared.by_rows and m.scope == "across"]
        self.summed = [node for node in members if node not in self.written]
        self._lead = self.summed[0]
        self._reducers = tuple(members[node].reducer for node in self.summed)
        self._words = sum(reducer.words for reducer in self._reducers)
        self._label = "_".join(dict.fromkeys(reducer.kind for reducer in self._reducers))

    def results(self, index: int) -> Value:
        """The finished arrays of one block of the results: a tuple, if there are several."""
        shared, lead = self._shared, self._lead
        shapes = tuple(box_shape(node.layout.box(index)) for node in self.summed)
        finish = work.Finish(tuple(shared.members[node].parameter for node in self.summed), shapes)
        shape = shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)

        def merge(states: Sequence[Value], slot: Slot, last: bool) -> Value:
            merged = work.MergeStates(self._reducers, finish if last else None)
            facts = (shape, lead.dtype) if last else (states[0].shape, INT64)
            return step("merge", merged, states, slot, *facts, on_cpu=lead.small)

        def reduce(slot: Slot, box: Box, last: bool) -> Value:
            inputs = Inputs()
            arguments = [arg for member in shared.members.values() for arg, _ in member.arguments]
            values = self._planner.fuse(arguments, box, slot, inputs)
            job = work.ReduceBlock(
                values,
                self._reducers,
                shared.axis,
                shared.frame.order,
                finish if last else None,
                lead.small,
            )
            facts = (shape, lead.dtype) if last else ((self._words, math.prod(shapes[0])), INT64)
            return step(self._label, job, inputs, slot, *facts, to_host=lead.small)

        parts = self._parts(index)
        if shared.by_rows:
            partials = [self._row_states(slot or 0, box) for slot, box in parts]
        elif len(parts) == 1 and len(set(shapes)) == 1:
            return reduce(*parts[0], last=True)
        else:
            partials = [reduce(slot, box, last=False) for slot, box in parts]
        return merge_tree(partials, merge, CLIENT if lead.small else index)

    def row_pass(self, slot: int, box: Box) -> Value:
        key = ("rows", self._shared, slot, box)
        made: Value = self._planner.once(key, lambda: self._row_pass(slot, box))
        return made

    def _row_pass(self, slot: int, box: Box) -> Value:
        shared, inputs = self._shared, Inputs()
        members = [shared.members[node] for node in self.summed]
        arguments = [argument for member in members for argument in member.arguments]
        arguments += [(node, (0,)) for node in self.written]
        values = fuse_rows(
            self._planner, passes_of(self._planner), shared.frame, arguments, box, slot, inputs
        )
        job = work.RowPass(values, self._reducers, tuple(member.scope for member in members))
        shape = (self._words, shared.frame.shape[1])
        return step(
            f"rows_{self._label}", job, inputs, slot, shape, INT64, to_host=not self.written
        )

    def _row_states(self, slot: int, box: Box) -> Value:
        made = self.row_pass(slot, box)
        if not self.written:
            return made
        return step("pick", work.Pick(0), [made], slot, made.shape, INT64, to_host=True)

    def _slabs(self, box: Box) -> list[Box]:
        """A block in one piece, unless it must be assembled first: then a panel at a time."""
        axis, members = self._shared.frame.axis, self._shared.members.values()
        if axis is None or self.written or not all(box):
            return [box]
        if not any(x.patchwork for member in members for x, _ in member.arguments):
            return [box]
        most = self._planner.panel_bytes * len(box[axis]) // (8 * math.prod(box_shape(box)))
        return strips(box, axis, most)

    def _parts(self, index: int) -> list[tuple[Slot, Box]]:
        """The boxes of the source that feed one block of the results, each with its slot."""
        layout, axis, lead = self._shared.frame, self._shared.axis, self._lead
        if layout.axis is None:
            source = self._shared.members[lead].arguments[0][0]
            return [(CLIENT if source.small and lead.small else 0, layout.box(0))]
        if axis is not None and axis != layout.axis:
            return [(index, layout.box(index))]
        filled = [block for block, size in enumerate(layout.parts) if size] or [0]
        if axis is None or lead.small:
            return [(block, box) for block in filled for box in self._slabs(layout.box(block))]
        (kept,) = lead.layout.box(index)
        return [(block, replaced(layout.box(block), 1 - axis, kept)) for block in filled]
