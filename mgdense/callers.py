"""Who is calling, for warnings and for libraries that judge an object by its attributes."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

_WRAPPERS = ("mgdense.", "sklearn.", "joblib.", "contextlib.")


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def asker() -> str:
    """The module and function that is reading the property from which this is called."""
    return _name(sys._getframe(2))


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame of the user's own code, and its `stacklevel` as seen by our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and _name(frame).startswith(_WRAPPERS):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the user's own line, however deep the call."""
    warnings.warn(message, category, stacklevel=user_frame()[1])
