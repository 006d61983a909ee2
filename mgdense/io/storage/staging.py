"""Writes an output into a hidden staging folder, and publishes it with one rename."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mgdense.errors import InvalidDataError, MgdenseError
from mgdense.expr.files import Sink
from mgdense.interrupts import interrupt_deferred
from mgdense.io.storage.pages import merge_partial_pages
from mgdense.io.storage.versions import unseen
from mgdense.layout import Order, Region

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True, eq=False)
class StagedSink:
    """A sink that first makes sure that its worker can see the staging folder."""

    sink: Sink
    folder: Path

    @property
    def order(self) -> Order:
        return self.sink.order

    def pieces(self, region: Region, most: int) -> list[Region]:
        return self.sink.pieces(region, most)

    def write(self, block: int, pieces: Iterable[tuple[Region, Any]]) -> None:
        if not self.folder.exists():
            raise unseen(self.folder)
        self.sink.write(block, pieces)


def check_target(target: Path, overwrite: bool) -> None:
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists; pass overwrite=True to replace it")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {target}: there is no folder {target.parent}; create it first"
        )


def check_only_holds(target: Path, is_ours: Callable[[Path], object]) -> None:
    """Refuses to replace a folder that holds a file which is not part of the old array."""
    for file in target.rglob("*") if target.is_dir() else ():
        if not file.is_dir() and not is_ours(file.relative_to(target)):
            raise InvalidDataError(
                f"writing would replace the folder {target}, and with it {file}; name another"
            )


@contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a path to write, which replaces `target` if the block ends without an error."""
    # At 4 bytes a character, this is within the 255 bytes of a name.
    folder = target.with_name(f".{target.name[:55]}.{uuid.uuid4().hex[:8]}.partial")
    with _errors_naming(target, folder):
        folder.mkdir()
        try:
            yield (path := folder / "unfinished")
            merge_partial_pages(path)
            check_target(target, overwrite)  # another job may have finished first
            with interrupt_deferred():
                _publish(path, target)
        finally:
            with interrupt_deferred():
                with suppress(OSError):  # so that tasks which still run cannot add files
                    folder = folder.rename(folder.with_suffix(".ended.partial"))
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _errors_naming(target: Path, folder: Path) -> Iterator[None]:
    """Rewrites errors to name the target, where they name the staging folder or no file."""
    try:
        yield
    except Exception as error:
        number, file = getattr(error, "errno", None), getattr(error, "filename", None)
        in_staging = re.compile(re.escape(str(folder)) + r"[\w./-]*")
        text = in_staging.sub(lambda _: str(target), str(error))
        named: Exception
        if isinstance(error, OSError) and number and (file is None or in_staging.match(str(file))):
            # The libraries' own words are long, and quote the staging folder.
            cause = error.strerror if file else os.strerror(number)
            named = OSError(number, cause, str(target))
        elif text != str(error) or (type(error) is OSError and file is None):
            named = OSError(f"cannot write {target}: {text}")
            if isinstance(error, MgdenseError):
                named = type(error)(text)
        else:
            raise
        raise named.with_traceback(error.__traceback__) from None


def _publish(path: Path, target: Path) -> None:
    if target.exists() and target.is_dir() == path.is_dir():
        shutil.copymode(target, path)
    if not target.exists() or not (path.is_dir() or target.is_dir()):
        path.replace(target)
        return
    exchange = ctypes.CDLL(None).renameat2
    if exchange(_AT_FDCWD, os.fsencode(path), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE):
        # Network file systems cannot exchange. Between these renames the old output is whole.
        old = target.rename(target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.old"))
        try:
            path.rename(target)
        finally:
            old.rename(path if target.exists() else target)
