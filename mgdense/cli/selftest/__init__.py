"""`mgdense selftest`: does this machine give right answers, and how fast do its blocks move?"""

from __future__ import annotations

import argparse
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mgdense as mg
from mgdense.cli.cluster import describe_workers, open_context
from mgdense.cli.files import outputs
from mgdense.cli.report import Steps, listing, per_second, printable, table
from mgdense.cli.selftest import advice, answers
from mgdense.cli.selftest.operations.files import MISSING_LIBRARIES

_MOST_IN_GRID = 8
_MOST_FAILURES = 12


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


def describe(result: dict[str, Any]) -> str:
    facts = [("Ran on", result["ran_on"]), ("Took", f"{result['seconds']:.0f} s")]
    if result["transport"]:
        facts.insert(1, ("Transport", result["transport"].upper()))
    failures = result["failures"]
    verdict = (
        f"Passed, with {len(result['warnings'])} warning{'s' * (len(result['warnings']) != 1)}."
    )
    if failures:
        verdict = (
            f"FAILED {len(failures)} of the checks; do not trust results from these workers. "
            "Run this on each alone to find which is at fault."
        )
    sections = [
        table(facts),
        _workers(result["workers"]),
        _links(result["links"], len(result["workers"])),
        _families(result["checks"]),
        *(_paragraph("Not checked", text) for text in result["skipped"]),
        *(_paragraph("Warning", text) for text in result["warnings"]),
        *(_paragraph("Wrong", text) for text in failures[:_MOST_FAILURES]),
        "--json lists the rest." * (len(failures) > _MOST_FAILURES),
        verdict,
    ]
    return "\n\n".join(filter(None, sections))


def _workers(workers: list[dict[str, Any]]) -> str:
    facts, rates = {"host": "Host", "name": "Processor"}, {"copy_rate": "Copy"}
    if workers[0]["uuid"]:
        facts["uuid"] = "UUID"
        rates |= {"to_host_rate": "To host", "from_host_rate": "From host"}
    rows = [
        (number, *(worker[key] for key in facts), *(per_second(worker[key]) for key in rates))
        for number, worker in enumerate(workers)
    ]
    return table([("Worker", *facts.values(), *rates.values()), *rows], right=True)


def _links(links: list[dict[str, Any]], count: int) -> str:
    if not links:
        return ""
    slowest_first = sorted(links, key=lambda link: link["rate"] or 0)
    shown = {
        (link["source"], link["target"]): "failed" if link["problem"] else per_second(link["rate"])
        for link in slowest_first
    }
    if count > _MOST_IN_GRID:
        rows = [(*pair, rate) for pair, rate in shown.items()]
        title = f"{len(links):,} of {count * (count - 1):,} links, the slowest first:\n"
        return title + listing(("From", "To", "Rate"), rows)
    grid = [(f"From {i}", *(shown.get((i, j), "-") for j in range(count))) for i in range(count)]
    return table([("", *(f"To {j}" for j in range(count))), *grid], right=True)


def _families(checks: list[dict[str, Any]]) -> str:
    run = Counter(check["family"] for check in checks)
    right = Counter(check["family"] for check in checks if not check["problem"])
    return table([(name.capitalize(), f"{right[name]} of {run[name]} right") for name in run])


def _paragraph(title: str, text: str) -> str:
    line = f"{title}: {printable(' '.join(text.split()))}"
    return textwrap.fill(line, 100, break_long_words=False, break_on_hyphens=False)
