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
from mgdense.cli import keeping, left_out, written_types
from mgdense.cli.cluster import open_context, place_of
from mgdense.cli.files import inputs
from mgdense.cli.progress import Steps
from mgdense.cli.report import as_json, table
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
def opening(args: argparse.Namespace) -> Iterator[mg.Context]:
    """The context of a command that writes IN to OUT."""
    inputs.check_exist(args.file)
    check_file(args.out, args.overwrite)
    with open_context(args) as ctx:
        _try_writing(ctx.asarray([[0.0]]), args.out)
        yield ctx


def _try_writing(sample: mg.Array | mg.Keys, out: Path) -> None:
    """Finds a format, a folder or a type that cannot be written, before the work."""
    if not out.is_dir():
        _write_draft(sample, out)


def _write_draft(sample: Any, out: Path) -> None:
    with hidden_folder(out.parent, out) as hidden, naming(out, hidden):
        mg.write(sample, hidden / out.name)


def holds_one_type(ctx: mg.Context, out: Path) -> bool:
    """Whether the library writes a matrix in this format, but no table of several types."""

    def takes(sample: Any) -> bool:
        try:
            _write_draft(sample, out.absolute())
        except mg.InvalidDataError:
            return False
        return True

    # A folder of Parquet parts needs no suffix, and a draft of that name then takes neither.
    return not takes({"a": (sample := ctx.asarray([0.0]))}) and takes(sample)


def check_holds_keys(ctx: mg.Context, out: Path) -> None:
    if holds_one_type(ctx, out):
        raise argparse.ArgumentTypeError(
            f"--keep needs a Parquet or CSV output, got {out}; name a .parquet or .csv file"
        )


def checked_keys(ctx: mg.Context, args: argparse.Namespace) -> mg.Keys | None:
    if args.keep:
        check_holds_keys(ctx, args.out)
    if (keys := keeping.keys_of(ctx, args.file, args)) is not None:
        _try_writing(keys[:0], args.out)
    return keys


@contextmanager
def keyed(
    args: argparse.Namespace, steps: Steps, **reading: Any
) -> Iterator[tuple[mg.Array, mg.Keys | None]]:
    """The input of such a command, in an open context, with the columns of `--keep` apart."""
    with opening(args) as ctx:
        with steps.step("open"):
            keys = checked_keys(ctx, args)
            x = keeping.matrix(ctx, args, **reading)
        yield x, keys


def names_in(name: str | None, member: mg.Array | mg.Keys) -> tuple[str, ...]:
    """The columns that a vector, a named matrix or keys give a table."""
    return (name,) if name is not None and len(member.columns or ()) < 2 else member.columns or ()


def written(
    x: mg.Array | Mapping[str | None, Any],
    args: argparse.Namespace,
    steps: Steps,
    nulls: bool = False,
) -> dict[str, Any]:
    """`x` may be a table."""
    with steps.step("write"):
        # `copying` carries IN's index, unless the user left it out.
        mg.write(x, args.out, overwrite=args.overwrite, nulls=nulls, drop_index=True)
    members = {None: x} if isinstance(x, mg.Array) else x
    first = next(iter(members.values()))
    types = Counter(name for y in members.values() for name in written_types.of_columns(y))
    arrays = (y for y in members.values() if isinstance(y, mg.Array))
    return {
        "out": str(args.out),
        "shape": x.shape if isinstance(x, mg.Array) else (len(first), types.total()),
        "dtype": ", ".join(map(written_types.of_array, arrays)),
        "column_types": dict(types),
        **left_out.count(args),
        "ran_on": place_of(mg.Context.of(first)),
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
            *left_out.facts(result),
            ("Ran on", result["ran_on"]),
            ("Took", f"{result['seconds']:.2f} s"),
        ]
    )
