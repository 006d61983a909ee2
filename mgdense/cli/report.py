"""What the commands show: their reports' formatting, and the progress of their steps."""

from __future__ import annotations

import json
import math
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_MOST_SHOWN = 16


def as_json(result: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        # JSON has no NaN or infinity.
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(result), allow_nan=False)


def printable(text: str) -> str:
    """With escapes for the characters that would control a terminal, or that XML forbids."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text
    )


def table(rows: Sequence[Sequence[object]], *, right: bool = False) -> str:
    cells = [
        [f"{cell:.7g}" if isinstance(cell, float) else printable(str(cell)) for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pad = str.rjust if right else str.ljust
    return "\n".join("  ".join(map(pad, row, widths)).rstrip() for row in cells)


def gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e8 else f"{nbytes / 1e6:.2g} MB"


def per_second(rate: float) -> str:
    return f"{rate / 1e9:,.{0 if rate >= 1e11 else 1 if rate >= 1e9 else 2}f} GB/s"


def listing(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table of the first rows."""
    more = f"\n... and {len(rows) - _MOST_SHOWN:,} more; --json lists them all"
    return table([heads, *rows[:_MOST_SHOWN]], right=True) + more * (len(rows) > _MOST_SHOWN)


def run_facts(result: dict[str, Any]) -> list[tuple[str, object]]:
    rows = result.get("rows_left_out")
    skipped = [("Rows left out", f"{rows:,}, as totals or empty rows")] if rows else []
    return [*skipped, ("Ran on", result["ran_on"])]


def matrix_facts(result: dict[str, Any]) -> list[tuple[str, object]]:
    (rows, cols), bad = result["shape"], "none"
    if result["first_bad"]:
        row, column = result["first_bad"]
        bad = "{nan:,} NaN, {posinf:,} +inf, {neginf:,} -inf; ".format(**result)
        bad += f"the first at row {row}, column {result['columns'][column]}"
    return [
        ("Matrix", f"{rows:,} x {cols:,} {result['dtype']}"),
        *run_facts(result),
        ("Bad values", bad),
    ]


class Steps(dict[str, float]):
    """The seconds spent in each of a command's steps, which a terminal shows as they run."""

    def __init__(self, expected: int) -> None:
        super().__init__()
        self.expected, self._done = expected, 0

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        from tqdm import tqdm

        start, total = time.perf_counter(), max(self.expected, self._done + 1)
        style = "{desc:<18} |{bar:30}| {n}/{total}"
        with tqdm(
            desc=name, total=total, initial=self._done, bar_format=style, leave=False, disable=None
        ):
            yield
        self[name], self._done = self.get(name, 0) + time.perf_counter() - start, self._done + 1
