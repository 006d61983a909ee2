"""The host memory that this process may use, under its resource limits and its cgroups'."""

from __future__ import annotations

import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMITS = {
    "memory.limit_in_bytes": ("memory.usage_in_bytes", "total_"),  # version 1 of cgroups
    "memory.max": ("memory.current", ""),
    "memory.high": ("memory.current", ""),
}
"""For each file with a limit, the file with the usage, and the prefix of keys in `memory.stat`."""


def _usage(limit_file: Path) -> int:
    """A cgroup's bytes apart from the page cache, which the kernel can reclaim."""
    usage, prefix = _LIMITS[limit_file.name]
    words = limit_file.with_name("memory.stat").read_text().split()
    stat = dict(zip(words[::2], words[1::2], strict=True))
    cached = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return int(limit_file.with_name(usage).read_text()) - cached


def _limit_files() -> Iterator[Path]:
    """Of our cgroup and its ancestors, since a batch system limits the job and not each step."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                root, own = _MOUNT / "memory" if controllers else _MOUNT, Path(path.lstrip("/"))
                yield from (root / folder / x for folder in (own, *own.parents) for x in _LIMITS)


@cache
def _limiting_cgroups() -> dict[Path, int]:
    found, machine = {}, psutil.virtual_memory().total
    for file in _limit_files():
        # A container shows only its own folder, and a group with no limit says "max".
        with suppress(OSError, ValueError):
            if (limit := int(file.read_text())) < machine:
                found[file] = limit
    return found


@cache
def total_bytes() -> int:
    """The machine's memory, or the part that a cgroup's processes share."""
    return int(min([psutil.virtual_memory().total, *_limiting_cgroups().values()]))


def allowed_bytes() -> int:
    """What may still be allocated before a limit on this process or its cgroups is reached."""
    rooms = [total_bytes()]
    for kind, counted in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - getattr(psutil.Process().memory_info(), counted))
    for file, limit in _limiting_cgroups().items():
        with suppress(OSError):
            rooms.append(limit - _usage(file))
    return max(0, min(rooms))


def available_bytes() -> int:
    """What this process could allocate now."""
    return min(int(psutil.virtual_memory().available), allowed_bytes())
