"""`mgdense clean`: a file's rows that hold only finite values."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mgdense as mg
from mgdense.cli import outputs
from mgdense.cli.progress import Steps
from mgdense.cli.slices import row_slices


def run(args: argparse.Namespace) -> dict[str, Any]:
    with outputs.rewriting(args, steps := Steps(3)) as x, _finite_rows(x, args.out, steps) as kept:
        counts = {"rows_kept": len(kept), "rows_dropped": len(x) - len(kept)}
        return {**outputs.written(kept, args, steps), **counts}


@contextmanager
def _finite_rows(x: mg.Array, out: Path, steps: Steps) -> Iterator[mg.Array]:
    if len(slices := row_slices(x)) == 1:
        with steps.step("drop bad rows"):
            kept = mg.drop_nonfinite(x)
        yield kept
        return
    # The output's shape is known only after the last slice, so the kept rows wait on disk.
    steps.expected += len(slices) - 1
    with outputs.hidden_folder(out.parent, out) as folder:
        paths = [folder / f"{start}.npy" for start, _ in slices]
        for path, (_, rows) in zip(paths, slices, strict=True):
            with steps.step("drop bad rows"):
                kept = mg.drop_nonfinite(rows)
                with outputs.naming(out, folder):
                    mg.write(kept, path)
                del kept  # or two slices would be held at once
        kept = mg.concatenate([mg.Context.of(x).read(path) for path in paths])
        yield kept.with_columns(x.columns) if x.columns else kept


describe = outputs.describe_written
