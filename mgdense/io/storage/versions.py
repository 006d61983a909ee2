"""Tells whether a file still holds what it held when it was opened, on this host or another."""

from __future__ import annotations

import errno
import os
import socket
import stat
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from mgdense.errors import InvalidDataError
from mgdense.expr.files import SourceChanged, SourceUnseen

_WHOLE_BYTES = 4 << 20
"""A source's files are compared in full if together they are no larger."""
_WINDOWS, _WINDOW_BYTES = 16, 4 << 10
_TICK_NS = 10_000_000
"""The longest step of the clock with which Linux dates files."""
_MOST_REMEMBERED = 1 << 14

_THIS_PROCESS = uuid.uuid4().bytes
_accepted: dict[FileVersion, Status] = {}
"""The last good status of each file that differs here from what was opened, as a copy does."""


class Status(NamedTuple):
    """A file's metadata, without the device number, which differs between hosts."""

    size: int
    inode: int
    modified: int
    changed: int
    """Unlike `modified`, no program can set it back."""
    access: tuple[int, ...]

    @staticmethod
    def of(found: os.stat_result) -> Status:
        access = (found.st_mode, found.st_uid, found.st_gid, found.st_nlink)
        return Status(found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns, access)

    def continues(self, earlier: Status) -> bool:
        """Whether it is the same file, with at most a new mode, owner or hard link."""
        explained = self.changed == earlier.changed or self.access != earlier.access
        return explained and self[:3] == earlier[:3]


@dataclass(frozen=True, slots=True)
class FileVersion:
    """One file as it was when it was opened. Of a folder it says only that it exists."""

    path: Path
    status: Status | None = None
    windows: int = 0
    sample: bytes = b""
    """The digest of that many evenly spaced windows."""
    whole: bytes | None = None
    opened: int = 0
    """The time of opening. It makes each opening distinct, so no cached plan uses an older one."""
    opener: bytes = _THIS_PROCESS

    @staticmethod
    def of(path: Path, among: int = 1) -> FileVersion:
        """Samples the file. The `among` files of one source share the budget of bytes to read."""
        with _opened(path) as (file, status):
            if status is None:
                return FileVersion(path)
            if 0 <= (age := time.time_ns() - status.changed) < _TICK_NS:
                time.sleep((_TICK_NS - age) / 1e9)  # a write in the same tick would leave no trace
            windows = max(2, _WINDOWS // among)
            sample, whole = _sample(file, status.size, windows), None
            if status.size <= windows * _WINDOW_BYTES:
                whole = sample
            elif status.size <= _WHOLE_BYTES // among:
                whole = _digest(file, [0], status.size)
            return FileVersion(path, status, windows, sample, whole, time.time_ns())

    def check(self) -> Status | None:
        try:
            with _opened(self.path) as (file, status):
                same = status is self.status if status is None else self._matches(file, status)
        except (FileNotFoundError, NotADirectoryError):
            raise unseen(self.path, SourceUnseen) from None
        if not same:
            raise self.changed()
        return status

    def changed(self) -> SourceChanged:
        fault = f"{self.path} has changed since ctx.read() opened it"
        if self.opener != _THIS_PROCESS:
            fault += f", or the worker on {socket.gethostname()} has another file under that name"
        return SourceChanged(fault)

    def _matches(self, file: int, status: Status) -> bool:
        if self.status is None or status.size != self.status.size:
            return False
        # At every check, since a write through a memory map need not change a file's times.
        if _sample(file, status.size, self.windows) != self.sample:
            return False
        accepted = _accepted.get(self)
        if status == (known := accepted or self.status):
            return True
        if self.whole is not None:
            same = self.whole == self.sample or self.whole == _digest(file, [0], status.size)
        else:
            # A copy was there before the file was opened. The opener knows which file it saw.
            may_be_copy = accepted is None and self.opener != _THIS_PROCESS
            same = status.continues(known) or (may_be_copy and status.changed <= self.opened)
        if same:
            if len(_accepted) >= _MOST_REMEMBERED:
                _accepted.clear()
            _accepted[self] = status
        return same


@contextmanager
def unchanged(versions: Sequence[FileVersion]) -> Iterator[None]:
    """Fails if a file changes during the block, even if the block raised another error."""
    before = [version.check() for version in versions]
    try:
        yield
    finally:
        for version, earlier in zip(versions, before, strict=True):
            # The old bytes may be back by now, with others read in between.
            if (status := version.check()) and earlier and not status.continues(earlier):
                raise version.changed()


def unseen(path: Path, kind: type[FileNotFoundError] = FileNotFoundError) -> FileNotFoundError:
    return kind(
        errno.ENOENT,
        f"the worker on {socket.gethostname()} cannot see this path; it was removed, or is not on "
        "a file system that every worker shares",
        str(path),
    )


@contextmanager
def _opened(path: Path) -> Iterator[tuple[int, Status | None]]:
    """Opens a file for its status: NFS then asks its server, where `stat` may use a cache."""
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        found = os.fstat(file)
        if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
            raise InvalidDataError(f"{path} is a pipe or a device; save its data to a file")
        yield file, Status.of(found) if stat.S_ISREG(found.st_mode) else None
    finally:
        os.close(file)


def _sample(file: int, size: int, windows: int) -> bytes:
    if size <= windows * _WINDOW_BYTES:
        return _digest(file, [0], size)
    starts = [(size - _WINDOW_BYTES) * n // (windows - 1) for n in range(windows)]
    return _digest(file, starts, _WINDOW_BYTES)


def _digest(file: int, starts: Sequence[int], length: int) -> bytes:
    return sha256(b"".join(os.pread(file, length, start) for start in starts)).digest()[:16]
