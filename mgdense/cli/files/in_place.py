"""Refuses to replace IN with a copy that lacks something which the user did not leave out."""

from __future__ import annotations

import argparse

import pyarrow.compute as pc

import mgdense as mg
from mgdense.cli.files import inputs

_BATCH_CELLS = 1 << 22


def is_asked(args: argparse.Namespace) -> bool:
    given, out = (x.expanduser() for x in (args.file, args.out))
    return bool(given.exists() and out.exists() and out.samefile(given))


def check(ctx: mg.Context, args: argparse.Namespace, schema: mg.Schema) -> None:
    def refuse(what: str, *remedies: str) -> None:
        fault = f"replacing {args.out} would erase {what}"
        raise mg.InvalidDataError(fault, "name another file", *remedies)

    if any(args.skipped_rows.values()) and not (args.totals or args.empty_rows == "skip"):
        flags = "give --totals skip to erase them or --totals keep to read them as data"
        refuse("its rows of totals", flags)
    if schema.attributes:
        refuse(f"the attributes {list(schema.attributes)}")
    if schema.format == "text" and not args.dtype and (name := _padded_column(ctx, args, schema)):
        flags = f"give --keep {name!r} to keep them or --dtype float64 to write numbers"
        refuse(f"the leading zeros in the column {name!r}", flags)


def _padded_column(ctx: mg.Context, args: argparse.Namespace, schema: mg.Schema) -> str | None:
    """The name of a column of the matrix that holds codes such as 007."""
    columns = [*dict.fromkeys(schema.select(inputs.listed(args.columns), inputs.unwanted(args)))]
    keys = inputs.call(ctx.read_keys, args.file, args, columns=columns)
    for top in range(0, len(keys), height := max(1, _BATCH_CELLS // len(columns))):
        for name, cells in zip(keys.columns, keys[top : top + height].compute(), strict=True):
            if pc.any(pc.match_substring_regex(cells, r"^ *0\d+ *$")).as_py():
                return name
    return None
