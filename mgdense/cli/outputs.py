"""Where results go. A taken name is refused before the work, and nothing is left half written."""

from __future__ import annotations

import argparse
import io
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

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
def naming(target: Path, hidden: Path | None = None) -> Iterator[None]:
    """Errors name the output that was asked for, and not a draft of it."""

    def renamed(text: str) -> str:
        if hidden is None:
            return text
        # The library may have followed links on the way to the folder.
        folders = "|".join(re.escape(str(folder)) for folder in (hidden.resolve(), hidden))
        draft = rf"({folders})(/{re.escape(target.name)}|(/[\w.-]+)*)"
        return re.sub(draft, lambda _: str(target), text)

    try:
        yield
    except OSError as error:
        reason = renamed(error.strerror or str(error))
        raise OSError(error.errno, reason, str(target)) from None
    except mg.MgdenseError as error:
        raise type(error)(renamed(str(error))) from None


@contextmanager
def hidden_folder(parent: Path, target: Path) -> Iterator[Path]:
    """A place for drafts of `target`."""
    with naming(target):
        hidden = tempfile.TemporaryDirectory(".partial", ".", parent, ignore_cleanup_errors=True)
    try:
        with naming(target):
            os.chmod(hidden.name, parent.stat().st_mode)  # workers may run as another user
        yield Path(hidden.name).absolute()
    finally:
        with interrupt_deferred():
            hidden.cleanup()


def save(folder: Path, files: Mapping[str, bytes | mg.Array]) -> None:
    """The files move into `folder`, in their order, once all are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with hidden_folder(folder, folder / next(iter(files))) as hidden:
        for name, content in files.items():
            with naming(folder / name, hidden):
                if isinstance(content, bytes):
                    (hidden / name).write_bytes(content)
                else:
                    mg.write(content, hidden / name)
        with interrupt_deferred():
            for name in files:
                with naming(folder / name, hidden):
                    (hidden / name).replace(folder / name)


def as_npy(values: Any) -> bytes:
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def as_report(result: dict[str, Any]) -> bytes:
    return f"{as_json(result)}\n".encode()


@contextmanager
def rewriting(args: argparse.Namespace, steps: Steps, **reading: Any) -> Iterator[mg.Array]:
    """The input of a command that writes IN to OUT, in an open context."""
    inputs.check_exist(args.file)
    check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        if not args.out.is_dir():
            # A trial finds a format or a folder that cannot be written, before the work.
            with hidden_folder(args.out.parent, args.out) as hidden, naming(args.out, hidden):
                mg.write(ctx.asarray([[0.0]]), hidden / args.out.name)
        with steps.step("open"):
            x = inputs.read(ctx, args.file, args, **reading)
        yield x


def written(
    x: mg.Array | Mapping[str, mg.Array], args: argparse.Namespace, steps: Steps
) -> dict[str, Any]:
    """`x` may be a table of vectors."""
    with steps.step("write"):
        mg.write(x, args.out, overwrite=args.overwrite)
    members = [x] if isinstance(x, mg.Array) else list(x.values())
    types = ("float32" if y.dtype.name == "bfloat16" else str(y.dtype) for y in members)
    return {
        "out": str(args.out),
        "shape": x.shape if isinstance(x, mg.Array) else (len(members[0]), len(members)),
        "dtype": ", ".join(types),
        "ran_on": place_of(mg.Context.of(members[0])),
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
