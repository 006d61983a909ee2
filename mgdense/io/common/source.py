"""What every format's reader shares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from mgdense.errors import InvalidDataError, MgdenseError, ShapeError
from mgdense.expr.dtypes import DType, HostArray, widened
from mgdense.expr.files import SourceUnseen
from mgdense.io.storage.versions import Stamp as Stamp
from mgdense.io.storage.versions import unchanged
from mgdense.layout import Order, Region, Shape, positions_between, region_shape, slabs, spans


@contextmanager
def library_errors(path: Path, kind: str) -> Iterator[None]:
    """Each library has exceptions of its own for a damaged file."""
    try:
        yield
    except (MgdenseError, MemoryError, ImportError, PermissionError, SourceUnseen):
        raise
    except Exception as error:
        raise InvalidDataError(f"{path} is damaged or is not {kind}: {error}") from error


@dataclass(frozen=True)
class FileSource:
    stamp: Stamp
    shape: Shape
    dtype: DType
    order: Order
    columns: tuple[str, ...] | None
    may_round: bool = field(default=False, kw_only=True)
    """Whether the user asked for a real type, and so accepts that integers are rounded."""

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        path = self.stamp.path
        try:
            widened(self.dtype)
        except TypeError as error:
            raise InvalidDataError(f"{path}: {error}") from None
        if len(self.shape) > 2:
            raise ShapeError(
                f"{path} holds a {len(self.shape)}-D array of shape {self.shape}; "
                "reshape it to 2 dimensions"
            )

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
    def rows_left_out(self) -> int:
        """The file's totals and empty rows that are not read."""
        return 0

    def within(self, region: Region) -> FileSource:
        return self

    def stamps(self, region: Region) -> Sequence[Stamp]:
        """The files that hold the values in `region`, which may be empty or have negative steps."""
        return [self.stamp]

    def check(self, region: Region) -> None:
        for stamp in self.stamps(region):
            stamp.check()

    @contextmanager
    def reading(self, region: Region) -> Iterator[None]:
        with unchanged(self.stamps(region)), library_errors(self.stamp.path, self.kind):
            yield

    def pieces(self, region: Region, most: int) -> list[Region]:
        return list(slabs(region_shape(region), self.order, most))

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
        facts = stored.stamp, stored.shape, dtype, stored.order, stored.columns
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


def values_in(source: FileSource, region: Region) -> HostArray:
    """In the source's own type."""
    values = np.empty(region_shape(region), source.dtype.newbyteorder("="), source.piece_order)
    source.read_into(region, values)
    return values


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
    """Positions of whole rows."""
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
    listed = ", ".join(map(repr, found[:20])) + ", ..." * (len(found) > 20)
    missing = "" if wanted is None else f" no dataset {wanted!r}, but"
    raise InvalidDataError(
        f"{path} holds{missing} {f'the datasets {listed}' if found else 'no array'}; "
        "name one with dataset= (--dataset)"
    )
