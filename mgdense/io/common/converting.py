"""A file's values in another type than its own, checked as each piece is read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from mgdense.expr import rounding
from mgdense.expr.dtypes import HALVES, DType, HostArray
from mgdense.io.common.source import DerivedSource, FileSource, values_in
from mgdense.layout import Region, as_index, part_of, region_shape, whole

_CACHED = 1 << 18  # elements that stay in cache from the read to the check


@dataclass(frozen=True)
class ConvertedSource(DerivedSource):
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
