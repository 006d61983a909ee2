"""Runs one snapshot: finds or makes its plan, supplies the data, and caches what is worth it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import ref

import numpy as np

from mgdense.errors import DeviceError, TransferLost
from mgdense.evaluation import capacity, growing, lineage, losses, sources
from mgdense.evaluation.cache import Cache, put
from mgdense.evaluation.reuse import with_reuse
from mgdense.evaluation.snapshot import Snapshot
from mgdense.evaluation.tracing import Trace
from mgdense.expr.dtypes import DType
from mgdense.expr.files import SourceChanged, SourceUnseen
from mgdense.expr.nodes import ON_CLIENT, Node, Op
from mgdense.expr.operations import Blocks, Checkpoint, Local, Resident, Side, Stored
from mgdense.layout import Layout
from mgdense.plan.costs import peak_bytes
from mgdense.plan.passes import Reducing
from mgdense.plan.planner import Planned, planned
from mgdense.plan.programs.lineage import unrepeatable
from mgdense.plan.steps import Goal, Plan, Stay, Value
from mgdense.runtime.base import Runtime, logger

_EVALUATIONS_UNSTORED = 2
"""A solver's step may read a vector twice. A third call shows that later steps read it too."""


class Run:
    def __init__(self, runtime: Runtime, cache: Cache, snapshot: Snapshot, goal: Goal) -> None:
        self.runtime, self.cache, self.snapshot, self.goal = runtime, cache, snapshot, goal
        self.to_store: tuple[int, ...] = ()
        self._stay: Stay | None = None
        for node in snapshot.vectors:
            is_repeated = cache.evaluations.get(ref(node), 0) >= _EVALUATIONS_UNSTORED
            if is_repeated and isinstance(node.op, Reducing) and node.op.may_be_stored(node):
                self.to_store += (snapshot.numbers[node],)
        self._copies: dict[tuple[int, int], Any] = {}
        for node in snapshot.replicas:
            for worker, handle in cache.copies.get(ref(node), {}).items():
                if runtime.holds(handle):
                    self._copies[snapshot.numbers[node], worker] = handle

    def planned(self) -> Planned:
        found = self._planned(reuse=True)
        return self._planned(reuse=False) if self._lacks_room(found.plan) else found

    def _planned(self, reuse: bool) -> Planned:
        stored, limits = frozenset(self.to_store), self.runtime.limits
        limits = limits._replace(stay=self._stay or limits.stay)
        graph = self.snapshot.graph(stored, frozenset(self._copies), limits.tuning)
        chosen = with_reuse(graph, limits.reused_bytes) if reuse else graph
        found = planned(chosen, self.goal, limits)
        return found if chosen is graph else found._replace(plan=replace(found.plan, reuses=True))

    def _lacks_room(self, plan: Plan) -> bool:
        needed = plan.derived(peak_bytes) if plan.reuses else 0
        return needed > self.runtime.tuning.unchecked_bytes and needed > self.runtime.room(needed)

    def plan(self, reuse: bool = True) -> Plan:
        """Plans are kept by their expression's key, so that a loop plans once."""
        runtime, snapshot = self.runtime, self.snapshot
        if not snapshot.reusable:
            return self.planned().plan
        limits = (runtime.n_workers, runtime.tuning)
        key = (self.goal, limits, self._stay, reuse, self.to_store, *self._copies, snapshot.key)
        if (plan := runtime.plans.get(key)) is None:
            runtime.plans.put(key, plan := self._planned(reuse).plan)
        return self.plan(reuse=False) if plan.reuses and self._lacks_room(plan) else plan

    def results(self, plan: Plan | None = None) -> list[list[Any]]:
        """For each root of our plan, or of this part of it: NumPy arrays and handles to blocks."""
        runtime, snapshot, plan = self.runtime, self.snapshot, plan or self.plan()
        self._plan = plan
        values: dict[Value, Any] = {}
        for value, (kind, number, part) in plan.given.items():
            if kind == "copy":
                values[value] = self._copies[number, part]
            else:
                values[value] = snapshot.nodes[number].op.data(part)
        capacity.check_workers(runtime, plan)
        self._run(plan, values)
        self._remember(plan, values)
        return [[values[value] for value in root] for root in plan.roots]

    def _run(self, plan: Plan, values: dict[Value, Any]) -> None:
        runtime, snapshot = self.runtime, self.snapshot
        try:
            runtime.run(plan, values)
            if runtime.client is not None:
                sources.check_on_client(plan)
            if runtime.backup is True and (blocks := plan.derived(unrepeatable)):
                lineage.back_up(runtime, [values[x] for x in blocks])
        except (SourceChanged, SourceUnseen) as error:
            raise sources.explained(error, runtime, snapshot, plan) from None
        except (TransferLost, DeviceError):
            losses.check_held(runtime, snapshot.stored)
            raise

    def _remember(self, plan: Plan, values: dict[Value, Any]) -> None:
        cache, snapshot, leaves = self.cache, self.snapshot, {}
        for (number, worker), copy in plan.copies.items():
            others = cache.copies.get(ref(node := snapshot.nodes[number]), {})
            put(cache.copies, node, others | {worker: values[copy]})
        for node in snapshot.vectors:
            put(cache.evaluations, node, cache.evaluations.get(ref(node), 0) + 1)
        if snapshot.chains and self.goal == "fetch":
            growing.note(self.runtime, cache, snapshot)
        for number, made in plan.results.items():
            node = snapshot.nodes[number]
            leaves[number] = self._leaf_of(node, made, [*map(values.__getitem__, made)])
            if node.placement is not ON_CLIENT:
                logger.info(_why_stored(node))
        for node, number in snapshot.numbers.items() if leaves else ():
            if number in leaves and node.op.args:
                put(cache.values, node, leaves[number])
            elif number in leaves and type(node.op) is Checkpoint and node.op.cell.is_function:
                node.op.cell.fill(leaves[number])

    def leaf(self, layout: Layout, dtype: DType, data: list[Any]) -> Node:
        """A node for what this run made: one NumPy array, or a handle to each block."""
        runtime, is_local = self.runtime, isinstance(data[0], np.ndarray)
        op = Local((), data[0]) if is_local else lineage.stored(runtime, self.snapshot.nodes, data)
        return Node(layout, dtype, op, tuning=runtime.tuning)

    def leaves(self, roots: Sequence[Node], results: list[list[Any]]) -> list[Node]:
        return [*map(self._leaf_of, roots, self._plan.roots, results)]

    def _leaf_of(self, like: Node, made: list[Value], data: list[Any]) -> Node:
        """As `leaf`, but a small value keeps its side, and may have stayed on the GPU."""
        op: Op
        side = self._plan.sides.get(made[0], Side.ANY)
        if made[0].on_host:
            op = Local((), data[0], side)
        elif like.placement is ON_CLIENT and made[0] in self._plan.sides:
            op = Resident((), Blocks(data), side)
        else:
            op = lineage.stored(self.runtime, self.snapshot.nodes, data)
        return Node(like.layout, like.dtype, op, tuning=self.runtime.tuning)


class TracedRun(Run):
    """A call within a loop's step. It is noted in the trace, and gives symbols."""

    def __init__(self, runtime: Runtime, cache: Cache, snapshot: Snapshot, goal: Goal) -> None:
        super().__init__(runtime, cache, snapshot, goal)
        self._trace: Trace = next(iter(snapshot.traces))
        self._trace.check(goal, len(snapshot.traces))
        self._copies.clear()  # the loop makes its own, once
        self._stay = None if runtime.limits.stay == "never" else "loop"

    def _run(self, plan: Plan, values: dict[Value, Any]) -> None:
        self._trace.record(self.snapshot, plan, values)

    def _remember(self, plan: Plan, values: dict[Value, Any]) -> None:
        """Only for what depends on the state, since all other nodes outlive the symbols."""
        snapshot, varying = self.snapshot, set[int]()
        for number, node in enumerate(snapshot.nodes):
            is_state = isinstance(node.op, Stored | Resident) and node.op.blocks.trace
            if is_state or not varying.isdisjoint(map(snapshot.numbers.get, node.op.args)):
                varying.add(number)
        results = {number: made for number, made in plan.results.items() if number in varying}
        snapshot.vectors = [x for x in snapshot.vectors if snapshot.numbers[x] in varying]
        self._are_roots = False
        super()._remember(replace(plan, results=results, copies={}), values)
        self._are_roots = True

    def _leaf_of(self, like: Node, made: list[Value], data: list[Any]) -> Node:
        is_small = made[0].on_host or (like.placement is ON_CLIENT and made[0] in self._plan.sides)
        side = self._plan.sides.get(made[0], Side.ANY) if is_small else None
        leaf = self._trace.leaf(like, data, side, made[0].on_host)
        self._trace.calls[-1].leaves.append((leaf.op, self.snapshot.numbers[like], self._are_roots))
        return leaf


def _why_stored(node: Node) -> str:
    if node.op.stays_stored():
        return f"stored {losses.describe(node)} that a {node.op.label} function gave"
    return f"stored the {node.dtype} vector of {node.size} that a third call computed"
