"""`mgdense convert`: the same values in another format."""

from __future__ import annotations

import argparse
from typing import Any

from mgdense.cli import inputs, outputs
from mgdense.cli.place import open_context
from mgdense.cli.progress import Steps
from mgdense.cli.slices import in_blocks_that_fit


def run(args: argparse.Namespace) -> dict[str, Any]:
    inputs.check_exist(args.file)
    outputs.check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        with (steps := Steps(2)).step("open"):
            x = inputs.read(ctx, args.file, args)
        return outputs.written(in_blocks_that_fit(x), args, steps)


describe = outputs.describe_written
