"""Runs a command, and turns its outcome into output and an exit status."""

from __future__ import annotations

import argparse
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module

import mgdense as mg
from mgdense.cli.arguments import parse
from mgdense.cli.files import inputs, outputs
from mgdense.cli.options import explain
from mgdense.cli.report import as_json, printable
from mgdense.cli.streams import ignoring_closed_pipes

BAD_VALUES, WRONG_INPUT, RUN_FAILED, INTERRUPTED, TERMINATED = 1, 2, 3, 130, 143
_COPYING = ("convert", "clean", "dedup")
_WRONG_PATHS = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def main(argv: Sequence[str] | None = None) -> int:
    with ignoring_closed_pipes():
        return _run(parse(argv))


def _run(args: argparse.Namespace) -> int:
    ending = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) != signal.SIG_IGN]
    outer = {number: signal.signal(number, _terminate) for number in ending}
    try:
        package = "mgdense.cli" if args.command == "selftest" else "mgdense.cli.commands"
        module = "copying" if args.command in _COPYING else args.command
        command = import_module(f"{package}.{module}")
        inputs.check_exist(args)
        # Standard output is for the report alone.
        with _resending_signals(), redirect_stdout(sys.stderr), inputs.counting_skipped_rows(args):
            result = command.run(args)
        describe = getattr(command, "describe", outputs.describe_written)
        print(as_json(result) if args.json else describe(result), flush=True)
    except mg.InvalidDataError as error:
        return _fail(explain(error, args), WRONG_INPUT)
    except (mg.ShapeError, argparse.ArgumentTypeError) as error:
        return _fail(error, WRONG_INPUT)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        return _fail(reason, WRONG_INPUT if isinstance(error, _WRONG_PATHS) else RUN_FAILED)
    except (mg.MgdenseError, RuntimeError, MemoryError, ImportError) as error:
        return _fail(error, RUN_FAILED)
    except Exception:  # Python's own status, 1, would say that `check` found bad values
        traceback.print_exc()
        return RUN_FAILED
    except _Terminated:
        return _fail("terminated", TERMINATED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    finally:
        for number, handler in outer.items():
            signal.signal(number, handler)
    if result.get("ok", True):
        return 0
    return BAD_VALUES if args.command == "check" else RUN_FAILED


class _Terminated(KeyboardInterrupt):
    """Unwinds as Ctrl-C does, which removes partial outputs and closes our own workers."""


def _terminate(number: int, frame: object) -> None:
    raise _Terminated(number)


@contextmanager
def _resending_signals() -> Iterator[None]:
    """Python drops what a finalizer raises, so a signal that arrives in one is sent again."""

    def hook(lost: sys.UnraisableHookArgs) -> None:
        if not isinstance(error := lost.exc_value, KeyboardInterrupt):
            outer(lost)
            return
        number = error.args[0] if isinstance(error, _Terminated) else signal.SIGINT
        timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), number))
        stack.callback(timer.cancel)
        timer.start()  # a signal that was sent at once would be dropped with this hook's error

    with ExitStack() as stack:
        stack.callback(setattr, sys, "unraisablehook", outer := sys.unraisablehook)
        sys.unraisablehook = hook
        yield


def _fail(reason: object, status: int) -> int:
    print("mgdense:", printable(" ".join(str(reason).splitlines())), file=sys.stderr)
    return status
