"""Finds the user's own line, for warnings and messages."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

_WRAPPERS = ("mgdense.", "sklearn.", "joblib.", "contextlib.")


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame of the user's own code, and its `stacklevel` as seen by our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_WRAPPERS):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the user's own line, however deep the call."""
    warnings.warn(message, category, stacklevel=user_frame()[1])
