"""A function that may give other values each time, as one evaluation runs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]
Verifier = Callable[[int, int], None]
"""Takes a block's index and checksum, and raises if that block has had another checksum."""


@dataclass(frozen=True, eq=False)
class Call:
    function_for: Callable[[int], Function]
    """The function for the block of an index."""
    verifier: Verifier | None
    """None if no block can be made a second time."""
    is_kept: bool = False
    """Whether the plan stores all blocks of the result."""
    needs_backup: bool = False
    index: int = 0

    def __call__(self, *blocks: Any) -> Any:
        return self.function_for(self.index)(*blocks)


def call_of(work: object) -> Call | None:
    function = getattr(work, "function", None)
    return function if type(function) is Call else None
