"""Makes a back end. CuPy is imported only when a GPU is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mgdense.backends.base import Allowance, Backend, Device
from mgdense.backends.cpu.backend import CpuBackend
from mgdense.errors import DeviceError


def make_backend(
    device: Device,
    threads: int | None,
    allowance: Allowance,
    *,
    stream: Any = None,
    on_worker: bool = False,
) -> Backend:
    if device == "cpu":
        return CpuBackend(threads)
    try:
        from mgdense.backends.cuda.backend import CudaBackend

        return CudaBackend(stream, on_worker, allowance)
    except (ImportError, RuntimeError, MemoryError) as error:
        raise DeviceError(
            f"the GPU could not be set up: {error}. `mgdense info` shows what is installed"
        ) from error


def cuda_exports() -> Any:
    from mgdense.backends.cuda.transfers import exports

    return exports


def cuda_ipc() -> Any:
    from mgdense.backends.cuda.device import ipc

    return ipc


def spill_when_full(spill: Callable[[int], bool]) -> None:
    from mgdense.backends.cuda.device import pools

    pools.spillers.append(spill)
