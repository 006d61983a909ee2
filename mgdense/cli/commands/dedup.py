"""`mgdense dedup`: a file's rows that have no earlier row within a radius."""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import copying, outputs
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.radius < 0 and args.metric != "inner":
        raise argparse.ArgumentTypeError(
            f"--radius must be 0 or more for the {args.metric} metric, got {args.radius:g}"
        )
    with copying.opened(args, steps := Steps(3), widen=False) as copy:
        rows = matrices.as_matrix(x := copy.x)
        with steps.step("search"), matrices.naming_bad_values({args.file: rows}):
            kept = x[is_first := ~mg.duplicated(rows, args.radius, metric=args.metric)]
        return copy.write(is_first, kept)


describe = outputs.describe_written
