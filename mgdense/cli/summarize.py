"""`mgdense summarize`: validate a matrix, drop its bad rows, and describe the rest."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import inputs, outputs
from mgdense.cli.place import open_context, place_of
from mgdense.cli.progress import Steps
from mgdense.cli.report import listing, matrix_facts, table
from mgdense.cli.slices import BadValues, row_slices

_SAVED = ("gram.npy", "mean.npy", "std.npy", "summary.json")
STEPS_PER_SLICE = 6
_MOST_GRAM_BYTES = 1 << 30
"""A larger Gram matrix is formed only if it is to be saved; its trace does not need it."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    inputs.check_exist(args.file)
    outputs.check_folder(args.out, _SAVED, args.overwrite)
    with open_context(args) as ctx:
        with (steps := Steps(1 + STEPS_PER_SLICE)).step("read"):
            x = inputs.read_named(ctx, args)
        summary, gram = summarize(x, steps, need_gram=bool(args.out))
        summary = {"file": str(args.file), "ran_on": place_of(ctx), **summary}
        if args.out and gram is not None:
            summary["out"] = str(args.out)
            mean, std = (outputs.as_npy(summary[name]) for name in ("mean", "std"))
            contents = (gram, mean, std, outputs.as_report(summary))
            outputs.save(args.out, dict(zip(_SAVED, contents, strict=True)))
    return summary


class _Totals:
    """What is known of the kept rows so far."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self.norms = dict.fromkeys(("nrm1", "nrm2", "nrm_max", "gram_trace"), 0.0)
        self.mean = self.std = np.full(width, np.nan)

    def add_norms(self, wide: mg.Array) -> None:
        found = mg.compute(mg.nrm1(wide), mg.nrm2(wide), mg.nrm_max(wide), mg.squared_norm(wide))
        merges = (np.add, np.hypot, np.maximum, np.add)
        for name, merge, value in zip(self.norms, merges, found, strict=True):
            self.norms[name] = float(merge(self.norms[name], value))

    def add_moments(self, wide: mg.Array) -> None:
        mean, std = mg.compute(wide.mean(axis=0), wide.std(axis=0))
        if self.rows and len(wide):
            share, shift = len(wide) / (self.rows + len(wide)), mean - self.mean
            variance = (1 - share) * (self.std**2 + share * shift**2) + share * std**2
            self.mean, self.std = self.mean + share * shift, np.sqrt(variance)
        elif len(wide):
            self.mean, self.std = mean, std
        self.rows += len(wide)


def summarize(
    x: mg.Array, steps: Steps, need_gram: bool = False
) -> tuple[dict[str, Any], mg.Array | None]:
    bad, totals, slices, gram = BadValues(), _Totals(x.shape[1]), row_slices(x), None
    real = x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)
    steps.expected = len(steps) + STEPS_PER_SLICE * len(slices)
    while slices:
        start, rows = slices.pop(0)
        if rows.reads_files:
            with steps.step("read"):
                rows = rows.persist()
        with steps.step("validate"):
            bad.add(start, report := mg.validate(rows))
        with steps.step("drop bad rows"):
            rows = (rows if report.ok else mg.drop_nonfinite(rows)).astype(real)
        # The cast is lazy, and spares the totals a rounding or an overflow.
        with steps.step("norms"):
            totals.add_norms(rows.astype(np.float64))
        with steps.step("column statistics"):
            totals.add_moments(rows.astype(np.float64))
        if need_gram or x.shape[1] ** 2 * real.itemsize <= _MOST_GRAM_BYTES:
            with steps.step("Gram matrix"):
                part = mg.gram(rows)
                gram = (part if gram is None else gram.astype(np.float64) + part).persist()
    gram = None if gram is None else gram.astype(real)
    return {
        **inputs.facts_of(x),
        **vars(bad),
        "rows_kept": totals.rows,
        **totals.norms,
        "mean": totals.mean.tolist(),
        "std": totals.std.tolist(),
        "gram_corner": None if gram is None else gram[:4, :4].compute().tolist(),
        "seconds": steps,
    }, gram


def describe(summary: dict[str, Any]) -> str:
    rows, kept = summary["shape"][0], summary["rows_kept"]
    facts = [
        *matrix_facts(summary),
        ("Rows kept", f"{kept:,} ({rows - kept:,} dropped)"),
        *((name, summary[name]) for name in ("nrm1", "nrm2", "nrm_max")),
        ("Gram trace", summary["gram_trace"]),
    ]
    columns = list(zip(summary["columns"], summary["mean"], summary["std"], strict=True))
    sections = [table(facts), listing(("Column", "Mean", "Std"), columns)]
    if summary["gram_corner"]:
        sections.append("Gram matrix, top left:\n" + table(summary["gram_corner"], right=True))
    if "out" in summary:
        sections.append(f"Saved {', '.join(_SAVED)} in {summary['out']}")
    return "\n\n".join(sections)
