"""The options with which a context is opened, and their checks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mgdense.expr.formula import Precision
from mgdense.ops.algebra import products
from mgdense.runtime.base import Backup

DeviceChoice = Literal["auto", "cuda", "cpu"]


@dataclass(frozen=True)
class Options:
    """Those that `Context`, `Context.local` and `Context.connect` all take."""

    device: DeviceChoice
    threads: int | None
    timeout: float
    rmm_pool_size: int | float | str | None
    backup: Backup
    progress: bool
    precision: Precision

    def __post_init__(self) -> None:
        products.checked_precision(self.precision)
        is_auto = isinstance(self.backup, str) and self.backup == "auto"
        if not (is_auto or isinstance(self.backup, bool | np.bool_)):
            raise TypeError(f"backup must be 'auto', True or False, got {self.backup!r}")
        check_flag("progress", self.progress)
        if self.device not in ("auto", "cuda", "cpu"):
            raise ValueError(f"device must be 'auto', 'cuda' or 'cpu', got {self.device!r}")
        check_count("threads", self.threads)
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {self.timeout!r}")
        self.pool_bytes(1 << 40)  # so that a bad size is refused on the CPU too

    def pool_bytes(self, gpu_bytes: int) -> int | None:
        if self.rmm_pool_size is None:
            return None
        from mgdense.runtime.launch.assignments import pool_bytes

        return pool_bytes(self.rmm_pool_size, lambda: gpu_bytes)


def check_count(name: str, count: int | None) -> None:
    if count is not None and (not isinstance(count, int | np.integer) or count < 1):
        raise ValueError(f"{name} must be an integer of 1 or more, or None, got {count!r}")


def check_flag(name: str, flag: bool) -> None:
    if not isinstance(flag, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {flag!r}")


def check_stream(stream: Any, client: Any, device: str) -> None:
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(
            "stream must be an object with __cuda_stream__, such as a CuPy or PyTorch stream, "
            f"got {type(stream).__name__}; a bare handle could not be kept alive"
        )
    if client is not None:
        raise ValueError("stream= is for an embedded context; each worker owns its stream")
    if device == "cpu":
        raise ValueError("stream= needs a GPU, got device='cpu'; leave one of them out")
