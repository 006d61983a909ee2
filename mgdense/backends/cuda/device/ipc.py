"""Maps another process's RMM pool through CUDA IPC, and unmaps it for everyone in this one."""

from __future__ import annotations

import ctypes

import cupy
import rmm
from cuda.bindings import driver

from mgdense.backends.cuda.device.pools import pool_bytes

_HANDLE_BYTES = 64
_ENABLE_PEER_ACCESS = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS


def pool_handle() -> bytes | None:
    """For the pool that this process reserved up front, if other processes can map it."""
    if not pool_bytes(rmm.mr.get_current_device_resource()):
        return None
    _enter_context()
    try:
        inside = rmm.DeviceBuffer(size=1)
    except MemoryError:
        return None
    failed, start, _ = driver.cuMemGetAddressRange(inside.ptr)
    if not failed:
        failed, handle = driver.cuIpcGetMemHandle(start)
    return None if failed else ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def map_pool(handle: bytes) -> int | None:
    """The pool's address here, or None if it is out of reach, as it then is for UCX too."""
    _enter_context()
    parsed = driver.CUipcMemHandle()
    ctypes.memmove(parsed.getPtr(), handle, _HANDLE_BYTES)
    failed, address = driver.cuIpcOpenMemHandle(parsed, _ENABLE_PEER_ACCESS)
    return None if failed else int(address)


def unmap_pool(address: int) -> None:
    """CUDA counts the openings of a handle, and UCX never closes its own."""
    _enter_context()
    while not driver.cuIpcCloseMemHandle(address)[0]:
        pass


def _enter_context() -> None:
    cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())  # a new thread has no context
