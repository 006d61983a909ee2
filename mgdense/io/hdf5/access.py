"""Opens an HDF5 file for reading, whoever else has it open."""

from __future__ import annotations

import fcntl
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import h5py

from mgdense.errors import InvalidDataError

T = TypeVar("T")

_IN_USE = re.compile(r"file locking|unable to lock|already open")


def call_with_file(path: Path, action: Callable[[Any], T]) -> T:
    """Calls `action` with the open file, which shares its state with this process's handles."""
    # No lock is best, as many cluster file systems have none. But within a process, HDF5 opens a
    # file again, even through a link, only with the setting that it was first opened with.
    for locking in (False, "best-effort", True):
        try:
            with h5py.File(path, "r", locking=locking) as file:
                return action(file)
        except (OSError, KeyError) as error:
            if not _IN_USE.search(str(error)):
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
            if _IN_USE.search(str(error)):
                raise
    file.flush()  # reaches only the datasets that are open through this handle
    return members


def check_can_follow_links(path: Path, file: Any) -> None:
    """Refuses a file that is open as a stream, in which HDF5 would look for linked files too."""
    if file.driver == "fileobj":
        raise InvalidDataError(
            f"{path} links to other files, and another program has it or them open for writing; "
            "close them there"
        )


@contextmanager
def reporting_writer(path: Path) -> Iterator[None]:
    """Explains HDF5's error, if another program holds a writer's lock on the file."""
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        with path.open("rb") as file, suppress(OSError):  # a file system may have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidDataError(
                    f"{path} is open for writing in another program, which has not flushed it; "
                    "flush or close it there"
                ) from error
        raise
