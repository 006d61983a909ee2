"""The self-test's report, for a person to read."""

from __future__ import annotations

import textwrap
from collections import Counter
from typing import Any

from mgdense.cli.report import listing, per_second, printable, table

_MOST_IN_GRID = 8
_MOST_FAILURES = 12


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
