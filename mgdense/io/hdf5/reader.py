"""Reads through h5py: an array that is not stored plainly, and a table of named fields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr import rounding
from mgdense.expr.dtypes import DType, HostArray
from mgdense.io.common.columns import Selection, how_to_exclude
from mgdense.io.common.source import FileSource, chunk_pieces, row_strips
from mgdense.io.hdf5.access import check_can_follow_links, using
from mgdense.io.hdf5.links import Links
from mgdense.io.storage.versions import Stamp
from mgdense.layout import Region, Shape, as_slice


@dataclass(frozen=True)
class Hdf5Source(FileSource):
    """In order "F", the transpose of its dataset."""

    dataset: str
    chunks: Shape | None
    """As in the dataset."""
    linked: Links
    """The other files that hold its values."""

    kind = "an HDF5 file"

    def stamps(self, region: Region) -> Sequence[Stamp]:
        return [self.stamp, *self.linked.stamps]

    def pieces(self, region: Region, most: int) -> list[Region]:
        if not self.chunks:
            return super().pieces(region, most)
        return [self._turned(x) for x in chunk_pieces(self._turned(region), self.chunks, most)]

    def fill(self, region: Region, out: HostArray) -> None:
        index = tuple(map(as_slice, self._turned(region)))
        (out.T if self.order == "F" else out)[...] = self._read(index)

    def _turned(self, region: Region) -> Region:
        return region[::-1] if self.order == "F" else region

    def _read(self, index: tuple[slice, ...], fields: list[str] | None = None) -> Any:
        def read(file: Any) -> Any:
            if self.linked.stamps:
                check_can_follow_links(self.stamp.path, file)
            found = self.linked.opened(file, self.dataset)
            found.file.flush()  # so that a later write by this process shows in the stamp
            return (found.fields(fields) if fields else found)[index]

        return using(self.stamp.path, read)


@dataclass(frozen=True)
class PaddedSource(Hdf5Source):
    """A netCDF variable that ends before its unlimited dimension does."""

    padding: Any

    def fill(self, region: Region, out: HostArray) -> None:
        written = self._read(tuple(map(as_slice, region)))
        out[...] = self.padding
        out[tuple(map(slice, written.shape))] = written


class _Column(NamedTuple):
    name: str
    dtype: DType
    steps: tuple[Any, ...]
    """The field names and indices that lead to it from a vector of records."""

    def of(self, records: Any) -> Any:
        for step in self.steps:
            records = records[step if isinstance(step, str) else (..., *step)]
        return records


@dataclass(frozen=True)
class FieldSource(Hdf5Source):
    picks: tuple[_Column, ...]
    record_bytes: int

    @property
    def selected(self) -> bool:
        return True

    def pieces(self, region: Region, most: int) -> list[Region]:
        """Whole rows, since a record is read whole however few of its fields are wanted."""
        height = max(1, most * self.dtype.itemsize // self.record_bytes)
        strips = (
            chunk_pieces(region[:1], self.chunks, height)
            if self.chunks
            else row_strips(region[:1], height)
        )
        return [(rows, *(range(len(span)) for span in region[1:])) for (rows,) in strips]

    def fill(self, region: Region, out: HostArray) -> None:
        rows, cols = (*region, range(1))[:2]
        picks, matrix = [self.picks[j] for j in cols], out if out.ndim == 2 else out[:, None]
        records = self._read((as_slice(rows),), list({pick.steps[0]: None for pick in picks}))
        for number, pick in enumerate(picks):
            matrix[:, number] = rounding.converted(
                pick.of(records), self.dtype, self.stamp.path, [pick.name], asked=self.may_round
            )


def _columns(dtype: DType, name: str = "", steps: tuple[Any, ...] = ()) -> Iterator[_Column]:
    if dtype.names is not None:
        for field in dtype.names:
            yield from _columns(dtype[field], f"{name}.{field}" if name else field, (*steps, field))
    elif dtype.shape:
        for number, index in enumerate(np.ndindex(dtype.shape)):
            yield from _columns(dtype.base, f"{name}[{number}]", (*steps, index))
    else:
        yield _Column(name, dtype, steps)


def _numbers_of(key: Any, columns: Sequence[_Column]) -> Any:
    """`columns=` or `exclude=`, in which a field stands for all of its columns."""
    if key is None:
        return None
    found: list[Any] = []
    for word in key if np.ndim(key) else [key]:
        inside = [n for n, x in enumerate(columns) if x.steps[0] == word and x.name != word]
        found += inside or [word]
    return found if np.ndim(key) or found != [key] else key


def open_table(
    stamp: Stamp,
    name: str,
    found: Any,
    linked: Links,
    selection: Selection,
    dtype: DType | None,
) -> FieldSource:
    path, columns = stamp.path, list(_columns(found.dtype))
    if found.ndim != 1:
        raise ShapeError(
            f"{path}: {name!r} holds records of {found.dtype.names} in the shape {found.shape}, "
            "and a table is a vector of records; save each field as a dataset"
        )
    selection = Selection(
        *(_numbers_of(x, columns) for x in (selection.columns, selection.exclude))
    )
    picks = [columns[number] for number in selection.among([x.name for x in columns], path)]
    if odd := [x for x in picks if x.dtype.kind not in "biuf"]:
        raise InvalidDataError(
            f"{path}: the column {odd[0].name!r} holds {odd[0].dtype}, not real numbers; "
            + how_to_exclude(*(x.name for x in odd))
        )
    may_round = rounding.accepts_rounding(dtype)
    common = rounding.common_type((x.dtype for x in picks), may_round).newbyteorder("=")
    return FieldSource(
        stamp,
        (len(found), len(picks))[: 2 - selection.vector],
        common,
        "C",
        None if selection.vector else tuple(x.name for x in picks),
        name,
        found.chunks,
        linked,
        tuple(picks),
        found.dtype.itemsize,
        may_round=may_round,
    )
