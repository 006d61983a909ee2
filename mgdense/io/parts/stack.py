"""Sources one below the other, with constant columns among their own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mgdense.expr.dtypes import HostArray
from mgdense.expr.files import SourceChanged, SourceUnseen
from mgdense.io.common.source import FileSource, as_wanted, groups_at, interleaved, library_errors
from mgdense.layout import Order, Region, as_slice, positions_between, slabs, whole


class Run(NamedTuple):
    """Neighbouring columns of the stack that are neighbours in a part too, or one constant."""

    columns: range
    first: int | None
    """Where they start in the part, or `None` for a column of `constant`."""
    constant: Any = None


class Part(NamedTuple):
    source: FileSource
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class StackSource(FileSource):
    parts: tuple[Part, ...]
    edges: tuple[int, ...]
    """The first row of each part, and the end."""

    kind = "a table in parts"

    @property
    def piece_order(self) -> Order:
        return self.parts[0].source.piece_order if self.parts else self.order

    def within(self, region: Region) -> StackSource:
        met = groups_at(region[0], self.edges)
        edges = self.edges[met.start : met.stop + 1]
        return replace(self, columns=None, parts=self.parts[met.start : met.stop], edges=edges)

    def _overlaps(self, region: Region) -> Iterator[tuple[FileSource, Run, Region, Region]]:
        """Where `region` meets each run of each part: as positions in it, and in the part."""
        rows, cols = (*region, range(1))[:2]
        for number in groups_at(rows, self.edges):
            (source, runs), top = self.parts[number], self.edges[number]
            down = positions_between(rows, top, self.edges[number + 1])
            for run in runs if down else ():
                if across := positions_between(cols, run.columns.start, run.columns.stop):
                    own = (
                        _moved(rows[as_slice(down)], -top),
                        _moved(cols[as_slice(across)], (run.first or 0) - run.columns.start),
                    )
                    yield source, run, (down, across), own[: len(source.shape)]

    def _rows_by_part(self, region: Region) -> list[tuple[FileSource, Region]]:
        """Each part that `region` meets, once, with the rows that it gives."""
        met = {id(source): (source, own[:1]) for source, _, _, own in self._overlaps(region)}
        return [(source, (*rows, *whole(source.shape[1:]))) for source, rows in met.values()]

    @contextmanager
    def _missing_part_named(self) -> Iterator[None]:
        try:
            yield
        except SourceUnseen as error:
            self.version.check()
            raise SourceChanged(
                f"{self.path} has changed since ctx.read() opened it, and {error.filename} is gone"
            ) from None

    def check(self, region: Region) -> None:
        with self._missing_part_named():
            for source, own in self._rows_by_part(region):
                source.check(own)

    @contextmanager
    def reading(self, region: Region) -> Iterator[None]:
        with self._missing_part_named(), ExitStack() as stack:
            for source, own in self._rows_by_part(region):
                stack.enter_context(source.reading(own))
            yield

    def pieces(self, region: Region, most: int) -> list[Region]:
        streams: list[list[Region]] = []
        for source, run, (down, across), own in self._overlaps(region):
            if run.first is None:
                found = [[piece] for piece in slabs((len(down),), "C", most)]
            else:
                found = source.streams(own, most)
            for stream in found:
                streams.append([_in_stack(piece, down, across)[: len(region)] for piece in stream])
        return interleaved(streams)

    def fill(self, region: Region, out: HostArray) -> None:
        matrix = out if out.ndim == 2 else out[:, None]
        for source, run, (down, across), own in self._overlaps(region):
            target = matrix[as_slice(down), as_slice(across)]
            if run.first is None:
                target[...] = run.constant
                continue
            with library_errors(source.path, source.kind):
                common = as_wanted(source, self.dtype, self.may_round)
                common.read_into(own, target.squeeze(tuple(range(len(own), 2))))


def parts_of(source: FileSource) -> tuple[Part, ...]:
    if isinstance(source, StackSource):
        return source.parts
    return (Part(source, (Run(range((*source.shape, 1)[1]), 0),)),)


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by, span.step)


def _in_stack(piece: Region, down: range, across: range) -> Region:
    rows, cols = (*piece, range(1), range(1))[:2]
    return _moved(rows, down.start), _moved(cols, across.start)
