"""Finds the kernels of a program's steps before they run, and compiles those side by side.

A dry run gives a step arrays with no memory, and notes its launches. It ends where the step would
first need the GPU, which is where a recording would be marked as not replayable.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cupy
import numpy as np

from mgdense.backends.base import Block, BoundWork
from mgdense.backends.cuda.device import recording
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.device.recording import DryRun
from mgdense.backends.cuda.jit.cache import cached_kernel
from mgdense.backends.cuda.jit.parameters import Layout

_MOST_THREADS = 8


def compile_ahead(gpu: Gpu, steps: Iterable[tuple[BoundWork, Sequence[Any]]]) -> None:
    """Starts the compilations. Each step comes with its inputs' shapes, types and orders."""
    dry = DryRun()
    token = recording.active.set(dry)
    try:
        for run, inputs in steps:
            with suppress(Exception):  # the real run raises any but `NeedsGpu` again
                run([_stand_in(gpu, value) for value in inputs])
    finally:
        recording.active.reset(token)
    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    threads = ThreadPoolExecutor(count, "mgdense-compile")
    with suppress(RuntimeError):  # the interpreter is exiting
        for kernel, fields in dry.kernels.items():  # whoever launches one reports its error
            architecture = gpu.card.compute_capability
            threads.submit(cached_kernel, kernel, architecture, Layout(fields).assertions)
    threads.shutdown(wait=False)


def _stand_in(gpu: Gpu, value: Any) -> Block:
    if value.on_host and math.prod(value.shape) == 1:
        return np.zeros(value.shape, value.dtype)
    pointer = gpu.pointer_to(DryRun, value.nbytes)
    order = "F" if value.order == "F" and not value.on_host else "C"
    return cupy.ndarray(value.shape, value.dtype, pointer, order=order)
