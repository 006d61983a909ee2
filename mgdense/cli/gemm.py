"""`mgdense gemm`: multiply two files into a third."""

from __future__ import annotations

import argparse
import time
from typing import Any

import mgdense as mg
from mgdense.cli import outputs
from mgdense.cli.place import open_context, place_of
from mgdense.cli.report import table


def run(args: argparse.Namespace) -> dict[str, Any]:
    # Bad input is refused before any cluster is started.
    with mg.Context(device="cpu") as local:
        _product(local, args)
    outputs.check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        start, product = time.perf_counter(), _product(ctx, args)
        mg.write(product, args.out, overwrite=args.overwrite)
        return {
            "out": str(args.out),
            "shape": product.shape,
            "dtype": str(product.dtype),
            "ran_on": place_of(ctx),
            "seconds": time.perf_counter() - start,
        }


def _product(ctx: mg.Context, args: argparse.Namespace) -> mg.Array:
    a, b = ctx.read(args.a), ctx.read(args.b)
    if a.dtype.kind != "f" and b.dtype.kind != "f":
        a, b = a.astype(float), b.astype(float)
    if b.ndim == 1:
        return mg.gemv(a, b, alpha=args.alpha, trans=args.trans_a)
    transposes = {"trans_a": args.trans_a, "trans_b": args.trans_b}
    return mg.gemm(a, b, alpha=args.alpha, precision=args.precision, **transposes)


def describe(result: dict[str, Any]) -> str:
    shape = " x ".join(f"{size:,}" for size in result["shape"])
    wrote = f"{result['out']}, {shape} {result['dtype']}"
    return table(
        [("Wrote", wrote), ("Ran on", result["ran_on"]), ("Took", f"{result['seconds']:.2f} s")]
    )
