"""`mgdense gemm`: multiply two files into a third."""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import inputs, outputs
from mgdense.cli.place import open_context
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    inputs.check_exist(args.a, args.b)
    outputs.check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        with (steps := Steps(2)).step("open"):
            product = _product(ctx, args)
        return outputs.written(product, args, steps)


def _product(ctx: mg.Context, args: argparse.Namespace) -> mg.Array:
    a = inputs.read(ctx, args.a, args)
    with inputs.options_in("--b-options"):
        b = inputs.read_second(ctx, args.b, args, args.dtype)
    if a.dtype.kind in "bi" and b.dtype.kind in "bi":
        a, b = a.astype(float), b.astype(float)
    if b.ndim == 1:
        return mg.gemv(a, b, alpha=args.alpha, trans=args.trans_a)
    return mg.gemm(a, b, alpha=args.alpha, trans_a=args.trans_a, trans_b=args.trans_b)


describe = outputs.describe_written
