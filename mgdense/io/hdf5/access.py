"""Opens an HDF5 file for reading, whoever else has it open."""

from __future__ import annotations

import fcntl
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import h5py

from mgdense.errors import InvalidDataError

T = TypeVar("T")

_IN_USE = re.compile(r"file locking|unable to lock|already open")


def using(path: Path, action: Callable[[Any], T]) -> T:
    """Calls `action` with the file, which shares the state of any handle of this process."""
    # No lock is best, as many cluster file systems have none. But within a process, HDF5 opens a
    # file again, even through a link, only with the setting that it was first opened with.
    for locking in (False, "best-effort", True):
        try:
            with h5py.File(path, "r", locking=locking) as file:
                return action(file)
        except (OSError, KeyError) as error:
            if not _in_use(error):
                raise
    # HDF5 refuses a file that another process has marked as open for writing, unless as a stream.
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        return action(file)


def flushed_members(file: Any) -> dict[str, Any]:
    """Each group and dataset by its path, or None for a link that leads nowhere.

    What this process has written to them is put in the file, where workers can see it.
    """
    names: list[str] = []
    file.visit_links(names.append)
    members = dict.fromkeys(names)
    for name in names:
        try:
            members[name] = file[name]
        except (KeyError, RuntimeError) as error:
            if _in_use(error):
                raise
    file.flush()  # reaches only the datasets that are open through this handle
    return members


def _in_use(error: Exception) -> bool:
    return _IN_USE.search(str(error)) is not None


def check_can_follow_links(path: Path, file: Any) -> None:
    """From a stream, HDF5 would look for every other file's data in the same stream."""
    if file.driver == "fileobj":
        raise InvalidDataError(
            f"{path} links to other files, and another program has it or them open for writing; "
            "close them there"
        )


def is_being_written(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
