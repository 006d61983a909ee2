"""`--keep`: columns that go from IN to OUT as they are, and stay out of the matrix."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import mgdense as mg
from mgdense.cli.files import inputs


def keys_of(ctx: mg.Context, path: Path, args: argparse.Namespace) -> mg.Keys | None:
    if not args.keep:
        return None
    names = [*dict.fromkeys(inputs.listed(args.keep) or ())]
    return inputs.call(ctx.read_keys, path, args, columns=names)


def left_out(args: argparse.Namespace) -> list[str]:
    return [*(inputs.listed(args.exclude) or ()), *(inputs.listed(args.keep) or ())]


def matrix(
    ctx: mg.Context, args: argparse.Namespace, named: bool = True, **reading: Any
) -> mg.Array:
    """IN, less the kept columns. To be written beside those, the others must be `named`."""
    if not (args.keep and named):
        return inputs.read(ctx, args.file, args, exclude=left_out(args) or None, **reading)
    return inputs.read_named(ctx, args, exclude=left_out(args), **reading)


def member(keys: mg.Keys | None, rows: Any = None) -> dict[str | None, Any]:
    """The first entry of a table for `mg.write`, if there are keys."""
    return {} if keys is None else {keys.columns[0]: keys if rows is None else keys[rows]}
