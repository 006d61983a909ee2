"""Where results go. A taken name is refused before the work, and nothing is left half written."""

from __future__ import annotations

import argparse
import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.cluster import open_context
from mgdense.cli.files import inputs
from mgdense.cli.report import Steps, as_json, run_facts, table
from mgdense.interrupts import interrupt_deferred

_COUNTS = {
    "rows_dropped": "Rows dropped",
    "values_imputed": "Gaps filled",
    "bad_rows": "Bad rows, left empty",
}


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
    """Errors name the output that was asked for, and not its copy in the `hidden` folder."""

    def renamed(text: str) -> str:
        if hidden is None:
            return text
        # The library may have followed links on the way to the folder.
        folders = "|".join(re.escape(str(folder)) for folder in (hidden.resolve(), hidden))
        staged = rf"({folders})(/{re.escape(target.name)}|(/[\w.-]+)*)"
        return re.sub(staged, lambda _: str(target), text)

    try:
        yield
    except OSError as error:
        reason = renamed(error.strerror or str(error))
        raise OSError(error.errno, reason, str(target)) from None
    except mg.MgdenseError as error:
        raise type(error)(renamed(str(error))) from None


@contextmanager
def hidden_folder(parent: Path, target: Path) -> Iterator[Path]:
    """A temporary folder in `parent`, whose errors name `target`."""
    with naming(target):
        hidden = tempfile.TemporaryDirectory(".partial", ".", parent, ignore_cleanup_errors=True)
    try:
        with naming(target):
            os.chmod(hidden.name, parent.stat().st_mode)  # workers may run as another user
        yield Path(hidden.name).absolute()
    finally:
        with interrupt_deferred():
            hidden.cleanup()


def save(folder: Path, files: Mapping[str, Any]) -> None:
    """Writes bytes, reports and arrays. They move into `folder`, in order, once all are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with hidden_folder(folder, folder / next(iter(files))) as hidden:
        for name, content in files.items():
            with naming(folder / name, hidden):
                if isinstance(content, bytes):
                    (hidden / name).write_bytes(content)
                elif isinstance(content, dict):
                    (hidden / name).write_text(f"{as_json(content)}\n")
                elif isinstance(content, mg.Array):
                    mg.write(content, hidden / name)
                else:
                    np.save(buffer := io.BytesIO(), content)  # to a file it would hide the errno
                    (hidden / name).write_bytes(buffer.getvalue())
        with interrupt_deferred():
            for name in files:
                with naming(folder / name, hidden):
                    (hidden / name).replace(folder / name)


@contextmanager
def opening(args: argparse.Namespace) -> Iterator[mg.Context]:
    """The context of a command that writes IN to OUT."""
    check_file(args.out, args.overwrite)
    mg.output_format(args.out)
    with open_context(args) as ctx:
        _check_writable(ctx.asarray([[0.0]]), args.out)
        yield ctx


def _check_writable(sample: mg.Array | mg.Keys, out: Path) -> None:
    """Fails before the work if the workers cannot write to the folder, or cannot write a type."""
    if not out.is_dir():
        with hidden_folder(out.parent, out) as hidden, naming(out, hidden):
            mg.write(sample, hidden / out.name)


def check_takes_keys(out: Path) -> None:
    if not mg.output_format(out).is_table:
        raise argparse.ArgumentTypeError(
            f"--keep needs a Parquet or CSV output, got {out}; name a .parquet or .csv file"
        )


def checked_keys(ctx: mg.Context, args: argparse.Namespace) -> mg.Keys | None:
    if args.keep:
        check_takes_keys(args.out)
    if (keys := inputs.read_keys(ctx, args.file, args)) is not None:
        _check_writable(keys[:0], args.out)
    return keys


def key_member(keys: mg.Keys | None, rows: Any = None) -> dict[str | None, Any]:
    """Those `rows` of the keys as an entry of a table for `mg.write`, if there are keys."""
    return {} if keys is None else {keys.columns[0]: keys if rows is None else keys[rows]}


def written_dtype(x: mg.Array) -> str:
    """No format has bfloat16."""
    return "float32" if x.dtype.name == "bfloat16" else str(x.dtype)


def _column_types(member: mg.Array | mg.Keys) -> tuple[str, ...]:
    if isinstance(member, mg.Keys):
        return member.types
    return (written_dtype(member),) * (member.shape[1] if member.ndim == 2 else 1)


def write(
    x: mg.Array | Mapping[str | None, Any],
    args: argparse.Namespace,
    steps: Steps,
    nulls: bool = False,
) -> dict[str, Any]:
    """Writes an array or a table to OUT, and gives the report."""
    with steps.step("write"):
        # `copying` carries IN's index, unless the user left it out.
        mg.write(x, args.out, overwrite=args.overwrite, nulls=nulls, drop_index=True)
    members = {None: x} if isinstance(x, mg.Array) else x
    first = next(iter(members.values()))
    types = Counter(name for y in members.values() for name in _column_types(y))
    arrays = (y for y in members.values() if isinstance(y, mg.Array))
    return {
        "out": str(args.out),
        "shape": x.shape if isinstance(x, mg.Array) else (len(first), types.total()),
        "dtype": ", ".join(map(written_dtype, arrays)),
        "column_types": dict(types),
        **inputs.run_facts(mg.Context.of(first), args),
        "seconds": sum(steps.values()),
    }


def describe_written(result: dict[str, Any]) -> str:
    shape = " x ".join(f"{size:,}" for size in result["shape"])
    counts = result["column_types"]
    if len(counts) > 1:
        types = f"({', '.join(f'{count:,} {name}' for name, count in counts.items())})"
    else:
        types = next(iter(counts), result["dtype"])
    return table(
        [
            ("Wrote", f"{result['out']}, {shape} {types}"),
            *((label, f"{result[key]:,}") for key, label in _COUNTS.items() if key in result),
            *run_facts(result),
            ("Took", f"{result['seconds']:.2f} s"),
        ]
    )
