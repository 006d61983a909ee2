"""Checks that a cluster runs the client's mgdense."""

from __future__ import annotations

from collections.abc import Callable

from mgdense.errors import DeviceError
from mgdense.version import __version__


def probe() -> Callable[[], str | None]:
    """The inner function is pickled by value, and so also runs where there is no mgdense."""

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
