"""Decodes one Parquet file: plain columns a row group at a time, and lists in batches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.source import cut_at, groups_at, interleaved
from mgdense.io.common.tables import TableSource
from mgdense.io.parquet import lists
from mgdense.io.parquet.footer import footer_of, reader_of
from mgdense.io.parquet.lists import Batches, Cursors
from mgdense.layout import Order, Region, as_slice, positions_between, spans


class Band(NamedTuple):
    """Neighbouring columns of the array: plain ones of the file, or the values of one list."""

    columns: range
    fields: tuple[int, ...]
    """Positions among the footer's columns."""
    is_list: bool


@dataclass(frozen=True)
class ParquetSource(TableSource):
    bands: tuple[Band, ...]
    first_group: int = 0
    """The row group that `edges` starts with."""
    cursors: Cursors = field(default_factory=Cursors, init=False, compare=False, repr=False)

    kind = "Parquet"

    @property
    def piece_order(self) -> Order:
        return "C" if any(band.is_list for band in self.bands) else "F"

    def within(self, region: Region) -> ParquetSource:
        met = groups_at(region[0] if region else range(1), self.edges)
        edges = self.edges[met.start : met.stop + 1]
        return replace(self, columns=None, edges=edges, first_group=self.first_group + met.start)

    @contextmanager
    def reading(self, region: Region) -> Iterator[None]:
        with super().reading(region), self.cursors.over(region[0] if region else range(1)):
            yield

    def pieces(self, region: Region, most: int) -> list[Region]:
        return interleaved(self.streams(region, most))

    def streams(self, region: Region, most: int) -> list[list[Region]]:
        rows, cols = (*region, range(1), range(1))[:2]
        streams: list[list[Region]] = []
        for group in groups_at(rows, self.edges):
            top, bottom = self.edges[group : group + 2]
            down = positions_between(rows, top, bottom)
            for band in self.bands if down else ():
                across = positions_between(cols, band.columns.start, band.columns.stop)
                if not band.is_list:
                    strips = spans(len(across), most // len(down))
                    streams += [[(down, across[as_slice(x)])[: len(region)]] for x in strips]
                elif across:
                    height = lists.batch_height(self.tuning, len(band.columns))
                    height *= max(1, most // (height * len(band.columns)))
                    cuts = cut_at(rows, [*range(top, bottom, height), bottom])
                    streams.append([(cut, across) for cut in cuts])
        return streams

    def fill(self, region: Region, out: HostArray) -> None:
        column = region[1][0] if len(region) == 2 else 0
        if not (band := self._band(column)).is_list:
            super().fill(region, out)
            return
        (rows, cols), (group,) = region, groups_at(region[0], self.edges)
        height, top = lists.batch_height(self.tuning, len(band.columns)), self.edges[group]
        across = slice(column - band.columns.start, cols[-1] + 1 - band.columns.start, cols.step)
        name = footer_of(self.version).columns[band.fields[0]].name
        batches = partial(self._batches, group, band)
        for number in range((rows[0] - top) // height, (rows[-1] - top) // height + 1):
            start = top + number * height
            if down := positions_between(rows, start, start + height):
                cells = self.cursors.take((group, band), number, batches)
                lists.check_lengths(self.path, name, cells, len(band.columns), start)
                values = lists.as_matrix(self, name, cells, len(band.columns))
                wanted = values[rows[down[0]] - start :: rows.step, across]
                out[as_slice(down)] = wanted[: len(down)]

    def _band(self, column: int) -> Band:
        return next(band for band in self.bands if column in band.columns)

    def _batches(self, group: int, band: Band, rows: range) -> Batches:
        height = lists.batch_height(self.tuning, len(band.columns))
        top, bottom = self.edges[group : group + 2]
        inside = rows[as_slice(positions_between(rows, top, bottom))]
        last = (max(inside[0], inside[-1]) - top) // height
        leaf = footer_of(self.version).columns[band.fields[0]].leaf
        assert isinstance(leaf, int)
        decoded = lists.batches(self.version, self.first_group + group, leaf, height)
        for number in range(last):
            cells = next(decoded)
            if positions_between(inside, top + number * height, top + (number + 1) * height):
                yield number, cells
        cells = next(decoded)
        decoded.close()  # a block may span more row groups than a process may have open files
        yield last, cells

    def decode(self, group: int, columns: range) -> pa.Table:
        band, known = self._band(columns[0]), footer_of(self.version).columns
        wanted = [known[band.fields[j - band.columns.start]] for j in columns]
        leaves = list(dict.fromkeys(x.leaf for x in wanted if isinstance(x.leaf, int)))
        with reader_of(self.version) as reader:
            table = reader.read_row_group(self.first_group + group, leaves, use_threads=False)
        if len(leaves) == len(wanted):
            return table
        stored = dict(zip(leaves, table.columns, strict=True))
        rows = np.arange(self.edges[group], self.edges[group + 1])
        values = [stored[x] if isinstance(x, int) else x.start + x.step * rows for *_, x in wanted]
        return pa.table(values, [x.name for x in wanted])

    def words(self, group: int) -> pa.ChunkedArray:
        return self.decode(group, range(1))[0].cast(pa.string())
