"""`mgdense summarize`: validate a matrix, drop its bad rows, and describe the rest."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.cluster import open_context
from mgdense.cli.files import inputs, outputs
from mgdense.cli.report import Steps, listing, matrix_facts, table

_SAVED = ("gram.npy", "mean.npy", "std.npy", "summary.json")
STEPS = 6
_NORMS = {"nrm1": mg.nrm1, "nrm2": mg.nrm2, "nrm_max": mg.nrm_max, "gram_trace": mg.squared_norm}
_MOST_GRAM_BYTES = 1 << 30
"""A larger Gram matrix is formed only if it is to be saved; its trace does not need it."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    outputs.check_folder(args.out, _SAVED, args.overwrite)
    with open_context(args) as ctx:
        with (steps := Steps(STEPS)).step("read"):
            x = inputs.read_named(ctx, args)
            x = x.persist() if ctx.can_hold(2 * x.nbytes) else x  # beside its kept rows
            matrices.check_unrounded(x, args.file)
        summary, gram = summarize(x, steps, need_gram=bool(args.out))
        summary = {"file": str(args.file), **inputs.run_facts(ctx, args), **summary}
        if args.out and gram is not None:
            summary["out"] = str(args.out)
            contents = (gram, summary["mean"], summary["std"], summary)
            outputs.save(args.out, dict(zip(_SAVED, contents, strict=True)))
    return summary


def summarize(
    x: mg.Array, steps: Steps, need_gram: bool = False
) -> tuple[dict[str, Any], mg.Array | None]:
    real = x.mean().dtype
    with steps.step("validate"):
        report = mg.validate(x)
    with steps.step("drop bad rows"):
        rows = (x if report.ok else mg.drop_nonfinite(x)).astype(real)
    wide = rows.astype(np.float64)  # lazy, and spares the totals a rounding or an overflow
    norms = {name: norm(wide) for name, norm in _NORMS.items()}
    moments = {"mean": wide.mean(axis=0), "std": wide.std(axis=0)}
    is_small = x.shape[1] ** 2 * real.itemsize <= _MOST_GRAM_BYTES
    gram = mg.gram(rows) if need_gram or is_small else None
    if rows.reads_files and is_small:
        with steps.step("read"):  # once for all three; the small results are cached
            *_, values = mg.compute(*norms.values(), *moments.values(), gram)
            gram = mg.Context.of(x).asarray(values, partition="replicated")
    found: dict[str, Any] = {}
    for name, arrays in (("norms", norms), ("column statistics", moments)):
        with steps.step(name):
            found |= zip(arrays, (v.tolist() for v in mg.compute(*arrays.values())), strict=True)
    if gram is not None:
        with steps.step("Gram matrix"):
            gram = gram.persist()
    return {
        **matrices.facts_of(x, report),
        "rows_kept": len(rows),
        **found,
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
