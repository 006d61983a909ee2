"""`mgdense selftest`: does this machine give right answers, and how fast do its blocks move?"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mgdense as mg
from mgdense.cli.cluster import describe_workers, open_context
from mgdense.cli.files import outputs
from mgdense.cli.progress import Steps
from mgdense.cli.selftest import advice, answers
from mgdense.cli.selftest.operations.files import MISSING_LIBRARIES
from mgdense.cli.selftest.text import describe

__all__ = ["describe", "run"]


def run(args: argparse.Namespace) -> dict[str, Any]:
    start, steps = time.perf_counter(), Steps(1)
    with ExitStack() as stack:
        folder = None
        if args.folder:
            folder = stack.enter_context(outputs.hidden_folder(args.folder, args.folder))
        elif not (args.scheduler or args.scheduler_file):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mgdense-")))
        ctx = stack.enter_context(open_context(args))
        ran_on, skipped = describe_workers(ctx), list(_not_checked(ctx, args, folder))
        with steps.step("copies and links"):
            machine = asdict(ctx.probe())
        checks = []
        if all(link["rate"] for link in machine["links"]):
            checks = list(answers.checked(ctx, len(machine["workers"]), folder, steps))
        else:  # Dask would try for ever to fetch a block
            skipped.append("the operations and any further links, as a link is down.")
    failures = list(_failures(machine, checks))
    return {
        "ok": not failures,
        "ran_on": ran_on,
        "device": ctx.device,
        **machine,
        "checks": checks,
        "failures": failures,
        "warnings": advice.warnings_of(machine, ctx.device),
        "skipped": skipped,
        "seconds": time.perf_counter() - start,
    }


def _not_checked(ctx: mg.Context, args: argparse.Namespace, folder: Path | None) -> Iterator[str]:
    if ctx.device == "cpu" and args.device == "auto":
        yield "any GPU, as not every worker can use one; --device cuda says why."
    if ctx.device == "cuda" and ctx.client is None and (count := len(mg.gpus().names)) > 1:
        yield f"all but one of this host's {count} GPUs; give --workers {count}."
    if folder is None:
        yield "files; give --folder with one that every worker can write to."
    for suffix, library in MISSING_LIBRARIES.items():
        yield f".{suffix} files, as {library} is not installed."


def _failures(machine: dict[str, Any], checks: list[dict[str, Any]]) -> Iterator[str]:
    for number, worker in enumerate(machine["workers"]):
        if not worker["intact"]:
            yield f"worker {number}: a copy does not hold the values that were copied"
    for link in machine["links"]:
        if link["problem"]:
            yield "from worker {source} to {target}: {problem}".format(**link)
    for check in checks:
        if check["problem"]:
            yield "{family}, {name} ({layout}): {problem}".format(**check)
