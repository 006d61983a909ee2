"""What every format's reader shares."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from mgdense.arrays.columns.names import format_labels
from mgdense.errors import InvalidDataError, MgdenseError, Remedy, ShapeError
from mgdense.expr.dtypes import DType, HostArray, widened
from mgdense.expr.files import SourceUnseen
from mgdense.io.common.columns import Schema, column_names
from mgdense.io.storage.versions import FileVersion, unchanged
from mgdense.layout import Order, Region, Shape, positions_between, region_shape, slabs, spans
from mgdense.tuning import DEFAULT, Tuning


@contextmanager
def library_errors(path: Path, kind: str) -> Iterator[None]:
    """Turns a library's own exceptions for a damaged file into ours."""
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
    may_round: bool = field(default=False, kw_only=True)
    """Whether the user asked for a real type, and so accepts that integers are rounded."""
    tuning: Tuning = field(default=DEFAULT, kw_only=True, repr=False)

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

    @property
    def seekable(self) -> bool:
        return False

    @property
    def selected(self) -> bool:
        """Whether an HDF5 dataset's source holds only the columns that were asked for."""
        return False

    @property
    def skipped_rows(self) -> int:
        """How many of the file's rows are not read, being totals or empty."""
        return 0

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
        return list(slabs(region_shape(region), self.order, most))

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
    """Values that follow from another source's, cell by cell."""

    stored: FileSource

    @classmethod
    def of(cls, stored: FileSource, dtype: DType, *own: Any, **named: Any) -> Self:
        facts = stored.version, stored.shape, dtype, stored.order, stored.columns
        return cls(*facts, stored, *own, **named)

    @property
    def piece_order(self) -> Order:
        return self.stored.piece_order

    @property
    def seekable(self) -> bool:
        return self.stored.seekable

    @property
    def selected(self) -> bool:
        return self.stored.selected

    def within(self, region: Region) -> Self:
        return replace(self, stored=self.stored.within(region))

    def check(self, region: Region) -> None:
        self.stored.check(region)

    def reading(self, region: Region) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.stored.reading(region)

    def pieces(self, region: Region, most: int) -> list[Region]:
        return self.stored.pieces(region, most)


def array_schema(path: Path, shape: Shape, dtype: DType, names: tuple[str, ...] | None) -> Schema:
    names = column_names(names, shape)
    return Schema(path, names, (dtype.name,) * len(names), is_empty=0 in shape[:1])


def values_in(source: FileSource, region: Region) -> HostArray:
    """Reads `region` in the source's own type."""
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


def stored_names(names: Any, shape: Shape) -> tuple[str, ...] | None:
    """An attribute as column names, if it is that."""
    if (
        not hasattr(names, "__len__")
        or isinstance(names, str | bytes)
        or (len(names),) != shape[1:]
    ):
        return None
    return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)


def only_dataset(path: Path, found: Sequence[str], wanted: str | None) -> str:
    if wanted is not None and wanted.strip("/") in found:
        return wanted
    if wanted is None and len(found) == 1:
        return found[0]
    missing = "" if wanted is None else f" no dataset {wanted!r}, but"
    held = f"the datasets {format_labels(found)}" if found else "no array"
    raise InvalidDataError(f"{path} holds{missing} {held}", Remedy("name one with {dataset}"))
