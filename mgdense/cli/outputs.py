"""Where results go. A taken name is refused before the work, and nothing is left half written."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mgdense as mg
from mgdense.cli import inputs
from mgdense.cli.place import open_context, place_of
from mgdense.cli.progress import Steps
from mgdense.cli.report import as_json, table
from mgdense.interrupts import interrupt_deferred


def check_file(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}; create it first")


def check_folder(folder: Path | None, names: Iterable[str], overwrite: bool) -> None:
    if folder is not None and folder.exists():
        for name in names:
            check_file(folder / name, overwrite)


@contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    hidden = tempfile.TemporaryDirectory(".partial", ".", parent)
    try:
        os.chmod(hidden.name, parent.stat().st_mode)  # workers may run as another user
        yield Path(hidden.name)
    finally:
        with interrupt_deferred():
            hidden.cleanup()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder whose files move into `folder` once all are written, the report last."""
    folder.mkdir(parents=True, exist_ok=True)
    with hidden_folder(folder) as hidden:
        yield hidden
        with interrupt_deferred():
            for path in sorted(hidden.iterdir(), key=lambda path: path.suffix == ".json"):
                path.replace(folder / path.name)


@contextmanager
def rewriting(args: argparse.Namespace, steps: Steps) -> Iterator[mg.Array]:
    """The input of a command that writes IN to OUT, in an open context."""
    inputs.check_exist(args.file)
    check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        if not args.out.exists():
            with suppress(FileNotFoundError):
                ctx.read(args.out)  # refuses an unknown suffix before the work
        with steps.step("open"):
            x = inputs.read(ctx, args.file, args)
        yield x


def save_json(result: dict[str, Any], path: Path) -> None:
    path.write_text(as_json(result) + "\n", encoding="utf-8")


def written(x: mg.Array, args: argparse.Namespace, steps: Steps) -> dict[str, Any]:
    with steps.step("write"):
        mg.write(x, args.out, overwrite=args.overwrite)
    return {
        "out": str(args.out),
        "shape": x.shape,
        "dtype": str(x.dtype),
        "ran_on": place_of(mg.Context.of(x)),
        "seconds": sum(steps.values()),
    }


def describe_written(result: dict[str, Any]) -> str:
    shape = " x ".join(f"{size:,}" for size in result["shape"])
    return table(
        [
            ("Wrote", f"{result['out']}, {shape} {result['dtype']}"),
            *(
                [("Rows dropped", f"{result['rows_dropped']:,}")]
                if "rows_dropped" in result
                else []
            ),
            ("Ran on", result["ran_on"]),
            ("Took", f"{result['seconds']:.2f} s"),
        ]
    )
