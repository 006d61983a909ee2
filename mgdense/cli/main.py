"""Arguments, exit statuses and the choice of context."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import mgdense as mg
from mgdense.cli import demo, gemm, info, summarize
from mgdense.cli.report import as_json

WRONG_INPUT, RUN_FAILED, INTERRUPTED = 2, 3, 130


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs an integer of 1 or more, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--device", choices=("auto", "cuda", "cpu"), default="auto", help="default: auto"
    )
    common.add_argument("--json", action="store_true", help="print one JSON object")
    place = common.add_mutually_exclusive_group()
    place.add_argument("--workers", type=_count, metavar="N", help="start a local cluster")
    place.add_argument("--scheduler", metavar="ADDRESS", help="use a running cluster")
    place.add_argument("--scheduler-file", type=Path, metavar="F", help="the same, by its file")

    parser = argparse.ArgumentParser(
        prog="mgdense", description="Dense matrices across the GPUs of a Dask cluster."
    )
    parser.add_argument("--version", action="version", version=f"mgdense {mg.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, module: object, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, parents=[common], help=about, description=about)
        added.set_defaults(command=module)
        return added

    command("info", info, "say what was found and what is missing")
    timed = command("demo", demo, "summarize a generated matrix and time each step")
    timed.add_argument("--rows", type=_count, help="default: sized to the machine")
    timed.add_argument("--cols", type=_count, default=256, help="default: 256")
    job = command("summarize", summarize, "validate a matrix, drop its bad rows, describe the rest")
    job.add_argument("file", type=Path, metavar="FILE", help="a .npy file")
    job.add_argument("--out", type=Path, metavar="DIR", help="save the Gram matrix and statistics")
    job.add_argument("--overwrite", action="store_true", help="replace earlier results in DIR")
    product = command("gemm", gemm, "write alpha * op(A) @ op(B) to OUT")
    for name in ("a", "b", "out"):
        product.add_argument(name, type=Path, metavar=name.upper(), help="a .npy file")
    product.add_argument("--alpha", type=float, default=1.0, help="default: 1")
    product.add_argument("--trans-a", action="store_true", help="transpose A")
    product.add_argument("--trans-b", action="store_true", help="transpose B")
    product.add_argument(
        "--precision", choices=("highest", "tf32"), default="highest", help="default: highest"
    )
    product.add_argument("--overwrite", action="store_true", help="replace OUT")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        result = args.command.run(args)
        print(as_json(result) if args.json else args.command.describe(result))
    except (mg.InvalidDataError, mg.ShapeError) as error:
        return _fail(error, WRONG_INPUT)
    except (
        FileNotFoundError,
        FileExistsError,
        IsADirectoryError,
        NotADirectoryError,
        PermissionError,
    ) as error:
        return _fail(
            f"{error.filename}: {error.strerror}" if error.filename else error, WRONG_INPUT
        )
    except (mg.MgdenseError, OSError, RuntimeError, MemoryError) as error:
        return _fail(error, RUN_FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    return 0


def _fail(reason: object, status: int) -> int:
    print("mgdense:", " ".join(str(reason).splitlines()), file=sys.stderr)
    return status
