"""Work that selects by a mask or by an index array.

An index into rows that other workers hold takes four steps. The reader makes a list for each holder
(`SplitIndex`), each holder gathers those rows (`Collect`), and the reader concatenates them
(`Join`) and puts them in the index's order (`Reorder`).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import INT64
from mgdense.expr.formula import Fused
from mgdense.expr.work.base import Inputs, ResultType, Work
from mgdense.expr.work.blocks import Assemble, concatenate
from mgdense.layout import Order, Shape, as_slice, resized


class Select(Work):
    """A vector of the values whose flag is set, in row-major order."""

    flags: Fused
    values: Fused
    count: int | None = None
    """How many are set, if an earlier call counted them."""
    is_block_sized = True

    def result(self, inputs: Inputs) -> ResultType:
        return self.values.shape if self.count is None else (self.count,), self.values.dtype, "C"

    def least_bytes(self, nbytes: int, of_inputs: Sequence[int]) -> int:
        return 0 if self.count is None else nbytes

    def check_result(self, result: Any, checksum: Callable[[Any], int]) -> None:
        if self.count not in (None, len(result)):
            raise InvalidDataError(
                f"a mask that kept {self.count:,} entries of a block now keeps {len(result):,}; a "
                "filter on a file that is too large to store runs again for each pass, so the "
                "file must stay as it is; read it again"
            )


class Gather(Work):
    """The rows or columns that input number `picks` lists. `ascending` rules out repeats."""

    values: Fused
    picks: int
    axis: int
    order: Order
    ascending: bool
    copies: bool = False
    """Otherwise an ascending list of everything may give the input itself."""
    is_block_sized = True

    def result(self, inputs: Inputs) -> ResultType:
        shape = resized(self.values.shape, self.axis, inputs[self.picks].shape[0])
        return shape, self.values.dtype, self.order

    def least_bytes(self, nbytes: int, of_inputs: Sequence[int]) -> int:
        return 0 if self.ascending and not of_inputs[self.picks] else nbytes

    def elements_read(self, inputs: Inputs) -> Counter[Any]:
        length = max(1, self.values.shape[self.axis])
        listed, covered = min(inputs[self.picks].shape[0], length), super().elements_read(inputs)
        return Counter({x: -(-count * listed // length) for x, count in covered.items()})


class SplitIndex(Work):
    """Sorts the inputs, which are parts of an index, into a list without repeats for each holder.

    The holders have `lengths` rows each. Adding `shifts[i]` to the positions of the block that
    starts at `starts[i]` numbers the rows holder by holder. The result is a tuple: each entry's
    place in the concatenated lists, and then the lists. Given the entries' own `numbers`, each list
    has a second row, with the number of the last entry that mentions each position.
    """

    starts: tuple[int, ...]
    shifts: tuple[int, ...]
    lengths: tuple[int, ...]
    numbers: tuple[range, ...]

    def result(self, inputs: Inputs) -> ResultType:
        return (2 * sum(x.shape[0] for x in inputs),), INT64, "C"

    def temporary_bytes(self, nbytes: int) -> int:
        """The index's order, the ranks, and the sort's copies."""
        return 2 * nbytes

    def run(self, backend: Any, inputs: Inputs) -> Any:
        with backend.library() as xp:
            wanted = xp.concatenate([xp.asarray(x) for x in inputs])
            if any(self.shifts):
                blocks = xp.searchsorted(xp.asarray(self.starts), wanted, "right") - 1
                wanted += xp.asarray(self.shifts)[blocks]
            order = xp.argsort(wanted, kind="stable" if self.numbers else None)
            wanted, ranks = wanted[order], xp.zeros(len(order), INT64)
            ranks[1:] = xp.cumsum(wanted[1:] != wanted[:-1])
            unique = xp.empty(int(ranks[-1]) + 1, INT64)
            unique[ranks] = wanted
            runs = _runs(xp, unique, self.lengths)
            if not self.numbers:
                wanted[order] = ranks
                return wanted, *(unique[run] - first for run, first in runs)
            numbers = xp.concatenate([xp.arange(span.start, span.stop) for span in self.numbers])
            last = numbers[order[xp.searchsorted(wanted, unique, "right") - 1]]
            return None, *(xp.stack([unique[run] - first, last[run]]) for run, first in runs)


def _runs(xp: Any, ascending: Any, lengths: Sequence[int]) -> list[tuple[slice, int]]:
    """For consecutive ranges of these lengths: the slice of `ascending` in each, and its start."""
    starts = [*accumulate(lengths, initial=0)][:-1]
    inner = xp.searchsorted(ascending, xp.asarray(starts[1:])).tolist() if starts[1:] else []
    cuts = pairwise([0, *inner, len(ascending)])
    return [(slice(*cut), start) for cut, start in zip(cuts, starts, strict=True)]


class Collect(Work):
    """The rows or columns of the concatenated `parts` that the last input lists, ascending."""

    parts: tuple[Fused, ...]
    axis: int
    order: Order
    is_piece = True

    def result(self, inputs: Inputs) -> ResultType:
        first = self.parts[0]
        return resized(first.shape, self.axis, inputs[-1].shape[0]), first.dtype, self.order

    def elements_read(self, inputs: Inputs) -> Counter[Any]:
        listed, length = inputs[-1].shape[0], sum(x.shape[self.axis] for x in self.parts)
        return Counter({x: math.prod(x.shape) * (listed - 1) // length for x in inputs[:-1]})

    def run(self, backend: Any, inputs: Inputs) -> Any:
        (*blocks, listed), axis = backend.resident(inputs), self.axis
        if not len(listed):
            return backend.run(Assemble(*self.result(inputs)[:2], self.order, ()), [])
        with backend.library() as xp:
            runs = _runs(xp, listed, [part.shape[axis] for part in self.parts])
            lists = [listed[run] - start if start else listed[run] for run, start in runs]
        gathered = [
            backend.run(Gather(part, len(blocks), axis, self.order, True), [*blocks, picks])
            for part, picks in zip(self.parts, lists, strict=True)
            if len(picks)
        ]
        return concatenate(backend, gathered, axis, self.order)


class Join(Work):
    """The inputs concatenated, which make at most `shape`."""

    shape: Shape
    axis: int
    order: Order

    def least_bytes(self, nbytes: int, of_inputs: Sequence[int]) -> int:
        return 0

    def expected_bytes(self, nbytes: int, n_inputs: int) -> int:
        return nbytes if n_inputs > 1 else 0

    def run(self, backend: Any, inputs: Inputs) -> Any:
        blocks = [x for x in inputs if x.shape[self.axis]]
        return concatenate(backend, blocks, self.axis, self.order)


class Reorder(Work):
    """Given the joined rows and the split index, the rows for a span of the index's entries."""

    span: range
    axis: int
    order: Order

    def result(self, inputs: Inputs) -> ResultType:
        return resized(inputs[0].shape, self.axis, len(self.span)), inputs[0].dtype, self.order

    def run(self, backend: Any, inputs: Inputs) -> Any:
        rows, (places, *_) = inputs
        gather = Gather(Fused.reading(0, rows.shape, rows.dtype), 1, self.axis, self.order, False)
        return backend.run(gather, [rows, places[as_slice(self.span)]])


class LastMentions(Work):
    """For a span of positions, the highest number that any input, a numbered list, gives each."""

    span: range

    def result(self, inputs: Inputs) -> ResultType:
        return (len(self.span),), INT64, "C"

    def run(self, backend: Any, inputs: Inputs) -> Any:
        with backend.library() as xp:
            last = xp.full(len(self.span), -1, INT64)
            for places, numbers in (listed for listed in inputs if listed.size):
                _, (run, start), _ = _runs(xp, places, (self.span.start, len(self.span), 0))
                if run.stop > run.start:
                    at = places[run] - start
                    last[at] = xp.maximum(last[at], numbers[run])
        return last
