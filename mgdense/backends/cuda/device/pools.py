"""Which RMM resource a back end allocates from."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import cupy
import rmm
from rmm.allocators.cupy import rmm_cupy_allocator

_POOLS = (
    rmm.mr.PoolMemoryResource,
    rmm.mr.CudaAsyncMemoryResource,
    rmm.mr.ArenaMemoryResource,
    rmm.mr.BinningMemoryResource,
)
_COUNTERS = (rmm.mr.StatisticsResourceAdaptor, rmm.mr.TrackingResourceAdaptor)


# The streams and pools of back ends that are gone, while buffers of theirs are not.
_retired: list[tuple[Any, ...]] = []


spillers: list[Callable[[int], bool]] = []
"""Given a failed allocation's size, each moves a block to the host and says whether it could."""

may_spill = ContextVar("may_spill", default=True)


def keep_for_buffers(owner: object, pool: Any, *streams: Any) -> None:
    """Keeps a pool and its streams until `owner` and the pool's last buffer are both gone.

    A buffer's own references are not enough. In a cycle, such as an exception's traceback, the
    garbage collector destroys the stream first, and freeing on it then crashes the process.
    """
    weakref.finalize(owner, _retire, (pool, *streams))
    _retire()


def _retire(*resources: tuple[Any, ...]) -> None:
    _retired.extend(resources)
    for unused in [held for held in _retired if not held[0].allocation_counts.current_count]:
        with suppress(ValueError):  # another thread may have got there first
            _retired.remove(unused)


def private_pool(limit: int | None) -> Any:
    """A pool that changes no global setting.

    The stream-ordered kind grows by what is asked for and remaps freed pages, so it shares a GPU
    with other libraries and does not fragment.
    """
    if limit is None:
        return rmm.mr.CudaAsyncMemoryResource()
    pool = rmm.mr.CudaAsyncMemoryResource(release_threshold=limit)
    return rmm.mr.LimitingResourceAdaptor(pool, limit)


def worker_pool() -> Any:
    """The worker's RMM resource, wrapped in a pool if it has none. CuPy allocates from it too."""
    resource = layer = rmm.mr.get_current_device_resource()
    while not isinstance(layer, _POOLS) and hasattr(layer, "get_upstream"):
        layer = layer.get_upstream()
    if not isinstance(layer, _POOLS):
        resource = rmm.mr.PoolMemoryResource(resource, initial_pool_size=0)
    # rmm.statistics expects its adaptor to stay the outermost one.
    counted = isinstance(resource, _COUNTERS)
    resource = rmm.mr.FailureCallbackResourceAdaptor(resource, _make_room)
    if not counted:
        rmm.mr.set_current_device_resource(resource)
    # Dask allocates received and unspilled blocks outside our tasks.
    cupy.cuda.set_allocator(rmm_cupy_allocator)
    return resource


def _make_room(nbytes: int) -> bool:
    """dask-cuda spills by the sizes of stored results, and ignores a failed allocation."""
    return may_spill.get() and any(spill(nbytes) for spill in spillers)


def pool_bytes(resource: Any) -> int:
    """The size of a pool that was reserved up front, or 0."""
    while not isinstance(resource, rmm.mr.PoolMemoryResource):
        if not hasattr(resource, "get_upstream"):
            return 0
        resource = resource.get_upstream()
    return int(resource.pool_size())
