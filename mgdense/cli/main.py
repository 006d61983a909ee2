"""Runs a command, and turns its outcome into output and an exit status."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import mgdense as mg
from mgdense.cli.arguments import parser
from mgdense.cli.report import as_json

WRONG_INPUT, RUN_FAILED, INTERRUPTED = 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        command = import_module(f"mgdense.cli.{args.command}")
        result = command.run(args)
        print(as_json(result) if args.json else command.describe(result))
    except (mg.InvalidDataError, mg.ShapeError, argparse.ArgumentTypeError) as error:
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
