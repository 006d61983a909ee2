"""What `clean`, `convert` and `dedup` write: IN's rows, with their labels and their own types."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import mgdense as mg
from mgdense.cli import keeping, written_types
from mgdense.cli.files import in_place, inputs, outputs
from mgdense.cli.progress import Steps

_NO_NAME = re.compile(r"__\w+__|(Unnamed: )?0")
_BATCH_ROWS = 1 << 20


@dataclass(frozen=True)
class Copy:
    args: argparse.Namespace
    steps: Steps
    x: mg.Array
    keys: list[mg.Keys]
    """The row labels, and the columns of `--keep`."""
    stored: mg.Keys | None
    """Parquet's columns, if `x` has lost their types or their nulls."""

    @property
    def needs_mask(self) -> bool:
        return bool(self.keys) or self.stored is not None

    def write(
        self, rows: mg.Array | None, kept: mg.Array, filled: Collection[str] = ()
    ) -> dict[str, Any]:
        """The rows that a mask has `kept`, or with no mask, all. `filled` columns have changed."""
        table = {k: v for keys in self.keys for k, v in keeping.member(keys, rows).items()}
        if self.stored is None:
            table[None] = kept
        else:
            table |= self._typed(self.stored, rows, kept, {*filled})
        report = outputs.written(table if self.needs_mask else kept, self.args, self.steps)
        return report | {"dtype": written_types.of_array(kept)}

    def _typed(
        self, stored: mg.Keys, rows: mg.Array | None, kept: mg.Array, filled: set[str]
    ) -> dict[str | None, Any]:
        kinds = dict(zip(stored.columns, _types(stored), strict=True))
        if odd := [x for x in filled if x not in kinds or pa.types.is_decimal(kinds[x])]:
            raise mg.InvalidDataError(
                f"{self.args.file}: the column {min(odd)!r} has gaps, and is in a list or holds "
                "decimals; --dtype float32 or float64 writes each value as a column of that type"
            )
        matrix = inputs.as_matrix(kept)
        places = {name: j for j, name in enumerate(inputs.names_of(matrix))}
        # A `key=value` folder's reals and flags are stored as text.
        computed = filled | {name for name, kind in kinds.items() if kind == pa.string()}
        table: dict[str | None, Any] = {}
        for is_computed, names in groupby(kinds, computed.__contains__):
            if not is_computed:
                table |= keeping.member(stored[[*names]], rows)
                continue
            for name in names:
                is_real = pa.types.is_floating(kind := kinds[name])
                column = matrix[:, places[name]]
                table[name] = column.astype(f"float{kind.bit_width}") if is_real else column
        return table


@contextmanager
def opened(args: argparse.Namespace, steps: Steps, **reading: Any) -> Iterator[Copy]:
    with outputs.keyed(args, steps, **reading) as (x, keys):
        if replaces_input := in_place.is_asked(args):
            in_place.check(args, x)
        ctx, to_parquet = mg.Context.of(x), _is_parquet(args.out)
        picks = {"columns": inputs.listed(args.columns), "exclude": keeping.left_out(args) or None}
        index, stored = inputs.call(ctx.read_stored, args.file, args, **picks)
        if args.columns and replaces_input:
            index = _unlisted_index(ctx, args, x)
        if index is not None:
            one_type = outputs.holds_one_type(ctx, args.out)
            changes_format = one_type or to_parquet == (stored is None)
            if changes_format and _are_row_numbers(index):
                index = None
            elif one_type:
                flags = " ".join(f"--exclude {name!r}" for name in index.columns)
                raise mg.InvalidDataError(
                    f"{args.file} has row labels, which {args.out} cannot hold; name a .parquet or "
                    f".csv file, or leave them out with {flags}"
                )
        if stored is not None and (args.dtype or not _needs_own_types(ctx, args, stored, x)):
            stored = None
        carried = [own for own in (index, keys) if own is not None]
        yield Copy(args, steps, x, carried, stored)


def _unlisted_index(ctx: mg.Context, args: argparse.Namespace, x: mg.Array) -> mg.Keys | None:
    """The levels that are neither excluded nor in the matrix."""
    index, _ = inputs.call(ctx.read_stored, args.file, args, exclude=keeping.left_out(args) or None)
    names = [] if index is None else [y for y in index.columns if y not in (x.columns or ())]
    return index[names] if index is not None and names else None


def _is_parquet(out: Path) -> bool:
    suffix = out.suffix.lower()
    return suffix in (".parquet", ".parq", ".pq") or (out.is_dir() and suffix != ".zarr")


def _types(keys: mg.Keys) -> list[pa.DataType]:
    return list(keys[:0].compute().schema.types)


def _needs_own_types(
    ctx: mg.Context, args: argparse.Namespace, stored: mg.Keys, x: mg.Array
) -> bool:
    """Whether OUT can hold something of Parquet's columns that the matrix has lost."""
    kinds = {*_types(stored)}
    if not _is_parquet(args.out):
        has_decimals = any(map(pa.types.is_decimal, kinds))
        is_flat = all(pa.types.is_primitive(y) or pa.types.is_decimal(y) for y in kinds)
        return has_decimals and is_flat and not outputs.holds_one_type(ctx, args.out)
    if kinds - {pa.from_numpy_dtype(x.dtype)}:
        return True
    # Any NaN may be a null. The other commands write neither.
    return args.command == "convert" and x.ndim == 2 and bool(np.isnan(x).any())


def _are_row_numbers(index: mg.Keys) -> bool:
    """Whether they only count the rows, as R does, and as Dask does from 0 in each part."""
    if index.columns[1:] or not _NO_NAME.fullmatch(index.columns[0]):
        return False
    last = 0
    for top in range(0, len(index), _BATCH_ROWS):
        try:
            labels = index[top : top + _BATCH_ROWS].compute()[0].cast(pa.string())
            numbers = labels.cast(pa.int64()).to_numpy()
        except pa.ArrowException:
            return False
        if not ((np.diff(numbers, prepend=last) == 1) | (numbers == 0)).all():
            return False
        last = numbers[-1]
    return True
