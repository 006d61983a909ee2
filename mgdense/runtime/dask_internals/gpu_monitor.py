"""Keeps Dask's monitor of the GPU from stopping a scheduler, nanny or CPU worker as it starts."""

from __future__ import annotations

from distributed.diagnostics import nvml

UNMONITORED = {"distributed.diagnostics.nvml": False}
"""Dask's configuration for a worker that uses no GPU."""


def stop_if_refused() -> None:
    """The monitor asks about the first GPU, and NVML describes none that is in MIG mode."""
    if nvml.device_get_count():
        import pynvml

        try:
            nvml.one_time()
        except pynvml.NVMLError:
            # Dask reads its setting only once, and GPU workers would inherit it.
            nvml.NVML_STATE = nvml.NVMLState.DISABLED_CONFIG
