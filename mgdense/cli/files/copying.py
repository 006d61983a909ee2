"""What `clean`, `convert` and `dedup` write: IN's rows, with their labels and their own types."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import inputs, outputs
from mgdense.cli.options import flag
from mgdense.cli.report import Steps

_NO_NAME = re.compile(r"__\w+__|(Unnamed: )?0")
_NUMBERS = ("bool", "int", "uint", "float", "decimal")
_BATCH_ROWS, _BATCH_CELLS = 1 << 20, 1 << 22


class Copy:
    """Opens IN as the matrix `x`, and as the columns that reach OUT beside it or in its place."""

    def __init__(
        self, ctx: mg.Context, args: argparse.Namespace, steps: Steps, widen: bool = True
    ) -> None:
        self.args, self.steps, self._out = args, steps, mg.output_format(args.out)
        self._read_keys = partial(inputs.call, ctx.read_keys, args.file, args)
        with steps.step("open"):
            if (keys := outputs.checked_keys(ctx, args)) is None:
                self.x = inputs.read(ctx, args.file, args, widen=widen)
            else:  # beside keys, every column needs a name
                self.x = inputs.read_named(ctx, args, widen=widen)
        self._schema = inputs.schema(ctx, args)
        given, out = args.file.expanduser(), args.out.expanduser()
        if replaces_input := given.exists() and out.exists() and out.samefile(given):
            self._check_nothing_is_erased()
        index = self._index() if replaces_input or not args.columns else None
        self.keys = [own for own in (index, keys) if own is not None]
        self.stored = self._stored()
        self.needs_mask = bool(self.keys) or self.stored is not None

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

    def _select(self, columns: Sequence[str] | None) -> list[int]:
        """The positions in the schema of these columns, or of all, but for the unwanted ones."""
        schema, unwanted = self._schema, inputs.unwanted(self.args) or ()
        # An unnamed index that only some parts store may be excluded, but is not in the schema.
        known = [x for x in unwanted if x in schema.columns or not x.startswith("__index_level_")]
        return schema.select(columns, known)

    def _index(self) -> mg.Keys | None:
        """The row labels to carry: those that are neither excluded nor in the matrix."""
        args, schema = self.args, self._schema
        levels = self._select(schema.index) if schema.index else []
        if not (levels := [j for j in levels if schema.columns[j] not in (self.x.columns or ())]):
            return None
        index = self._read_keys(columns=levels).as_index()
        if self._out.name != schema.format and _are_row_numbers(index):
            return None
        if not self._out.is_table:
            raise mg.InvalidDataError(
                f"{args.file} has row labels, which {args.out} cannot hold; name a .parquet or "
                f".csv file, or leave them out with {flag('exclude', [*index.columns])}"
            )
        return index

    def _stored(self) -> mg.Keys | None:
        """Parquet's own columns, if OUT can hold their types or nulls, which `x` has lost."""
        args, x = self.args, self.x
        if self._schema.format != "parquet" or args.dtype or not self._out.is_table:
            return None
        if not (columns := self._select(inputs.listed(args.columns))):
            return None
        types = {*(stored := self._read_keys(columns=columns)).types}
        if self._out.name == "text":
            has_decimals = any(kind.startswith("decimal") for kind in types)
            return stored if has_decimals and all(y.startswith(_NUMBERS) for y in types) else None
        # Any NaN may be a null. The other commands write neither.
        keeps_nan = args.command == "convert" and x.ndim == 2
        return stored if types != {x.dtype.name} or (keeps_nan and np.isnan(x).any()) else None

    def _check_nothing_is_erased(self) -> None:
        """Refuses to replace IN with a copy that lacks what the user did not leave out."""

        def refuse(what: str, *remedies: str) -> None:
            fault = f"replacing {args.out} would erase {what}"
            raise mg.InvalidDataError(fault, "name another file", *remedies)

        args, schema = self.args, self._schema
        if any(args.skipped_rows.values()) and not (args.totals or args.empty_rows == "skip"):
            flags = "give --totals skip to erase them or --totals keep to read them as data"
            refuse("its rows of totals", flags)
        if schema.attributes:
            refuse(f"the attributes {list(schema.attributes)}")
        if schema.format == "text" and not args.dtype and (name := self._padded_column()):
            flags = f"give --keep {name!r} to keep them or --dtype float64 to write numbers"
            refuse(f"the leading zeros in the column {name!r}", flags)

    def _padded_column(self) -> str | None:
        """The name of a column of the matrix that holds codes such as 007."""
        columns = [*dict.fromkeys(self._select(inputs.listed(self.args.columns)))]
        keys = self._read_keys(columns=columns)
        for top in range(0, len(keys), height := max(1, _BATCH_CELLS // len(columns))):
            for name, cells in zip(keys.columns, keys[top : top + height].compute(), strict=True):
                if pc.any(pc.match_substring_regex(cells, r"^ *0\d+ *$")).as_py():
                    return name
        return None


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
