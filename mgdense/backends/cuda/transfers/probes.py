"""Times copies within a GPU, and between it and pinned host memory."""

from __future__ import annotations

import cupy
import numpy as np

from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.probes import WORD, Copies, best_rate, holds_pattern, pattern

_COPIES_WITHIN = 16  # one is over too soon beside the wait for it


def copies_on_gpu(gpu: Gpu, nbytes: int) -> Copies:
    """The same values go to the GPU, across it and back, so one check covers all three."""
    count = nbytes // WORD

    def rate(target: int, source: int, repeats: int = 1) -> float:
        def copy() -> None:
            for _ in range(repeats):
                gpu.copy(target, source, nbytes)
            gpu.wait()

        return best_rate(repeats * nbytes, copy)

    with gpu.current():
        # CuPy's pool of pinned memory would keep this for good.
        pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        host = np.frombuffer(pinned, np.int64, count)
        host[:] = pattern(0, count, 0)
        first, second = (gpu.empty(host.shape, host.dtype) for _ in range(2))
        from_host = rate(first.data.ptr, host.ctypes.data)
        within = rate(second.data.ptr, first.data.ptr, _COPIES_WITHIN)
        host[:] = 0
        to_host = rate(host.ctypes.data, second.data.ptr)
        return Copies(holds_pattern(host, nbytes, 0), within, to_host, from_host)
