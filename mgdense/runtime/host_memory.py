"""How much host memory a process may still take for blocks."""

from __future__ import annotations

from typing import Any

import psutil

_RESERVE = 0.1
"""Of the machine, for everything else: pinned pages can be neither swapped nor reclaimed."""
WORKER_SHARE = 0.6
"""Of a worker's memory limit, which is where Dask by default stops once it spills to disk."""


def machine_bytes() -> int:
    """With a container's limit, which psutil does not see. The first call is slow."""
    from distributed.system import MEMORY_LIMIT

    return int(MEMORY_LIMIT)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def room(limit: float | None = None) -> int:
    """Negative once the process is past `limit`, or the machine into its reserve."""
    reserve = _RESERVE * machine_bytes()
    own = min(limit or machine_bytes(), machine_bytes() - reserve)
    return int(min(own - resident_bytes(), psutil.virtual_memory().available - reserve))


def worker_room(worker: Any) -> int:
    limit = worker.memory_manager.memory_limit
    return room(limit and WORKER_SHARE * limit)
