"""The evaluator's calls. Each stores the checkpoints that an expression needs, then runs it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import numpy as np

from mgdense.errors import TransferLost
from mgdense.evaluation import capacity, checkpoints, losses, tracing, user_functions
from mgdense.evaluation.cache import Cache, cache_of, put
from mgdense.evaluation.checkpoints import Prerequisite, cell_of
from mgdense.evaluation.overlaps import Overlap, overlaps
from mgdense.evaluation.running import Run, TracedRun
from mgdense.evaluation.snapshot import Snapshot
from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Blocks, Local, Resident, Stored
from mgdense.layout import region_shape
from mgdense.ops import client_vectors, views
from mgdense.plan.explain import explanation
from mgdense.plan.planner import Planned
from mgdense.plan.steps import Goal
from mgdense.primitives.blocks import Relocate, ToMemorySpace
from mgdense.primitives.by_block import MapBlocks
from mgdense.runtime.base import Item, Location, Runtime, logger
from mgdense.runtime.interop.checksums import BlockChanged

_RETRIES = 3

Outcome = tuple[Run, list[list[Any]]]
"""The run, which makes leaves, and for each root its NumPy arrays or its blocks' handles."""


def compute(runtime: Runtime, nodes: Sequence[Node]) -> list[HostArray]:
    """Each node's values, as an array that the caller may change."""
    nbytes, known = 0, []
    for node in nodes:
        nbytes += node.nbytes
        if type(node.op) is Local:
            known.append(node.op.value)
    if len(known) == len(nodes):
        return [np.array(value) for value in known]
    capacity.check_client(runtime, nbytes)
    arrays: list[HostArray] = []
    for node, (array,) in zip(nodes, evaluate(runtime, nodes, "fetch")[1], strict=True):
        # A small one may be cached, or part of what is.
        is_small = node.placement is ON_CLIENT or node.fits_client
        is_shared = is_small or not array.flags.owndata
        arrays.append(np.array(array) if is_shared or any(array is x for x in arrays) else array)
    return arrays


def persist(runtime: Runtime, node: Node, where: str = "auto") -> Node:
    if not isinstance(where, str) or where not in ("auto", "gpu", "host"):
        raise ValueError(f"where must be 'auto', 'gpu' or 'host', got {where!r}")
    if where != "auto" and runtime.device == "cuda" and node.placement is not ON_CLIENT:
        node = ToMemorySpace.like(node, where)
    if _is_kept(node):
        runtime.check_open()
        if runtime.client is not None and type(op := node.op) is Stored and not op.blocks.trace:
            relocate(runtime, [node])
            losses.check_held(runtime, [node])
        return node
    run, outputs = evaluate(runtime, [node], "persist")
    return run.leaves([node], outputs)[0]


def _is_kept(node: Node) -> bool:
    kind = type(node.op)
    return kind is Stored or kind is Resident or (kind is Local and node.placement is ON_CLIENT)


def persist_all(runtime: Runtime, nodes: Sequence[Node]) -> list[Node]:
    """Persists the nodes in one call, so that they share passes."""
    run, outputs = evaluate(runtime, nodes, "persist")
    return run.leaves(nodes, outputs)


def keep(runtime: Runtime, nodes: Sequence[Node]) -> list[Node]:
    """Persists a user's nodes, with shared passes. What is stored already stays as it is.

    A solver's vector stays on the client, since the next step would gather its blocks again.
    """
    sources = [(x.layout.n_blocks > 1 and client_vectors.on_client(x)) or x for x in nodes]
    lazy = [*dict.fromkeys(x for x in sources if not _is_kept(x))]
    made = dict(zip(lazy, persist_all(runtime, lazy) if lazy else (), strict=True))
    kept = (made.get(x) or persist(runtime, x) for x in sources)
    return [views.relayout(new, node.layout) for new, node in zip(kept, nodes, strict=True)]


def stable_mask(runtime: Runtime, mask: Node) -> Node:
    """Stores a mask that is about to filter, if it reads a function too large to be stored."""
    if not user_functions.runs_unstored_function(runtime, mask):
        return mask
    if not user_functions.has_room(runtime, mask.nbytes):
        return mask
    put(cache_of(runtime).values, mask, stored := persist(runtime, mask))
    return stored


def known_values(runtime: Runtime, argument: Any) -> Any:
    """A call's small argument with NumPy values in place of nodes, in a list or tuple too."""
    if isinstance(argument, list | tuple):
        return [known_values(runtime, item) for item in argument]
    return compute(runtime, [argument])[0] if isinstance(argument, Node) else argument


def blocks(runtime: Runtime, node: Node) -> list[Any]:
    """Handles to the blocks, which are on the workers even if the array is small."""
    return evaluate(runtime, [node], "blocks")[1][0]


def cached_leaf(runtime: Runtime, node: Node) -> Node:
    """For a node on the client that was evaluated, a leaf that holds on to none of its sources."""
    return cache_of(runtime).values.get(ref(node), node) if node.placement is ON_CLIENT else node


def evaluate(runtime: Runtime, roots: Sequence[Node], goal: Goal) -> Outcome:
    runtime.check_open()
    cache = cache_of(runtime)
    found = _retry(BlockChanged, _evaluate, runtime, cache, roots, goal)
    if cache.to_review:
        free_history(runtime)
    return found


def free_history(runtime: Runtime) -> None:
    """Stores the checkpoints that no call has needed, if that frees memory."""
    cache = cache_of(runtime)
    for checkpoint in () if runtime.closed else checkpoints.worth_storing(cache):
        if tracing.trace_of([checkpoint]):
            continue
        try:
            run, results = _evaluate(runtime, cache, [checkpoint], "persist")
            if not (cell := cell_of(checkpoint)).value:
                cell.fill(*run.leaves([checkpoint], results))
        except Exception as error:  # a later call that needs it will raise the error
            cell_of(checkpoint).has_failed = True
            logger.info("left %s unstored: %s", losses.describe(checkpoint), error)


def _evaluate(runtime: Runtime, cache: Cache, roots: Sequence[Node], goal: Goal) -> Outcome:
    if not (snapshot := Snapshot(roots, cache, None)).pending:
        return _run(runtime, cache, snapshot, goal)
    del snapshot
    prerequisites, substitutes = checkpoints.schedule(runtime, cache, roots)
    if any(cell_of(x).is_function for x in substitutes) and (trace := tracing.trace_of(roots)):
        trace.check(goal, 1)
        raise tracing.RunsFunction
    stored = () if goal == "fetch" else roots
    with user_functions.prepare(runtime, substitutes, prerequisites, stored):
        shared = overlaps(runtime, cache, prerequisites, substitutes)
        while prerequisites:  # popping each one frees the value of the one before
            _store(runtime, cache, prerequisites.pop(), shared.pop(), substitutes)
        return _run(runtime, cache, Snapshot(roots, cache, substitutes), goal)


def _store(
    runtime: Runtime,
    cache: Cache,
    prerequisite: Prerequisite,
    overlap: Overlap,
    substitutes: dict[Node, Node],
) -> None:
    node, roots = prerequisite.checkpoint, [*prerequisite.roots(), *overlap.makes]
    run, results = _run(runtime, cache, Snapshot(roots, cache, substitutes), "persist")
    made, cell = run.leaves(roots, results), cell_of(node)
    for common in reversed(overlap.makes):
        substitutes[common] = made.pop()
    for common in overlap.frees:
        del substitutes[common]
    if prerequisite.is_whole:
        cell.fill(made[0])
    else:
        cell.parts = parts = [*zip(prerequisite.regions, made, strict=True)]
        substitutes[node] = checkpoints.in_parts(node, parts)
    for older in prerequisite.frees:
        cell_of(older).parts = []
        substitutes.pop(older, None)
    for filled in [x for x in substitutes if not x.op.args and cell_of(x).value]:
        del substitutes[filled]  # otherwise a chain of functions holds all their results
    if node.placement is not ON_CLIENT:
        nbytes, name = sum(part.nbytes for part in made), losses.describe(node)
        logger.info("stored %d bytes of %s, a checkpoint in a long chain", nbytes, name)


def _run(runtime: Runtime, cache: Cache, snapshot: Snapshot, goal: Goal) -> Outcome:
    """Plans and runs again if all that was lost is a copy of something that the client has."""
    return _retry(TransferLost, _run_once, runtime, cache, snapshot, goal)


def _run_once(runtime: Runtime, cache: Cache, snapshot: Snapshot, goal: Goal) -> Outcome:
    if runtime.epoch and type(snapshot.nodes[-1].op) is not Relocate:
        relocate(runtime, snapshot.stored)
    run = (TracedRun if snapshot.traces else Run)(runtime, cache, snapshot, goal)
    return run, run.results()


def _retry(loss: type[Exception], call: Callable[..., Item], *args: Any) -> Item:
    retries = _RETRIES
    while True:
        try:
            return call(*args)
        except loss:
            if (retries := retries - 1) < 0:
                raise


def relocate(runtime: Runtime, nodes: Sequence[Node]) -> None:
    """Moves stored blocks to their slots' present workers, if workers have joined or left."""
    for node in nodes:
        assert type(node.op) is Stored
        if (held := node.op.blocks).epoch != (epoch := runtime.epoch) and not held.trace:
            cache, slots = cache_of(runtime), tuple(runtime.misplaced(held))
            snapshot = Snapshot([Relocate.like(node, slots)], cache, {})
            _, (moved,) = _run(runtime, cache, snapshot, "blocks")
            for slot, handle in zip(slots, moved, strict=True):
                held[slot] = handle
            held.epoch = epoch
            cache.copies.pop(ref(node), None)


def preview(
    runtime: Runtime, roots: Sequence[Node], goal: Goal
) -> tuple[Planned, list[Prerequisite]]:
    """The plan that `evaluate` would run, and the checkpoints that it would store first."""
    runtime.check_open()
    cache = cache_of(runtime)
    if not (snapshot := Snapshot(roots, cache, None)).pending:
        return Run(runtime, cache, snapshot, goal).planned(), []
    prerequisites, substitutes = checkpoints.schedule(runtime, cache, roots)
    for each in prerequisites:
        node, made = each.checkpoint, [*map(_placeholder, each.roots())]
        parts = [*zip(each.regions, made, strict=True)]
        substitutes[node] = made[0] if each.is_whole else checkpoints.in_parts(node, parts)
    return Run(runtime, cache, Snapshot(roots, cache, substitutes), goal).planned(), prerequisites


def explain(runtime: Runtime, roots: Sequence[Node], goal: Goal) -> str:
    (planned, prerequisites), notes = preview(runtime, roots, goal), []
    if prerequisites:
        nbytes = max(sum(root.nbytes for root in each.roots()) for each in prerequisites)
        count = f"{len(prerequisites)} checkpoint(s) of a long chain"
        notes.append(f"Before: {count} are stored, of up to {nbytes:,} bytes")
    if any(type(x.op) is MapBlocks and x.op.caller for x in planned.placed.nodes):
        notes.append("After: each function's result stays stored, if there is room")
    if stored := [x for x in planned.plan.results.values() if not x[0].on_host]:
        notes.append(f"After: {len(stored)} vector(s) that a third call computes stay stored")
    if runtime.device == "cuda":
        notes += _memory_spaces(runtime, planned.placed.nodes)
    return explanation(planned, runtime.route(planned.plan), notes)


def _memory_spaces(runtime: Runtime, nodes: Sequence[Node]) -> list[str]:
    sizes = {
        handle: math.prod(region_shape(node.layout.region(index))) * node.dtype.itemsize
        for node in nodes
        if type(node.op) is Stored and not node.op.blocks.trace
        for index, handle in enumerate(node.op.blocks)
    }
    totals = Counter[Location | None]()
    for place, nbytes in zip(runtime.locations([*sizes]), sizes.values(), strict=True):
        totals[place] += nbytes
    places = ", ".join(f"{totals[place]:,} {place}" for place in Location if totals[place])
    return [f"Stored bytes: {places}"] if places else []


def _placeholder(like: Node) -> Node:
    if like.placement is ON_CLIENT:
        return Node(like.layout, like.dtype, Local((), np.empty(like.shape, like.dtype)))
    return Node(like.layout, like.dtype, Stored((), Blocks(())))
