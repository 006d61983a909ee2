"""`mgdense check`: are all of a file's values finite?"""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.cluster import open_context
from mgdense.cli.files import inputs
from mgdense.cli.report import Steps, matrix_facts, table


def run(args: argparse.Namespace) -> dict[str, Any]:
    with open_context(args) as ctx:
        with (steps := Steps(2)).step("open"):
            x = inputs.read_named(ctx, args)
        with steps.step("validate"):
            report = mg.validate(x)
        facts = {"file": str(args.file), **inputs.run_facts(ctx, args)}
    return {"ok": report.ok, **facts, **matrices.facts_of(x, report)}


def describe(result: dict[str, Any]) -> str:
    return table(matrix_facts(result))
