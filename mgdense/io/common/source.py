"""What every format's reader shares."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from mgdense.arrays.columns.names import format_labels
from mgdense.errors import InvalidDataError, MgdenseError, Remedy, ShapeError
from mgdense.expr import rounding
from mgdense.expr.dtypes import HALVES, DType, HostArray, widened
from mgdense.expr.files import SourceUnseen
from mgdense.io.common.columns import Schema, column_names
from mgdense.io.storage.versions import FileVersion, unchanged
from mgdense.layout import (
    Order,
    Region,
    Shape,
    as_index,
    part_of,
    positions_between,
    region_shape,
    spans,
    whole,
)
from mgdense.tuning import DEFAULT, Tuning

_CACHED = 1 << 18  # elements that stay in cache from the read to the check
_MOST_OPEN = 32
"""Twice the reading threads, so that they seldom meet in one stream."""


@contextmanager
def library_errors(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (MgdenseError, MemoryError, ImportError, PermissionError, SourceUnseen):
        raise
    except Exception as error:
        raise InvalidDataError(f"{path} is damaged or is not {kind}: {error}") from error


@dataclass(frozen=True)
class FileSource:
    version: FileVersion
    shape: Shape
    dtype: DType
    order: Order
    columns: tuple[str, ...] | None
    _: KW_ONLY
    may_round: bool = False
    """Whether the user asked for a real type, and so accepts that integers are rounded."""
    seekable: bool = False
    selected: bool = False
    """Whether an HDF5 dataset's source holds only the columns that were asked for."""
    skipped_rows: int = 0
    """How many of the file's rows are not read, being totals or empty."""
    tuning: Tuning = field(default=DEFAULT, repr=False)

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        try:
            widened(self.dtype)
        except TypeError as error:
            raise InvalidDataError(f"{self.path}: {error}") from None
        if len(self.shape) > 2:
            raise ShapeError(
                f"{self.path} holds a {len(self.shape)}-D array of shape {self.shape}; "
                "reshape it to 2 dimensions"
            )

    @property
    def path(self) -> Path:
        return self.version.path

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def piece_order(self) -> Order:
        return self.order

    def schema(self) -> Schema:
        return array_schema(self.path, self.shape, self.dtype, self.columns)

    def within(self, region: Region) -> FileSource:
        return self

    def versions(self, region: Region) -> Sequence[FileVersion]:
        """The files that hold the values in `region`, which may be empty or have negative steps."""
        return [self.version]

    def check(self, region: Region) -> None:
        for version in self.versions(region):
            version.check()

    @contextmanager
    def reading(self, region: Region) -> Iterator[None]:
        with unchanged(self.versions(region)), library_errors(self.path, self.kind):
            yield

    def pieces(self, region: Region, most: int) -> list[Region]:
        """One piece, for values that are decompressed only from their start."""
        return [whole(region_shape(region))]

    def streams(self, region: Region, most: int) -> list[list[Region]]:
        """The pieces, in lists that must each be decoded from first to last."""
        return [[piece] for piece in self.pieces(region, most)]

    def read_into(self, region: Region, out: HostArray) -> None:
        flips: Any = (*(slice(None, None, 1 if span.step > 0 else -1) for span in region), ...)
        ascending = tuple(span[flip] for span, flip in zip(region, flips, strict=False))
        self.fill(ascending, out[flips])

    def fill(self, region: Region, out: HostArray) -> None:
        """As `read_into`, for a region with no negative step."""
        raise NotImplementedError


@dataclass(frozen=True)
class DerivedSource(FileSource):
    """A source whose values are computed from another source's, cell by cell."""

    stored: FileSource

    @classmethod
    def of(cls, stored: FileSource, dtype: DType, *fields: Any, may_round: bool) -> Self:
        shared = stored.version, stored.shape, dtype, stored.order, stored.columns, stored
        seekable, selected = stored.seekable, stored.selected
        return cls(*shared, *fields, may_round=may_round, seekable=seekable, selected=selected)

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.stored.kind

    @property
    def piece_order(self) -> Order:
        return self.stored.piece_order

    def within(self, region: Region) -> Self:
        return replace(self, stored=self.stored.within(region))

    def check(self, region: Region) -> None:
        self.stored.check(region)

    def reading(self, region: Region) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.stored.reading(region)

    def pieces(self, region: Region, most: int) -> list[Region]:
        return self.stored.pieces(region, most)


@dataclass(frozen=True)
class ConvertedSource(DerivedSource):
    """A file's values in another type than its own, checked as each piece is read."""

    wanted: frozenset[int] | None = None
    """The columns that will be picked from it. The values of the others are not checked."""

    def fill(self, region: Region, out: HostArray) -> None:
        is_cut = self.seekable and all(region)
        for piece in self.pieces(region, _CACHED) if is_cut else [whole(region_shape(region))]:
            values, names = values_in(self.stored, own := part_of(region, piece)), self.columns
            if self.wanted is not None:
                values[:, [j not in self.wanted for j in own[1]]] = 0
            if names and len(own) == 2:
                names = tuple(names[j] for j in own[1])
            out[as_index(piece)] = rounding.converted(
                values, self.dtype, self.path, names, asked=self.may_round
            )


def as_wanted(
    source: FileSource, dtype: DType, asked: bool, columns: Collection[int] | None = None
) -> FileSource:
    """Wraps `source` in a checked conversion, unless a plain copy to `dtype` is always right."""
    rounding.check_whole(source.dtype, dtype, source.path)
    is_halved = dtype in HALVES and dtype != source.dtype  # a plain copy may round twice
    if not (is_halved or rounding.can_fail(source.dtype, dtype, asked=asked)):
        return source
    wanted = None if columns is None else frozenset(columns)
    return ConvertedSource.of(source, dtype, wanted, may_round=asked)


def array_schema(path: Path, shape: Shape, dtype: DType, names: tuple[str, ...] | None) -> Schema:
    names = column_names(names, shape)
    return Schema(path, names, (dtype.name,) * len(names), is_empty=0 in shape[:1])


def values_in(source: FileSource, region: Region) -> HostArray:
    values = np.empty(region_shape(region), source.dtype.newbyteorder("="), source.piece_order)
    source.read_into(region, values)
    return values


def groups_at(rows: range, edges: Sequence[int]) -> range:
    """The numbers of the groups that `rows` spans, where `edges` has each one's first row."""
    if not rows:
        return range(0)
    low, high = sorted((rows[0], rows[-1]))
    return range(bisect_right(edges, low) - 1, bisect_right(edges, high))


def cut_at(span: range, edges: Sequence[int]) -> list[range]:
    """The positions in `span` between each edge and the next."""
    return [found for pair in pairwise(edges) if (found := positions_between(span, *pair))]


def chunk_pieces(region: Region, chunks: Shape, most: int) -> list[Region]:
    """Pieces of whole chunks, so that none is decompressed twice."""
    pieces: list[Region] = [()]
    room = max(1, most // math.prod(chunks))
    for span, chunk in zip(region[::-1], chunks[::-1], strict=True):
        low, high = sorted((span[0], span[-1]))
        count = min(room, high // chunk - low // chunk + 1)
        cuts = cut_at(span, range(low // chunk * chunk, high + count * chunk + 1, count * chunk))
        pieces, room = [(cut, *piece) for cut in cuts for piece in pieces], room // count
    return pieces


def row_strips(region: Region, most: int, multiple: int = 1) -> list[Region]:
    """Cuts a region into pieces of whole rows, whose heights are a `multiple`."""
    if not region:
        return [()]
    shape = region_shape(region)
    height = max(1, most // max(math.prod(shape[1:]), 1) // multiple) * multiple
    return [(rows, *map(range, shape[1:])) for rows in spans(shape[0], height)]


def interleaved(streams: list[list[Region]]) -> list[Region]:
    """A piece of each stream in turn, so that threads which take them in order do not wait."""
    waiting, pieces = deque(map(deque, filter(None, streams))), []
    active: deque[deque[Region]] = deque()
    while waiting or active:
        stream = waiting.popleft() if waiting and len(active) < _MOST_OPEN else active.popleft()
        pieces.append(stream.popleft())
        if stream:
            active.append(stream)
    return pieces


def stored_names(names: Any, shape: Shape) -> tuple[str, ...] | None:
    """The column names in an attribute, or None unless it has one for each column."""
    is_list = hasattr(names, "__len__") and not isinstance(names, str | bytes)
    if not is_list or (len(names),) != shape[1:]:
        return None
    return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)


def only_dataset(path: Path, found: Sequence[str], wanted: str | None) -> str:
    if wanted is not None and wanted.strip("/") in found:
        return wanted.strip("/")
    if wanted is None and len(found) == 1:
        return found[0]
    missing = "" if wanted is None else f" no dataset {wanted!r}, but"
    held = f"the datasets {format_labels(found)}" if found else "no array"
    raise InvalidDataError(f"{path} holds{missing} {held}", Remedy("name one with {dataset}"))
