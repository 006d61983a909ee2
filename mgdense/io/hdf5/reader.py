"""Reads through h5py: an array that is not stored plainly, and a table of named fields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr import rounding
from mgdense.expr.dtypes import DType, HostArray
from mgdense.io.common.columns import Schema, Selection, excluding
from mgdense.io.common.requests import ReadRequest
from mgdense.io.common.source import FileSource, chunk_pieces, row_strips
from mgdense.io.hdf5.access import call_with_file, check_can_follow_links
from mgdense.io.hdf5.links import Links
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Region, Shape, as_slice, region_shape, slabs


@dataclass(frozen=True)
class Hdf5Source(FileSource):
    """A dataset or, in order "F", its transpose, as MATLAB stores a matrix."""

    dataset: str
    chunks: Shape | None
    """Along the dataset's own axes."""
    linked: Links
    padding: Any = field(default=None, kw_only=True)
    """The value beyond the end of a netCDF variable that is shorter than its dimension."""

    kind = "an HDF5 file"

    def versions(self, region: Region) -> Sequence[FileVersion]:
        return [self.version, *self.linked.versions]

    def pieces(self, region: Region, most: int) -> list[Region]:
        if not self.chunks:
            return list(slabs(region_shape(region), self.order, most))
        return [*map(self._as_stored, chunk_pieces(self._as_stored(region), self.chunks, most))]

    def fill(self, region: Region, out: HostArray) -> None:
        written = self._read(tuple(map(as_slice, self._as_stored(region))))
        if self.padding is not None:
            out[...] = self.padding
            out = out[tuple(map(slice, written.shape))]
        (out.T if self.order == "F" else out)[...] = written

    def _as_stored(self, region: Region) -> Region:
        return region[::-1] if self.order == "F" else region

    def _read(self, index: tuple[slice, ...], fields: list[str] | None = None) -> Any:
        def read(file: Any) -> Any:
            if self.linked.versions:
                check_can_follow_links(self.path, file)
            found = self.linked.opened(file, self.dataset)
            found.file.flush()  # so that a later write by this process is noticed as a change
            return (found.fields(fields) if fields else found)[index]

        return call_with_file(self.path, read)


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
                pick.of(records), self.dtype, self.path, [pick.name], asked=self.may_round
            )


def _columns(dtype: DType, name: str = "", steps: tuple[Any, ...] = ()) -> Iterator[_Column]:
    if dtype.names is not None:
        for key in dtype.names:
            yield from _columns(dtype[key], f"{name}.{key}" if name else key, (*steps, key))
    elif dtype.shape:
        for number, index in enumerate(np.ndindex(dtype.shape)):
            yield from _columns(dtype.base, f"{name}[{number}]", (*steps, index))
    else:
        yield _Column(name, dtype, steps)


def _numbers_of(key: Any, columns: Sequence[_Column]) -> Any:
    """Replaces each field in `columns=` or `exclude=` by the numbers of the columns inside it."""
    if key is None:
        return None
    found: list[Any] = []
    for word in key if np.ndim(key) else [key]:
        inside = [n for n, x in enumerate(columns) if x.steps[0] == word and x.name != word]
        found += inside or [word]
    return found if np.ndim(key) or found != [key] else key


def table_schema(path: Path, found: Any) -> Schema:
    columns = list(_columns(found.dtype))
    types = tuple("text" if h5py.check_string_dtype(x.dtype) else x.dtype.name for x in columns)
    return Schema(path, tuple(x.name for x in columns), types, is_empty=not len(found))


def open_table(
    version: FileVersion, name: str, found: Any, linked: Links, request: ReadRequest
) -> FieldSource:
    path, columns = version.path, list(_columns(found.dtype))
    if found.ndim != 1:
        raise ShapeError(
            f"{path}: {name!r} holds records of {found.dtype.names} in the shape {found.shape}, "
            "and a table is a vector of records; save each field as a dataset"
        )
    asked = request.selection
    selection = Selection(_numbers_of(asked.columns, columns), _numbers_of(asked.exclude, columns))
    picks = [columns[number] for number in selection.among(table_schema(path, found))]
    if odd := [x for x in picks if x.dtype.kind not in "biuf"]:
        raise InvalidDataError(
            f"{path}: the column {odd[0].name!r} holds {odd[0].dtype}, not real numbers",
            excluding(*(x.name for x in odd)),
        )
    may_round = rounding.accepts_rounding(request.dtype)
    common = rounding.common_type((x.dtype for x in picks), may_round).newbyteorder("=")
    return FieldSource(
        version,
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
        selected=True,
    )
