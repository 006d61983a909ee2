"""The host memory that this process may use, under its resource limits and its cgroups'."""

from __future__ import annotations

import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Files(NamedTuple):
    """The names in one version of cgroups."""

    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]
    """The entries of `memory.stat` for the page cache, which the kernel can reclaim."""


_V1 = _Files(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


class _Cgroup(NamedTuple):
    folder: Path
    files: _Files
    limit: int

    def available(self) -> int:
        words = (self.folder / "memory.stat").read_text().split()
        stat = dict(zip(words[::2], words[1::2], strict=True))
        cached = sum(int(stat.get(name, 0)) for name in self.files.cached)
        return self.limit - int((self.folder / self.files.usage).read_text()) + cached


def _memory_cgroups() -> Iterator[tuple[Path, _Files]]:
    """Ours and its ancestors, since a batch system limits the job and not each step of it."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                root, files = (_MOUNT / "memory", _V1) if controllers else (_MOUNT, _V2)
                own = Path(path.lstrip("/"))
                yield from ((root / folder, files) for folder in (own, *own.parents))


@cache
def _limiting_cgroups() -> list[_Cgroup]:
    found, machine = [], psutil.virtual_memory().total
    for folder, files in _memory_cgroups():
        for name in files.limits:
            # A container shows only its own folder, and a group with no limit says "max".
            with suppress(OSError, ValueError):
                if (limit := int((folder / name).read_text())) < machine:
                    found.append(_Cgroup(folder, files, limit))
    return found


@cache
def total_bytes() -> int:
    """The machine's memory, or the part that a cgroup's processes share."""
    return int(min([psutil.virtual_memory().total, *(x.limit for x in _limiting_cgroups())]))


def allowed_bytes() -> int:
    """What may still be allocated before a limit on this process or its cgroups is reached."""
    rooms = [total_bytes()]
    for kind, counted in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - getattr(psutil.Process().memory_info(), counted))
    for cgroup in _limiting_cgroups():
        with suppress(OSError):
            rooms.append(cgroup.available())
    return max(0, min(rooms))


def available_bytes() -> int:
    """What this process could allocate now."""
    return min(int(psutil.virtual_memory().available), allowed_bytes())
