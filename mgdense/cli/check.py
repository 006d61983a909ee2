"""`mgdense check`: are all of a file's values finite?"""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import inputs
from mgdense.cli.place import open_context, place_of
from mgdense.cli.progress import Steps
from mgdense.cli.report import matrix_facts, table
from mgdense.cli.slices import BadValues, row_slices


def run(args: argparse.Namespace) -> dict[str, Any]:
    inputs.check_exist(args.file)
    with open_context(args) as ctx:
        with (steps := Steps(2)).step("open"):
            x = inputs.read_named(ctx, args)
        bad, slices = BadValues(), row_slices(x)
        steps.expected = 1 + len(slices)
        for start, rows in slices:
            with steps.step("validate"):
                bad.add(start, mg.validate(rows))
        facts = {"file": str(args.file), "ran_on": place_of(ctx), **inputs.facts_of(x)}
    return {"ok": bad.first_bad is None, **facts, **vars(bad)}


def describe(result: dict[str, Any]) -> str:
    return table(matrix_facts(result))
