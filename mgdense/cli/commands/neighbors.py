"""`mgdense neighbors`: a row for each query and each of its nearest rows."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import inputs, outputs
from mgdense.cli.options import explain
from mgdense.cli.report import Steps, printable


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.second.keep and args.queries is None:
        raise argparse.ArgumentTypeError("--queries-options is for a file; give --queries")
    with outputs.opening(args) as ctx:
        with (steps := Steps(3)).step("open"):
            keys = outputs.checked_keys(ctx, args)
            x = matrices.as_matrix(inputs.read(ctx, args.file, args, widen=False))
        queries, query_keys = None, keys
        if args.queries is not None:
            if args.second.keep:
                outputs.check_takes_keys(args.out)
            query_keys, reading = _query_keys(ctx, args)
            queries = _queries(ctx, args, reading, x)
        files = {args.file: x} | ({} if queries is None else {args.queries: queries})
        with steps.step("search"), matrices.naming_bad_values(files):
            distances, indices = mg.neighbors(x, queries, k=args.k, metric=args.metric)
        found = {
            "query": ctx.arange(indices.size) // args.k,
            "neighbor": indices.ravel(),
            "distance": distances.ravel(),
        }
        table: Any = found
        for role, own in (("query", query_keys), ("neighbor", keys)):
            if own is not None:
                renamed = own.with_columns([f"{role}_{name}" for name in own.columns])
                table = table | outputs.key_member(renamed, found[role])
        if not mg.output_format(args.out).is_table:
            table = np.stack([x.astype(np.float64) for x in found.values()], axis=1)
            table = table.with_columns(list(found))
        return {**outputs.write(table, args, steps), "queries": len(indices), "k": args.k}


def _query_keys(
    ctx: mg.Context, args: argparse.Namespace
) -> tuple[mg.Keys | None, argparse.Namespace]:
    """Their own keys, or else IN's if they have them, and the options that leave those out."""
    if args.second.keep or not args.keep:
        with inputs.options_in("--queries-options"):
            return inputs.read_keys(ctx, args.queries, args.second), args.second
    reading = argparse.Namespace(**vars(args.second) | {"keep": args.keep})
    try:
        return inputs.read_keys(ctx, args.queries, reading), reading
    except mg.InvalidDataError as error:
        print(
            f"mgdense: the queries get no keys, unless --queries-options='--keep ...' names them "
            f"({printable(explain(error, args))})",
            file=sys.stderr,
        )
        return None, args.second


def _queries(
    ctx: mg.Context, args: argparse.Namespace, reading: argparse.Namespace, x: mg.Array
) -> mg.Array:
    """With the columns of `x`, by name if both have names."""
    with inputs.options_in("--queries-options"):
        queries = inputs.read(ctx, args.queries, reading, widen=False)
    if queries.ndim == 1:
        return queries[:, None] if x.shape[1] == 1 else queries[None]
    if not (x.columns and queries.columns):
        return queries
    reason = f"{args.file} has; rename it, or leave it out with --exclude"
    return matrices.by_name(queries, x.columns, args.queries, reason)
