"""`mgdense summarize`: validate a matrix, drop its bad rows, and describe the rest."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import inputs, outputs
from mgdense.cli.place import open_context, place_of
from mgdense.cli.report import listing, table

_SAVED = ("gram.npy", "mean.npy", "std.npy", "summary.json")
_MOST_GRAM_BYTES = 1 << 30
"""A larger Gram matrix is formed only if it is to be saved; its trace does not need it."""


class Stopwatch(dict[str, float]):
    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[name] = time.perf_counter() - start


def run(args: argparse.Namespace) -> dict[str, Any]:
    # Bad input is refused before any cluster is started.
    with mg.Context(device="cpu") as local:
        if not local.read(args.file).ndim:
            raise mg.ShapeError(f"{args.file} holds a single number, not a matrix or a vector")
    outputs.check_folder(args.out, _SAVED, args.overwrite)
    with open_context(args) as ctx:
        seconds = Stopwatch()
        with seconds.step("read"):
            x = ctx.read(args.file)
            x = (x if x.ndim == 2 else x[:, None]).persist()
        summary, gram = summarize(x, seconds, need_gram=bool(args.out))
        summary = {"file": str(args.file), "ran_on": place_of(ctx), **summary}
        if args.out and gram is not None:
            summary["out"] = str(args.out)
            with outputs.staged(args.out) as folder:
                mg.write(gram, folder / "gram.npy")
                for name in ("mean", "std"):
                    np.save(folder / f"{name}.npy", summary[name])
                outputs.save_json(summary, folder / "summary.json")
    return summary


def summarize(
    x: mg.Array, seconds: Stopwatch, need_gram: bool = False
) -> tuple[dict[str, Any], mg.Array | None]:
    with seconds.step("validate"):
        report = mg.validate(x)
    with seconds.step("drop bad rows"):
        kept = x if report.ok else mg.drop_nonfinite(x)
    if kept.dtype.kind != "f":
        kept = kept.astype(np.float64)
    wide = kept.astype(np.float64)  # lazy, and spares the totals a rounding or an overflow
    with seconds.step("norms"):
        norms = mg.compute(mg.nrm1(wide), mg.nrm2(wide), mg.nrm_max(wide), mg.squared_norm(wide))
    with seconds.step("column statistics"):
        mean, std = mg.compute(wide.mean(axis=0), wide.std(axis=0))
    gram = None
    if need_gram or x.shape[1] ** 2 * kept.dtype.itemsize <= _MOST_GRAM_BYTES:
        with seconds.step("Gram matrix"):
            gram = mg.gram(kept).persist()
    corner = None if gram is None else gram[:4, :4].compute().tolist()
    return {
        "shape": x.shape,
        "dtype": str(x.dtype),
        "columns": inputs.names_of(x),
        "nan": report.nan,
        "posinf": report.posinf,
        "neginf": report.neginf,
        "first_bad": report.first,
        "rows_kept": len(kept),
        **dict(zip(("nrm1", "nrm2", "nrm_max", "gram_trace"), map(float, norms), strict=True)),
        "mean": mean.tolist(),
        "std": std.tolist(),
        "gram_corner": corner,
        "seconds": seconds,
    }, gram


def describe(summary: dict[str, Any]) -> str:
    (rows, cols), kept = summary["shape"], summary["rows_kept"]
    bad = "none"
    if summary["first_bad"]:
        bad = "{nan:,} NaN, {posinf:,} +inf, {neginf:,} -inf; ".format(**summary)
        bad += "the first at row {}, column {}".format(*summary["first_bad"])
    facts = [
        ("Matrix", f"{rows:,} x {cols:,} {summary['dtype']}"),
        ("Ran on", summary["ran_on"]),
        ("Bad values", bad),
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
