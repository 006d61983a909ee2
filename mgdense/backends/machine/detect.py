"""Finds out whether this process could use a GPU, without making a CUDA context."""

from __future__ import annotations

import glob
import multiprocessing
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec

from mgdense.backends.base import Device
from mgdense.backends.machine import driver
from mgdense.callers import warn
from mgdense.errors import DeviceError

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpus:
    """The GPUs that a process sees, and what keeps it from using them."""

    names: tuple[str, ...]
    driver: str | None
    present: bool
    problem: str | None


def importing_main() -> bool:
    """Whether this is a new process, such as a worker, that is importing its parent's script.

    Its GPU may be assigned only afterwards, which is too late once CUDA has started.
    """
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def detect_gpus(visible: str | None = None) -> Gpus:
    """What this process sees, or what one would see with that `CUDA_VISIBLE_DEVICES`."""
    environment = os.environ if visible is None else {**os.environ, VISIBLE: visible}
    needs_child = visible is not None or importing_main()
    found = driver.survey_in_child(environment) if needs_child else driver.survey()
    present = bool(glob.glob("/dev/nvidia[0-9]*")) and environment.get(VISIBLE) not in ("", "-1")
    return diagnose(found, present, _installed())


@cache
def _installed() -> frozenset[str]:
    modules = {name for name in ("cupy", "rmm") if find_spec(name)}
    builds = (name for name in ("cupy-cuda13x",) if modules and [*distributions(name=name)])
    return frozenset([*modules, *builds])


def diagnose(found: driver.Survey, present: bool, installed: frozenset[str]) -> Gpus:
    if found.version is None:
        return Gpus((), None, present, "no NVIDIA driver was found")
    version = f"{found.version // 1000}.{found.version % 1000 // 10}"
    if found.status or not found.gpus:
        problem = f"the driver finds no usable GPU (CUDA error {found.status})"
        return Gpus((), version, present, problem)
    names, extra = tuple(gpu.name for gpu in found.gpus), driver.extra_for(found)
    if extra is None:
        problem = f"the driver supports CUDA {version}, and mgdense needs 12 or later"
    elif missing := [name for name in ("cupy", "rmm") if name not in installed]:
        problem = f"{' and '.join(missing)} not installed; install the {extra} extra"
    elif "cupy-cuda13x" in installed and all(
        driver.extra_for(found._replace(gpus=(gpu,))) == "cu12" for gpu in found.gpus
    ):
        problem = (
            f"the cu13 extra is installed, and a {names[0]} under a driver for CUDA {version} "
            "needs the cu12 extra in its place"
        )
    else:
        return Gpus(names, version, True, None)
    return Gpus(names, version, True, problem)


def check_assigned_gpu(uuid: str) -> None:
    """For a worker: the GPU that it uses must be the first that its environment names."""
    if (visible := os.environ.get(VISIBLE)) is None:
        return
    assigned = visible.split(",")[0].removeprefix("GPU-").removeprefix("MIG-")
    if not uuid.startswith(assigned) or assigned.isdecimal():
        assigned = next((gpu.uuid for gpu in driver.survey_in_child().gpus), uuid)
    if not uuid.startswith(assigned):
        raise DeviceError(
            f"the worker with {VISIBLE}={visible} runs on the GPU {uuid}, not on its own, "
            f"{assigned}: CUDA started while it imported your script. Move what uses a GPU under "
            '`if __name__ == "__main__":`, or start the cluster with mg.Context.local()'
        )


def choose_device(requested: str, found: Sequence[Gpus]) -> Device:
    """The device for `"auto"` or `"cuda"`, given what each worker found."""
    problem = next((gpus.problem for gpus in found if gpus.problem), None)
    if problem is None:
        return "cuda"
    if requested == "cuda":
        raise DeviceError(f"device='cuda' cannot be used: {problem}. device='cpu' runs on NumPy")
    if any(gpus.present for gpus in found):
        warn(
            f"mgdense sees a GPU but runs on the CPU: {problem}. Pass device='cpu' if you mean to",
            RuntimeWarning,
        )
    return "cpu"
