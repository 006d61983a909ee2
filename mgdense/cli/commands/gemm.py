"""`mgdense gemm`: multiply two files into a third."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.cluster import open_context
from mgdense.cli.files import inputs, outputs
from mgdense.cli.report import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    outputs.check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        with (steps := Steps(2)).step("open"):
            product = _product(ctx, args)
        return outputs.write(product, args, steps)


def _product(ctx: mg.Context, args: argparse.Namespace) -> mg.Array:
    a = inputs.read(ctx, args.a, args)
    with inputs.options_in("--b-options"):
        b = inputs.read(ctx, args.b, args.second, dtype=args.second.dtype or args.dtype)
    are_whole = a.dtype.kind in "bi" and b.dtype.kind in "bi"
    if are_whole and args.alpha.is_integer() and args.alpha and a.size and b.size:
        return _integer_product(args, a, b)
    matrices.check_unrounded(a, args.a)
    matrices.check_unrounded(b, args.b)
    a, b = (a.astype(float), b.astype(float)) if are_whole else (a, b)
    return _scaled_product(args, a, b, args.alpha)


def _scaled_product(args: argparse.Namespace, a: mg.Array, b: mg.Array, alpha: float) -> mg.Array:
    if b.ndim == 1:
        return mg.gemv(a, b, alpha=alpha, trans=args.trans_a)
    return mg.gemm(a, b, alpha=alpha, trans_a=args.trans_a, trans_b=args.trans_b)


def _integer_product(args: argparse.Namespace, a: mg.Array, b: mg.Array) -> mg.Array:
    """In float64, which is far quicker, if no sum can be rounded there. Otherwise in int64."""
    reals = a.astype(float), b.astype(float)
    product = _scaled_product(args, *reals, args.alpha)
    sizes, terms = [*map(abs, reals)], a.shape[0 if args.trans_a else -1]
    largest = np.prod(mg.compute(*(x.max() for x in sizes)))
    if abs(args.alpha) * terms * largest < 2**53:
        return product
    if (bound := float(_scaled_product(args, sizes[0], sizes[1], abs(args.alpha)).max())) < 2**53:
        return product
    if bound > 2**63 * (1 - terms * np.finfo(float).eps):  # the bound itself is rounded
        raise mg.InvalidDataError(
            f"the product of the integers in {args.a} and {args.b} may reach {bound:.3g}, which "
            "does not fit int64; accept rounding with --dtype float64"
        )
    left, right = a.T if args.trans_a else a, b.T if args.trans_b else b
    exact: mg.Array = int(args.alpha) * (left.astype(np.int64) @ right.astype(np.int64))
    return exact
