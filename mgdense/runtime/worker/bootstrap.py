"""The plugin that a client sends to the workers. It is pickled by value, and needs no mgdense."""

from __future__ import annotations

from typing import Any

from distributed import WorkerPlugin

from mgdense.runtime.protocol import versions
from mgdense.version import __version__


def worker_setup(device: str) -> WorkerPlugin:
    """Sets up each worker, present or future, that has our version, and ignores the others."""
    installed, wanted = versions.probe(), __version__

    class Setup(WorkerPlugin):
        name = f"mgdense-{device}"
        idempotent = True

        def setup(self, worker: Any) -> None:
            if installed() == wanted:
                from mgdense.runtime.worker.plugin import set_up

                set_up(worker, device)

    return Setup()
