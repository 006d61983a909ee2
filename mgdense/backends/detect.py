"""Finds out whether this process could use a GPU, without making a CUDA context."""

from __future__ import annotations

import ctypes
import glob
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from mgdense.backends.base import Device
from mgdense.errors import DeviceError


@dataclass(frozen=True)
class Gpus:
    """The GPUs that a process sees, and what keeps it from using them."""

    names: tuple[str, ...]
    driver: str | None
    present: bool
    problem: str | None


def detect_gpus() -> Gpus:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    present = bool(glob.glob("/dev/nvidia[0-9]*")) and not hidden
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus((), None, present, "no NVIDIA driver was found")
    number, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(number))
    major = number.value // 1000
    version = f"{major}.{number.value % 1000 // 10}"
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return Gpus((), version, present, f"the driver finds no usable GPU (CUDA error {status})")
    names = tuple(_name(driver, index) for index in range(count.value))
    problem = None
    if major < 12:
        problem = f"the driver supports CUDA {version}, and mgdense needs 12 or later"
    elif missing := [name for name in ("cupy", "rmm") if find_spec(name) is None]:
        problem = f"{' and '.join(missing)} not installed; install the cu{min(major, 13)} extra"
    return Gpus(names, version, True, problem)


def _name(driver: ctypes.CDLL, index: int) -> str:
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), index)
    return name.value.decode()


def choose_device(requested: str, found: Sequence[Gpus]) -> Device:
    """The device for `"auto"` or `"cuda"`, given what each worker found."""
    problem = next((gpus.problem for gpus in found if gpus.problem), None)
    if problem is None:
        return "cuda"
    if requested == "cuda":
        raise DeviceError(f"device='cuda' cannot be used: {problem}. device='cpu' runs on NumPy")
    if any(gpus.present for gpus in found):
        warnings.warn(
            f"mgdense sees a GPU but runs on the CPU: {problem}. Pass device='cpu' if you mean to",
            RuntimeWarning,
            stacklevel=4,
        )
    return "cpu"
