"""Checks that a cluster runs the client's mgdense, and sets up the workers that do.

What is sent is defined inside a function, so that it is pickled by value and needs no mgdense.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import WorkerPlugin

from mgdense.errors import DeviceError
from mgdense.version import __version__


def probe() -> Callable[[], str | None]:
    def installed() -> str | None:
        import importlib.util

        if importlib.util.find_spec("mgdense") is None:
            return None
        return getattr(importlib.import_module("mgdense"), "__version__", None)

    return installed


def check(who: str, version: str | None) -> None:
    if version != __version__:
        found = "no mgdense" if version is None else f"mgdense {version}"
        raise DeviceError(
            f"{who} has {found} and the client has {__version__}; "
            "install the same version on the scheduler and every worker, and restart them"
        )


def worker_setup(device: str) -> WorkerPlugin:
    """Sets up each worker, present or future, that has our version, and ignores the others."""
    installed, wanted = probe(), __version__

    class Setup(WorkerPlugin):
        name = f"mgdense-{device}"
        idempotent = True

        def setup(self, worker: Any) -> None:
            if installed() == wanted:
                from mgdense.runtime.worker.plugin import set_up

                set_up(worker, device)

    return Setup()
