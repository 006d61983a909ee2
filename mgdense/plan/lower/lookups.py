"""Lowers an index that is an array, along the axis by which its source or its target is split.

Each reader sorts its part of the index into a list for each holder, who sends those rows once,
however often they are wanted. Nothing is computed, so the pieces may follow the workers.
"""

from __future__ import annotations

from functools import partial
from itertools import accumulate

from mgdense.expr import work
from mgdense.expr.formula import Fused
from mgdense.expr.nodes import Node
from mgdense.expr.operations import ON_CLIENT, LastMention, Lookup
from mgdense.layout import Layout, resized
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.steps import CLIENT, Piece, Value

Batch = tuple[int, ...]
"""Blocks of one worker that are served together, so that many small ones make few pieces."""

_SORTING_BYTES = 48  # for each entry of an index


def lookup_block(lowering: Lowering, node: Node, op: Lookup, index: int) -> Value:
    region, layout, axis = node.layout.region(index), node.layout, op.axis
    if not all(region):
        nothing = work.Assemble(tuple(map(len, region)), node.dtype, layout.order, ())
        return lowering.step("take", nothing, [], CLIENT if node.placement is ON_CLIENT else index)
    if not op.crosses(layout):
        on_client = all(x.placement is ON_CLIENT for x in (node, *op.args))
        return lowering.looked_up(node, op, region, CLIENT if on_client else index)
    batch, span = _places(lowering, node, axis)[index]
    rows, routed = lowering.once(("rows", node, batch), partial(_rows, lowering, node, op, batch))
    return lowering.step("reorder", work.Reorder(span, axis, layout.order), [rows, routed], index)


def _rows(lowering: Lowering, node: Node, op: Lookup, batch: Batch) -> tuple[Value, Value]:
    """The distinct rows that a batch wants, in one array, and the route that has their places."""
    (source, index), axis, order = op.args, op.axis, node.layout.order
    holders, spans = _batches(lowering, source, axis), _spans(node.layout, batch)
    routed, lists = _routed(lowering, index, spans, batch[0], source.layout, holders, False)
    pieces = []
    for holder, listed in zip(holders, lists, strict=True):
        reading = partial(_reading, lowering, source, holder)
        parts, inputs = lowering.once(("held", source, holder), reading)
        collect = work.Collect(parts, axis, order)
        pieces.append(lowering.step("collect", collect, [*inputs, listed], holder[0]))
    _note(lowering, node, pieces, batch[0])
    join = work.Join(resized(node.shape, axis, sum(map(len, spans))), axis, order)
    return lowering.step("join", join, pieces, batch[0]), routed


def _reading(lowering: Lowering, source: Node, holder: Batch) -> tuple[tuple[Fused, ...], Inputs]:
    inputs, region = Inputs(), source.layout.region
    return tuple(
        lowering.values([source], region(n), n, inputs, tiles=True) for n in holder
    ), inputs


def last_mentions(lowering: Lowering, node: Node, op: LastMention, span: range, slot: int) -> Value:
    """For consecutive positions of one block."""
    (listing,), (batch, block) = op.args, _places(lowering, node, 0)[slot]
    shift = block.start - node.layout.offsets[slot]
    holders = _batches(lowering, node, 0)

    def claims() -> list[Value]:
        number, found = holders.index(batch), []
        for sender in _batches(lowering, listing, 0):
            spans = _spans(listing.layout, sender)
            lists = _routed(lowering, listing, spans, sender[0], node.layout, holders, True)[1]
            found.append(lists[number])
        _note(lowering, node, found, batch[0])
        return found

    claim = work.Claim(range(span.start + shift, span.stop + shift))
    return lowering.step("claim", claim, lowering.once(("claims", node, batch), claims), slot)


def _routed(
    lowering: Lowering,
    index: Node,
    spans: tuple[range, ...],
    slot: int,
    layout: Layout,
    holders: tuple[Batch, ...],
    numbered: bool,
) -> tuple[Value, list[Value]]:
    """The route of some of an index into `layout`, and its list for each holder."""

    def route() -> tuple[Value, list[Value]]:
        lowering.count_pieces(len(holders))
        blocks = [n for holder in holders for n in holder]
        moved = dict(
            zip(blocks, accumulate((layout.parts[n] for n in blocks), initial=0), strict=False)
        )
        spec = work.Route(
            starts=tuple(layout.offsets[n] for n in sorted(blocks)),
            shifts=tuple(moved[n] - layout.offsets[n] for n in sorted(blocks)),
            lengths=tuple(sum(layout.parts[n] for n in holder) for holder in holders),
            numbers=spans if numbered else (),
        )
        made = lowering.step(
            "route", spec, [lowering.materialize(index, (x,), slot) for x in spans], slot
        )
        count, total = sum(map(len, spans)), sum(spec.lengths)
        sizes = (min(length, -(-count * length // total)) for length in spec.lengths)
        items = (work.Item(1 + n, (2,) * numbered + (size,)) for n, size in enumerate(sizes))
        return made, [lowering.step("list", item, [made], slot) for item in items]

    return lowering.once(("route", index, spans, slot, layout.parts, holders, numbered), route)


def _batches(lowering: Lowering, node: Node, axis: int) -> tuple[Batch, ...]:
    """The blocks that hold anything, in batches of one block or of at most a panel."""

    def batches() -> tuple[Batch, ...]:
        most = lowering.panel_bytes // max(node.nbytes // node.shape[axis], _SORTING_BYTES)
        found, last = list[list[int]](), dict[int | None, tuple[list[int], int]]()
        for block, size in enumerate(node.layout.parts):
            if size:
                batch, length = last.get(worker := lowering.worker(block), ([], most))
                if length + size > most:
                    found.append(batch := [])
                    length = 0
                batch.append(block)
                last[worker] = batch, length + size
        return tuple(map(tuple, found))

    return lowering.once(("batches", node), batches)


def _places(lowering: Lowering, node: Node, axis: int) -> dict[int, tuple[Batch, range]]:
    """For each block, its batch and its positions in that."""

    def places() -> dict[int, tuple[Batch, range]]:
        parts = node.layout.parts
        return {
            block: (batch, range(end - parts[block], end))
            for batch in _batches(lowering, node, axis)
            for block, end in zip(batch, accumulate(parts[n] for n in batch), strict=True)
        }

    return lowering.once(("places", node), places)


def _spans(layout: Layout, batch: Batch) -> tuple[range, ...]:
    return tuple(range(*layout.offsets[n : n + 2]) for n in batch)


def _note(lowering: Lowering, node: Node, pieces: list[Value], slot: int) -> None:
    away = (x for x in pieces if lowering.worker(x.slot) != lowering.worker(slot))
    lowering.exchanges.setdefault(node, []).extend(Piece(x.slot or 0, slot, x) for x in away)
