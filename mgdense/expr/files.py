"""What plans and back ends need from a file."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.layout import Order, Region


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
        """Whether a small region costs no more to read than its share of a large one."""

    def within(self, region: Region) -> Source:
        """A smaller source that can read only `region`, to be sent with that block's work."""

    def check(self, region: Region) -> None:
        """Fails if a file that holds `region` has changed."""

    def reading(self, region: Region) -> AbstractContextManager[None]:
        """Surrounds the reading of `region`, and fails if a file that holds it has changed."""

    def pieces(self, region: Region, most: int) -> list[Region]:
        """Parts of `region` that any thread may read, of about `most` elements if possible."""

    def read_into(self, region: Region, out: HostArray) -> None: ...


class Sink(Protocol):
    @property
    def order(self) -> Order: ...

    def pieces(self, region: Region, most: int) -> list[Region]:
        """Positions in a block's `region` to write at a time."""

    def write(self, block: int, pieces: Iterable[tuple[Region, Any]]) -> None:
        """Writes one block, from the start: after a worker's death it is written again."""
