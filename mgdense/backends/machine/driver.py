"""Asks the NVIDIA driver what it sees, with no CUDA context and no package beyond Python's own.

Run as a script, it prints its survey as JSON or, given `extra`, the extra to install.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple
from uuid import UUID

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
OLDEST_FOR_CUDA_13 = 75


class VisibleGpu(NamedTuple):
    name: str
    uuid: str
    """With no prefix: NVML puts `GPU-` or `MIG-` before it."""
    capability: int


class Survey(NamedTuple):
    version: int | None
    """The newest CUDA that the driver supports, such as 13000; None with no driver."""
    status: int
    gpus: tuple[VisibleGpu, ...]


def survey() -> Survey:
    """What this process sees. From here on, CUDA ignores a change of `CUDA_VISIBLE_DEVICES`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Survey(None, 0, ())
    version, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return Survey(version.value, status, tuple(_visible_gpu(driver, n) for n in range(count.value)))


def survey_in_child(environment: Mapping[str, str] | None = None) -> Survey:
    """What a new process would see. This one stays as it is."""
    command = [sys.executable, "-I", "-S", __file__]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    version, status, gpus = json.loads(printed)
    return Survey(version, status, tuple(VisibleGpu(*gpu) for gpu in gpus))


def _visible_gpu(driver: ctypes.CDLL, ordinal: int) -> VisibleGpu:
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    major, minor = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), ordinal)
    # The first version gives a MIG slice its parent's UUID. Drivers before 11.4 have no other.
    getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)(uuid, ordinal)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, ordinal)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, ordinal)
    return VisibleGpu(
        name.value.decode(), str(UUID(bytes=uuid.raw)), major.value * 10 + minor.value
    )


def no_peer_access(ordinal: int) -> tuple[str, ...]:
    """The UUIDs of the visible GPUs whose memory this one has no peer access to."""
    gpus, driver, can = survey().gpus, ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    return tuple(
        gpu.uuid
        for other, gpu in enumerate(gpus)
        if other != ordinal
        and (driver.cuDeviceCanAccessPeer(ctypes.byref(can), ordinal, other) or not can.value)
    )


def extra_for(found: Survey) -> str | None:
    """The extra whose kernels run on all of these GPUs. CUDA 13 compiles for none before Turing."""
    if found.version is None or found.version < 12000 or not found.gpus:
        return None
    is_recent = all(gpu.capability >= OLDEST_FOR_CUDA_13 for gpu in found.gpus)
    return "cu13" if found.version >= 13000 and is_recent else "cu12"


if __name__ == "__main__":
    print((extra_for(survey()) or "") if sys.argv[1:] == ["extra"] else json.dumps(survey()))
