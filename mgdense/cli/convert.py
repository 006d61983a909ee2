"""`mgdense convert`: the same values in another format."""

from __future__ import annotations

import argparse
from typing import Any

from mgdense.cli import outputs
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    with outputs.rewriting(args, steps := Steps(2)) as x:
        return outputs.written(x, args, steps)


describe = outputs.describe_written
