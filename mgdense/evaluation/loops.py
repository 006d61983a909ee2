"""Runs a loop: on the workers where that is possible, and otherwise a call for each step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import NamedTuple

from mgdense.evaluation import evaluator, lineage, sources
from mgdense.evaluation.tracing import Form, RunsFunction, Trace, form_of, leaf_of, parts_of
from mgdense.expr.files import SourceChanged, SourceUnseen
from mgdense.expr.nodes import Node, Op
from mgdense.expr.operations import Blocks, Local, Resident, Stored
from mgdense.ops import views
from mgdense.plan.programs.loop_body import Body, joined
from mgdense.runtime.base import Runtime, Steps, logger

Step = Callable[[list[Node]], list[Node]]
Test = Callable[[list[Node]], Node]


class Traced(NamedTuple):
    trace: Trace
    results: list[Node]
    done: Node | None


class Loop:
    def __init__(
        self, runtime: Runtime, step: Step, until: Test | None, show: Callable[[int], None]
    ) -> None:
        """`show` is told how many steps are finished."""
        self._runtime, self._step, self._until, self._show = runtime, step, until, show
        self._traces: dict[tuple[Form, ...], Traced | None] = {}
        self._stack = ExitStack()
        self.close = self._stack.close

    def trace(self, state: list[Node]) -> Traced | None:
        """A step may change its state's layouts, and each layout has its own plans."""
        if (forms := tuple(map(form_of, state))) not in self._traces:
            self._traces[forms] = self._traced(state)
        return self._traces[forms]

    def _traced(self, state: list[Node]) -> Traced | None:
        """The step, and then the test of its results. None if the step must really be called."""
        runtime, until = self._runtime, self._until
        trace = self._stack.enter_context(closing(Trace(state, runtime.limits)))
        try:
            results = evaluator.keep(runtime, self._step(trace.state))
            return Traced(trace, results, until and evaluator.persist(runtime, until(results)))
        except RunsFunction:
            return None
        finally:
            trace.is_open = False

    def run(self, state: list[Node], steps: int) -> tuple[list[Node], int]:
        self.trace(state)  # so that a step that cannot be traced fails at any count
        count, is_done = 0, self._is_done(state)
        due, pause = 0, 1
        """The step at which to try the workers next, and how far a failure puts that off."""
        while count < steps and not is_done:
            found = self.trace(state)
            if found and count >= due and [*map(form_of, found.results)] == [*map(form_of, state)]:
                state, (_, taken, is_done, _, cause) = self._repeat(found, state, count, steps)
                count += taken
                if cause:
                    logger.info("running a loop step by step, since %s", cause)
                    pause = 1 if taken else 2 * pause
                    due = count + pause
                continue
            state, is_done = self._replayed(found, state) if found else self._called(state, count)
            self._show(count := count + 1)
        return state, count

    def _is_done(self, state: list[Node]) -> bool:
        return bool(self._until and evaluator.compute(self._runtime, [self._until(state)])[0])

    def _called(self, state: list[Node], count: int) -> tuple[list[Node], bool]:
        if not count:  # if the function only makes a constant, this step stores that
            self._traces.clear()
        state = evaluator.keep(self._runtime, self._step(state))
        return state, self._is_done(state)

    def _replayed(self, found: Traced, state: list[Node]) -> tuple[list[Node], bool]:
        runtime, (trace, results, done) = self._runtime, found
        wanted, persist = [*results, *filter(None, [done])], partial(evaluator.persist_all, runtime)
        made = evaluator.keep(runtime, trace.replay(state, wanted, persist))
        return made[: len(state)], bool(done and evaluator.compute(runtime, made[-1:])[0])

    def _repeat(
        self, found: Traced, state: list[Node], count: int, steps: int
    ) -> tuple[list[Node], Steps]:
        runtime, (trace, results, done) = self._runtime, found
        wiring = trace.wiring(state, results, done)
        if (body := runtime.loops.get(wiring)) is None:
            runtime.loops.put(wiring, body := joined(wiring))
        runtime.check_open()
        leaves = [*map(leaf_of, state)]
        read = [*leaves, *(x for call in trace.calls for x in call.snapshot.nodes)]
        evaluator.relocate(runtime, [x for x in read if type(x.op) is Stored])
        inputs = [leaf.op.data(part) for leaf in leaves for part in parts_of(leaf)]
        inputs += [op.data(part) for op, part in map(trace.constants.__getitem__, body.constants)]
        try:
            taken = runtime.repeat(body, inputs, steps - count, lambda n: self._show(count + n))
            if runtime.client is not None:
                sources.check_on_client(body.plan)
        except (SourceChanged, SourceUnseen):  # a single step says which, and what to do
            return state, Steps(inputs, 0, cause="a file has changed")
        return self._state(body, taken, state, read) if taken.taken else state, taken

    def _state(self, body: Body, taken: Steps, like: list[Node], read: list[Node]) -> list[Node]:
        """The loop's blocks as arrays, which were made from the nodes that it `read`."""
        runtime, state = self._runtime, []
        made = zip(taken.state, body.ends_on_host, strict=True)
        for node, (_, dtype, layout, side) in zip(like, map(form_of, like), strict=True):
            data, on_host = zip(*islice(made, layout.n_blocks), strict=True)
            op: Op
            if side is None:
                op = lineage.stored(runtime, read, data, taken.generations)
            else:
                op = Local((), data[0], side) if on_host[0] else Resident((), Blocks(data), side)
            state.append(views.relayout(Node(layout, dtype, op, None, runtime.tuning), node.layout))
        return state
