"""`mgdense convert`: the same values in another format."""

from __future__ import annotations

import argparse
from typing import Any

from mgdense.cli import digits, keeping, outputs
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    with outputs.keyed(args, steps := Steps(3)) as (x, keys):
        with steps.step("check digits"):
            digits.check(args, x, x)
        return outputs.written(keeping.beside(keys, None, x), args, steps)


describe = outputs.describe_written
