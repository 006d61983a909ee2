"""The exceptions that mgdense raises."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

_OPTION = re.compile(r"\{(\w+)(?::(.+?))?\}")


class Remedy:
    """One way to fix an error, with the options that it names kept as data.

    In `text`, `{name}` stands for an option. `values` gives the value to advise, or a tuple of
    values to choose from. `{name:words}` gives other words for it in Python, such as a function.
    """

    def __init__(self, text: str, **values: Any) -> None:
        self.text = text
        self.options = {name: values.get(name) for name, _ in _OPTION.findall(text)}

    def spelled(self, spell: Callable[[str, Any], str]) -> str:
        """The text, with `spell(name, value)` for each option."""
        return _OPTION.sub(lambda found: spell(found[1], self.options[found[1]]), self.text)

    def __str__(self) -> str:
        def argument(found: re.Match[str]) -> str:
            value = self.options[found[1]]
            choices = () if value is None else value if isinstance(value, tuple) else (value,)
            return found[2] or f"{found[1]}={' or '.join(map(repr, choices))}"

        return _OPTION.sub(argument, self.text)


class MgdenseError(Exception):
    """Base of every mgdense exception."""


class ShapeError(MgdenseError, ValueError):
    """Shapes, axes or block sizes do not fit the operation."""


class BoundsError(ShapeError, IndexError):
    """An index lies outside the array."""


class InvalidDataError(MgdenseError, ValueError):
    """The values, or the file that should hold them, cannot be used.

    The message is `fault` followed by the `remedies`, which are alternatives. `code` names the
    kinds of fault that a program may handle: "no_column", "not_numeric" and "numbered_header".
    """

    def __init__(self, fault: str = "", *remedies: Remedy | str, code: str | None = None) -> None:
        self.fault, self.code = fault, code
        self.remedies = [x if isinstance(x, Remedy) else Remedy(x) for x in remedies]
        advice = ", or ".join(map(str, self.remedies))
        super().__init__(f"{fault}; {advice}" if advice else fault)


class OutOfMemoryError(MemoryError, MgdenseError):  # in the other order, it cannot be unpickled
    """A device could not hold what a step needs."""


class DeviceError(MgdenseError, RuntimeError):
    """A GPU or cluster is missing, unusable or has failed."""


class DataLostError(MgdenseError, RuntimeError):
    """Blocks are gone and cannot be recomputed."""


class TransferLost(DataLostError):
    """Data on its way from the client was lost, and the same call may succeed."""


class ContextError(MgdenseError, ValueError):
    """An array was used with another context's arrays, or after its context closed."""
