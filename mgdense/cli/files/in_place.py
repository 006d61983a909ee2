"""Refuses to replace IN with a copy that lacks something which the user did not leave out."""

from __future__ import annotations

import argparse
from pathlib import Path

import pyarrow.compute as pc

import mgdense as mg
from mgdense.cli import keeping, left_out
from mgdense.cli.files import inputs

_APPLIED = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"}
_BATCH_CELLS = 1 << 22


def is_asked(args: argparse.Namespace) -> bool:
    given, out = (x.expanduser() for x in (args.file, args.out))
    return bool(given.exists() and out.exists() and out.samefile(given))


def check(args: argparse.Namespace, x: mg.Array) -> None:
    def refuse(what: str, flags: str = "") -> None:
        raise mg.InvalidDataError(
            f"replacing {args.out} would erase {what}; name another file{flags}"
        )

    if left_out.count(args)["rows_left_out"] and not (args.totals or args.empty_rows == "skip"):
        flags = ", or give --totals skip to erase them or --totals keep to read them as data"
        refuse("its rows of totals", flags)
    written = {"columns", *(() if args.no_decode else _APPLIED)}
    if lost := _attributes(args.out.expanduser()) - written:
        refuse(f"the attributes {sorted(lost)}")
    is_text = args.out.suffix.lower() in (".csv", ".tsv", ".txt")
    if is_text and not args.dtype and x.size and (name := _padded_column(args, x)) is not None:
        flags = f", or give --keep {name!r} to keep them or --dtype float64 to write numbers"
        refuse(f"the leading zeros in the column {name!r}", flags)


def _attributes(path: Path) -> set[str]:
    """Those of the array in HDF5 or Zarr."""
    if (suffix := path.suffix.lower()) == ".zarr":
        import zarr

        return {*zarr.open(path, mode="r").attrs}
    if suffix not in (".h5", ".hdf5"):
        return set()
    import h5py

    names = set[str]()
    with h5py.File(path) as file:
        file.visititems(lambda _, y: names.update(y.attrs if isinstance(y, h5py.Dataset) else ()))
    return names


def _padded_column(args: argparse.Namespace, x: mg.Array) -> str | None:
    """One that holds codes such as 007."""
    ctx = mg.Context.of(x)
    names = x.columns or inputs.read_named(ctx, args, exclude=keeping.left_out(args)).columns or ()
    keys = inputs.call(ctx.read_keys, args.file, args, columns=[*dict.fromkeys(names)])
    for top in range(0, len(keys), height := max(1, _BATCH_CELLS // len(names))):
        for name, cells in zip(keys.columns, keys[top : top + height].compute(), strict=True):
            if pc.any(pc.match_substring_regex(cells, r"^ *0\d+ *$")).as_py():
                return name
    return None
