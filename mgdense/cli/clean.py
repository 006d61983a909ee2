"""`mgdense clean`: a file's rows that hold only finite values."""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import inputs, outputs
from mgdense.cli.place import open_context
from mgdense.cli.progress import Steps
from mgdense.cli.slices import in_blocks_that_fit


def run(args: argparse.Namespace) -> dict[str, Any]:
    inputs.check_exist(args.file)
    outputs.check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        with (steps := Steps(3)).step("open"):
            x = inputs.read(ctx, args.file, args)
        with steps.step("drop bad rows"):
            kept = mg.drop_nonfinite(in_blocks_that_fit(x))
        counts = {"rows_kept": len(kept), "rows_dropped": len(x) - len(kept)}
        return {**outputs.written(kept, args, steps), **counts}


describe = outputs.describe_written
