"""What `clean`, `convert` and `dedup` write: IN's rows, with their labels and their own types."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import in_place, inputs, outputs
from mgdense.cli.options import flag
from mgdense.cli.progress import Steps

_NO_NAME = re.compile(r"__\w+__|(Unnamed: )?0")
_NUMBERS = ("bool", "int", "uint", "float", "decimal")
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
        self, mask: mg.Array | None, kept: mg.Array, filled: Collection[str] = ()
    ) -> dict[str, Any]:
        """Writes the rows that `mask` has `kept`, or else all. `filled` columns have changed."""
        table = {k: v for keys in self.keys for k, v in outputs.key_member(keys, mask).items()}
        if self.stored is None:
            table[None] = kept
        else:
            table |= self._in_own_types(self.stored, mask, kept, {*filled})
        report = outputs.write(table if self.needs_mask else kept, self.args, self.steps)
        if self.args.command != "convert":
            report |= {"rows_kept": len(kept), "rows_dropped": len(self.x) - len(kept)}
        return report | {"dtype": outputs.written_dtype(kept)}

    def _in_own_types(
        self, stored: mg.Keys, mask: mg.Array | None, kept: mg.Array, filled: set[str]
    ) -> dict[str | None, Any]:
        types = dict(zip(stored.columns, stored.types, strict=True))
        if odd := [x for x in filled if x not in types or types[x].startswith("decimal")]:
            raise mg.InvalidDataError(
                f"{self.args.file}: the column {min(odd)!r} has gaps, and is in a list or holds "
                "decimals; --dtype float32 or float64 writes each value as a column of that type"
            )
        matrix = matrices.as_matrix(kept)
        positions = {name: j for j, name in enumerate(matrices.names_of(matrix))}
        # A `key=value` folder's reals and flags are stored as text.
        computed = filled | {name for name, kind in types.items() if kind == "text"}
        table: dict[str | None, Any] = {}
        for is_computed, names in groupby(types, computed.__contains__):
            if not is_computed:
                table |= outputs.key_member(stored[[*names]], mask)
                continue
            for name in names:
                column, kind = matrix[:, positions[name]], types[name]
                table[name] = column.astype(kind) if kind.startswith("float") else column
        return table


@contextmanager
def opened(args: argparse.Namespace, steps: Steps, widen: bool = True) -> Iterator[Copy]:
    with outputs.opening(args) as ctx:
        with steps.step("open"):
            keys = outputs.checked_keys(ctx, args)
            if keys is None:
                x = inputs.read(ctx, args.file, args, widen=widen)
            else:  # beside keys, every column needs a name
                x = inputs.read_named(ctx, args, widen=widen)
        schema = inputs.schema(ctx, args)
        if replaces_input := in_place.is_asked(args):
            in_place.check(ctx, args, schema)
        index = _index(ctx, args, schema, x) if replaces_input or not args.columns else None
        carried = [own for own in (index, keys) if own is not None]
        yield Copy(args, steps, x, carried, _stored(ctx, args, schema, x))


def _index(
    ctx: mg.Context, args: argparse.Namespace, schema: mg.Schema, x: mg.Array
) -> mg.Keys | None:
    """The row labels to carry: those that are neither excluded nor in the matrix."""
    levels = schema.select(schema.index, inputs.unwanted(args)) if schema.index else []
    if not (levels := [j for j in levels if schema.columns[j] not in x.columns]):
        return None
    index = inputs.call(ctx.read_keys, args.file, args, columns=levels).as_index()
    out = mg.output_format(args.out)
    if out.name != schema.format and _are_row_numbers(index):
        return None
    if not out.is_table:
        raise mg.InvalidDataError(
            f"{args.file} has row labels, which {args.out} cannot hold; name a .parquet or .csv "
            f"file, or leave them out with {flag('exclude', [*index.columns])}"
        )
    return index


def _stored(
    ctx: mg.Context, args: argparse.Namespace, schema: mg.Schema, x: mg.Array
) -> mg.Keys | None:
    """Parquet's own columns, if OUT can hold something of them that the matrix has lost."""
    out = mg.output_format(args.out)
    if schema.format != "parquet" or args.dtype or not out.is_table:
        return None
    if not (columns := schema.select(inputs.listed(args.columns), inputs.unwanted(args))):
        return None
    types = {*(stored := inputs.call(ctx.read_keys, args.file, args, columns=columns)).types}
    if out.name == "text":
        has_decimals = any(kind.startswith("decimal") for kind in types)
        return stored if has_decimals and all(x.startswith(_NUMBERS) for x in types) else None
    # Any NaN may be a null. The other commands write neither.
    may_have_nulls = args.command == "convert" and x.ndim == 2
    return stored if types != {x.dtype.name} or (may_have_nulls and np.isnan(x).any()) else None


def _are_row_numbers(index: mg.Keys) -> bool:
    """Whether they only count the rows, as R does, and as Dask does from 0 in each part."""
    if index.columns[1:] or not _NO_NAME.fullmatch(index.columns[0]):
        return False
    last = 0
    for top in range(0, len(index), _BATCH_ROWS):
        try:
            labels = index[top : top + _BATCH_ROWS].compute()[0].cast("string")
            numbers = labels.cast("int64").to_numpy()
        except (ValueError, NotImplementedError):
            return False
        if not ((np.diff(numbers, prepend=last) == 1) | (numbers == 0)).all():
            return False
        last = numbers[-1]
    return True
