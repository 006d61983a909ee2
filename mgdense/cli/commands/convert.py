"""`mgdense convert`: the same values in another format."""

from __future__ import annotations

import argparse
from typing import Any

from mgdense.cli.files import copying, outputs
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    with copying.opened(args, Steps(2)) as copy:
        return copy.write(None, copy.x)


describe = outputs.describe_written
