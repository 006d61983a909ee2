"""The options that several commands share, and the flags that stand for the library's options."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import mgdense as mg

Parser = partial(argparse.ArgumentParser, allow_abbrev=False)


def explain(error: mg.InvalidDataError, args: argparse.Namespace) -> str:
    """The error's message, with its remedies as flags. `--keep` is advised only where it exists."""
    usable = (x for x in error.remedies if "keys" not in x.options or "keep" in args)
    advice = ", or ".join(remedy.spelled(flag) for remedy in usable)
    message = f"{error.fault}; {advice}" if advice else error.fault
    return ". ".join([message, *getattr(error, "__notes__", ())])


def flag(option: str, value: Any = None) -> str:
    name = "keep" if option == "keys" else option.replace("_", "-")
    if isinstance(value, tuple):
        return " or ".join(flag(option, choice) for choice in value)
    if isinstance(value, list):  # of names, in which a comma needs double quotes
        return " ".join(f"--{name} " + repr(f'"{x}"' if "," in str(x) else x) for x in value)
    if value is None or isinstance(value, bool):
        return f"--{'no-' * (value is False)}{name}"
    return f"--{name} {value if str(value).isalnum() else repr(value)}"


def _number(kind: type, is_valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if is_valid(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"needs {wanted}, got {text!r}")

    return parse


def between(low: float, high: float = 1e300) -> Callable[[str], Any]:
    return _number(float, lambda x: low <= x <= high, f"a number from {low:g} to {high:g}")


count = _number(int, lambda n: n >= 1, "an integer of 1 or more")
seed = _number(int, lambda n: 0 <= n < 2**32, "an integer from 0 to 2**32 - 1")
fraction = _number(float, lambda x: 0 < x < 1, "a number between 0 and 1, as in 0.2")
POSITIVE = between(1e-300, float("inf"))


def _character(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)


def add_number(to: Any, name: str, kind: Any, default: str, about: str, **details: Any) -> None:
    to.add_argument(
        name, type=kind, default=default, help=f"{about}; default: {default}", **details
    )


def common() -> argparse.ArgumentParser:
    parent = Parser(add_help=False)
    parent.add_argument("--json", action="store_true", help="print one JSON object")
    where = parent.add_argument_group("where to run (default: in this process)")
    where.add_argument(
        "--device",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        help="auto, the default, takes the GPU if there is one",
    )
    add = where.add_mutually_exclusive_group().add_argument
    add("--workers", type=count, metavar="N", help="start N workers on this machine")
    add("--scheduler", metavar="ADDRESS", help="use a running cluster")
    add("--scheduler-file", type=Path, metavar="F", help="use the cluster that F describes")
    add = where.add_argument
    add(
        "--wait-for-workers",
        type=count,
        metavar="N",
        help="wait until a running cluster has N workers",
    )
    wait = "how long to wait for a silent worker, or for the next to join"
    add_number(where, "--timeout", POSITIVE, "60", wait, metavar="SECONDS")
    for name, about in (
        ("ca-file", "the authority's certificate"),
        ("cert", "this client's certificate"),
        ("key", "this client's private key"),
    ):
        add(f"--tls-{name}", type=Path, metavar="PEM", help=f"for a tls:// scheduler: {about}")
    return parent


def add_reading(
    command: argparse.ArgumentParser, title: str = "how to read the input", widens: bool = True
) -> None:
    """Each option is stored under its name in `Context.read`."""
    add = command.add_argument_group(title).add_argument

    def add_text(name: str, about: str, **details: Any) -> None:
        add(name, help=f"text files: {about}", **details)

    how = "by name or by number from 0"
    add("--columns", action="append", metavar="A,B", help=f"read only these columns, {how}")
    add("--exclude", action="append", metavar="A,B", help=f"leave these columns out, {how}")
    add(
        "--dtype",
        choices=("float16", "bfloat16", "float32", "float64", "int64"),
        help="convert the values to this type as they are read; default: the file's own type"
        + ", but float32 for a file in float16" * widens,
    )
    add(
        "--format",
        metavar="NAME",
        help="the file's format, such as csv or hdf5; default: by the suffix",
    )
    add("--dataset", metavar="NAME", help="HDF5, Zarr, .npz: the array to read")
    add(
        "--no-decode",
        dest="decode",
        action="store_false",
        default=None,
        help="HDF5, Zarr: read the stored values, with no scale, offset or fill value applied",
    )
    add_text(
        "--delimiter", "what separates cells, such as ';' or tab", type=_character, metavar="CHAR"
    )
    add_text("--decimal", "the decimal mark, . or ,", choices=(".", ","), metavar="MARK")
    add_text(
        "--thousands",
        "the mark between groups of digits, such as , or . or space",
        type=_character,
        metavar="MARK",
    )
    add_text(
        "--header",
        "whether the first row holds the columns' names",
        action=argparse.BooleanOptionalAction,
    )
    add_text("--skip-rows", "skip N lines above the table", type=int, metavar="N")
    add_text("--encoding", "the encoding, such as cp1252; default: utf-8", metavar="NAME")
    add_text(
        "--empty-rows",
        "skip the rows that have no value, or read them as NaN",
        choices=("skip", "nan"),
    )
    add_text(
        "--totals",
        "skip a first or last row that sums up the others, or keep it as data",
        choices=("skip", "keep"),
    )


def add_keep(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--keep",
        action="append",
        metavar="A,B",
        help="carry these columns, of any type, unchanged to a Parquet or CSV output, and leave "
        "them out of the matrix",
    )


def add_impute(command: argparse.ArgumentParser, about: str) -> None:
    command.add_argument(
        "--impute", choices=("mean", "median"), help=f"fill each NaN from its column{about}"
    )


def add_second_reading(
    command: argparse.ArgumentParser, flag: str, name: str
) -> argparse.ArgumentParser:
    add_reading(own := Parser(prog=flag, add_help=False, usage=argparse.SUPPRESS))
    command.add_argument(
        flag,
        dest="second",
        type=lambda text: own.parse_args(shlex.split(text)),
        default="",
        metavar="OPTIONS",
        help=f"how to read {name}, as in {flag}='--dataset y'",
    )
    return own


def add_results(command: argparse.ArgumentParser, saved: str) -> None:
    command.add_argument("--out", type=Path, metavar="DIR", help=f"save {saved} in this folder")
    command.add_argument("--overwrite", action="store_true", help="replace earlier results")
