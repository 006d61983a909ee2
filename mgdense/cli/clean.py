"""`mgdense clean`: a file's rows that hold only finite values."""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import outputs
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    with outputs.rewriting(args, steps := Steps(3)) as x:
        with steps.step("drop bad rows"):
            kept = mg.drop_nonfinite(x)
        counts = {"rows_kept": len(kept), "rows_dropped": len(x) - len(kept)}
        return {**outputs.written(kept, args, steps), **counts}


describe = outputs.describe_written
