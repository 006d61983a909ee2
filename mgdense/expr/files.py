"""What plans and back ends need from a file."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.layout import Box, Order


class SourceChanged(InvalidDataError):
    """A file is not as it was opened. Only the client knows the remedy, and adds it."""


class SourceUnseen(FileNotFoundError):
    """A file that was opened is not there."""


class Source(Protocol):
    @property
    def piece_order(self) -> Order:
        """The order in which a piece is quickest to fill."""

    @property
    def seekable(self) -> bool:
        """Whether a small box costs no more to read than its share of a large one."""

    def within(self, box: Box) -> Source:
        """A source that can read `box` and need know no more, to be sent with that block."""

    def check(self, box: Box) -> None:
        """Fails if a file that holds `box` has changed."""

    def reading(self, box: Box) -> AbstractContextManager[None]:
        """Surrounds the reading of `box`, and fails if a file that holds it has changed."""

    def pieces(self, box: Box, most: int) -> list[Box]:
        """Positions in `box` to read at a time, in any thread: `most` elements, if it can."""

    def read_into(self, box: Box, out: HostArray) -> None: ...


class Sink(Protocol):
    @property
    def order(self) -> Order: ...

    def pieces(self, box: Box, most: int) -> list[Box]:
        """Positions in a block's `box` to write at a time."""

    def write(self, block: int, pieces: Iterable[tuple[Box, Any]]) -> None:
        """Writes one block, from the start: after a worker's death it is written again."""
