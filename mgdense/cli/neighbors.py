"""`mgdense neighbors`: a row for each query and each of its nearest rows."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import inputs, keeping, outputs
from mgdense.cli.progress import Steps
from mgdense.cli.report import printable


def run(args: argparse.Namespace) -> dict[str, Any]:
    inputs.check_exist(*filter(None, [args.queries]))
    if args.second.keep and args.queries is None:
        raise argparse.ArgumentTypeError("--queries-options is for a file; give --queries")
    keeping.check_output(argparse.Namespace(keep=args.second.keep, out=args.out))
    with outputs.keyed(args, steps := Steps(3), named=False, widen=False) as (given, keys):
        x, ctx = inputs.as_matrix(given), mg.Context.of(given)
        queries, query_keys = None, keys
        if args.queries is not None:
            query_keys = _query_keys(ctx, args)
            queries = _queries(ctx, args, x)
        files = {args.file: x} | ({} if queries is None else {args.queries: queries})
        with steps.step("search"), inputs.naming_bad_values(files):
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
                table = table | keeping.member(renamed, found[role])
        if keeping.holds_one_type(args.out):
            table = np.stack([x.astype(np.float64) for x in found.values()], axis=1)
            table = table.with_columns(list(found))
        return {**outputs.written(table, args, steps), "queries": len(indices), "k": args.k}


def _query_keys(ctx: mg.Context, args: argparse.Namespace) -> mg.Keys | None:
    """Those that its own options name, or else IN's, which queries need not have."""
    if args.second.keep or not args.keep:
        with inputs.options_in("--queries-options"):
            return keeping.keys_of(ctx, args.queries, args.second)
    args.second.keep = args.keep
    try:
        return keeping.keys_of(ctx, args.queries, args.second)
    except mg.InvalidDataError as error:
        args.second.keep = None
        print(
            f"mgdense: the queries get no keys, unless --queries-options='--keep ...' names them "
            f"({printable(str(error))})",
            file=sys.stderr,
        )
        return None


def _queries(ctx: mg.Context, args: argparse.Namespace, x: mg.Array) -> mg.Array:
    """With the columns of `x`, by name if both have names."""
    with inputs.options_in("--queries-options"):
        queries = inputs.read(
            ctx,
            args.queries,
            args.second,
            widen=False,
            exclude=keeping.left_out(args.second) or None,
        )
    if queries.ndim == 1:
        return queries[:, None] if x.shape[1] == 1 else queries[None]
    if not (x.columns and queries.columns) or x.columns == queries.columns:
        return queries
    if missing := [name for name in x.columns if name not in queries.columns]:
        raise mg.InvalidDataError(
            f"{args.queries} has no column {missing[0]!r}, which {args.file} has; rename it, or "
            "leave it out with --exclude"
        )
    return queries[list(x.columns)]


describe = outputs.describe_written
