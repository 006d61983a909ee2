"""Checks that a cluster runs the client's mgdense, before anything of ours is sent to it."""

from __future__ import annotations

from typing import Any

from mgdense.errors import DeviceError
from mgdense.version import __version__


def check_cluster(client: Any) -> None:
    def installed() -> str | None:  # nested, so that it travels by value
        import importlib.util

        if importlib.util.find_spec("mgdense") is None:
            return None
        return getattr(importlib.import_module("mgdense"), "__version__", None)

    for address, version in client.run(installed, on_error="ignore").items():
        check(f"the worker {address}", version)
    check("the scheduler", client.run_on_scheduler(installed))


def check(who: str, version: str | None, wanted: str = __version__) -> None:
    if version != wanted:
        found = "no mgdense" if version is None else f"mgdense {version}"
        raise DeviceError(
            f"{who} has {found} and the client has {wanted}; "
            "install the same version on the scheduler and every worker, and restart them"
        )
