"""The steps for an index that is an array, along the axis by which its source or target is split.

Each reader sorts its part of the index into a list for each holder, who sends those rows once,
however often they are wanted. Nothing is computed, so the pieces may depend on the workers.
"""

from __future__ import annotations

from functools import partial
from itertools import accumulate

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.formula import Fused
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, resized
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.steps import Piece, Value

Batch = tuple[int, ...]
"""Blocks of one worker that are served together, so that many small ones make few pieces."""

_SORTING_BYTES = 48  # for each entry of an index


def gather_block(lowering: Lowering, node: Node, axis: int, index: int) -> Value:
    """One block of a `Lookup` whose rows come from many blocks."""
    batch, span = _places(lowering, node, axis)[index]
    rows = lowering.once(("rows", node, batch), partial(_rows, lowering, node, axis, batch))
    return lowering.step("reorder", work.Reorder(span, axis, node.layout.order), rows, index)


def _rows(lowering: Lowering, node: Node, axis: int, batch: Batch) -> tuple[Value, Value]:
    """The distinct rows that a batch wants, in one array, and the route that has their places."""
    (source, index), order = node.op.args, node.layout.order
    holders, spans = _batches(lowering, source, axis), _spans(node.layout, batch)
    routed, lists = _route(lowering, index, spans, batch[0], source.layout, holders, False)
    pieces = []
    for holder, listed in zip(holders, lists, strict=True):
        reading = partial(_bind_holder, lowering, source, holder)
        parts, inputs = lowering.once(("held", source, holder), reading)
        collect = work.Collect(parts, axis, order)
        pieces.append(lowering.step("collect", collect, [*inputs, listed], holder[0]))
    _record_pieces(lowering, node, pieces, batch[0])
    join = work.Join(resized(node.shape, axis, sum(map(len, spans))), axis, order)
    return lowering.step("join", join, pieces, batch[0]), routed


def _bind_holder(
    lowering: Lowering, source: Node, holder: Batch
) -> tuple[tuple[Fused, ...], Inputs]:
    inputs, region = Inputs(), source.layout.region
    parts = tuple(lowering.bind([source], region(n), n, inputs, tiles=True) for n in holder)
    return parts, inputs


def last_mentions(lowering: Lowering, node: Node, span: range, slot: int) -> Value:
    """The values of a `LastMention`, for consecutive positions of one block."""
    (listing,), (batch, block) = node.op.args, _places(lowering, node, 0)[slot]
    shift = block.start - node.layout.offsets[slot]
    holders = _batches(lowering, node, 0)

    def claims() -> list[Value]:
        number, found = holders.index(batch), []
        for sender in _batches(lowering, listing, 0):
            spans = _spans(listing.layout, sender)
            lists = _route(lowering, listing, spans, sender[0], node.layout, holders, True)[1]
            found.append(lists[number])
        _record_pieces(lowering, node, found, batch[0])
        return found

    claim = work.LastMentions(range(span.start + shift, span.stop + shift))
    inputs = lowering.once(("claims", node, batch), claims)
    make = partial(lowering.step, "claim", claim, inputs, slot)
    return lowering.once(("mentions", node, span), make)


def _route(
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
        starts = accumulate((layout.parts[n] for n in blocks), initial=0)
        moved = dict(zip(blocks, starts, strict=False))
        sort = work.SplitIndex(
            starts=tuple(layout.offsets[n] for n in sorted(blocks)),
            shifts=tuple(moved[n] - layout.offsets[n] for n in sorted(blocks)),
            lengths=tuple(sum(layout.parts[n] for n in holder) for holder in holders),
            numbers=spans if numbered else (),
        )
        parts = [lowering.materialize(index, (span,), slot) for span in spans]
        made = lowering.step("route", sort, parts, slot)
        count, total = sum(map(len, spans)), sum(sort.lengths)
        sizes = (min(length, -(-count * length // total)) for length in sort.lengths)
        items = (
            work.Pick(1 + n, (2,) * numbered + (size,), INT64, True) for n, size in enumerate(sizes)
        )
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
    """For each block, its batch and its positions in that batch."""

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


def _record_pieces(lowering: Lowering, node: Node, pieces: list[Value], slot: int) -> None:
    remote = (x for x in pieces if lowering.worker(x.slot) != lowering.worker(slot))
    lowering.exchanges.setdefault(node, []).extend(Piece(x.slot or 0, slot, x) for x in remote)
