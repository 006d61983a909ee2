"""How much host memory a process may still take for blocks."""

from __future__ import annotations

from typing import Any

import psutil

from mgdense.backends.machine import host
from mgdense.errors import OutOfMemoryError
from mgdense.runtime.dask_internals.workers import memory_limit
from mgdense.tuning import DEFAULT


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def room(limit: float | None = None) -> int:
    """Negative once the process is past `limit`, or the machine into its reserve."""
    reserve = DEFAULT.host_reserve_share * (total := host.total_bytes())
    own = min(limit or total, total - reserve) - resident_bytes()
    return int(min(own, psutil.virtual_memory().available - reserve, host.allowed_bytes()))


def step_refusal(needed: int, room: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"one step of this needs {needed:,} bytes of a worker's memory at once, and {room:,} are "
        "free with all else on disk; use more parts, or raise the workers' memory_limit"
    )


def worker_room(worker: Any) -> int:
    limit = memory_limit(worker)
    return room(limit and DEFAULT.host_held_share * limit)


def backup_room(worker: Any) -> int:
    """For backups that nobody insists on, which must leave the worker room for its own blocks."""
    return room(DEFAULT.backup_share * (memory_limit(worker) or host.total_bytes()))
