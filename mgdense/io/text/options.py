"""The options that say how a text table is written."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass

from mgdense.errors import InvalidDataError
from mgdense.io.text.cells import ALIKE

_DELIMITER = re.compile(r'[^\w".+\-\r\n\x80-\U0010ffff]')


@dataclass(frozen=True)
class Options:
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    empty_rows: str | None = None
    thousands: str | None = None
    totals: str | None = None

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    def __post_init__(self) -> None:
        allowed = {
            "decimal": (".", ","),
            "empty_rows": ("skip", "nan"),
            "totals": ("skip", "keep"),
            "thousands": (*ALIKE,),
        }
        for name, values in allowed.items():
            if (given := getattr(self, name)) not in (None, *values):
                raise InvalidDataError(f"{name} must be one of {values}, got {given!r}")
        if self.thousands is not None and self.thousands == self.decimal:
            raise InvalidDataError(f"decimal and thousands must differ, got {self.decimal!r} twice")
        if not isinstance(self.header, bool | None):
            raise TypeError(f"header must be True or False, got {self.header!r}; see skip_rows")
        if (mark := self.delimiter) is not None and not _DELIMITER.fullmatch(mark):
            raise InvalidDataError(f"delimiter must be one character such as ';', got {mark!r}")
        if (lines := self.skip_rows) is not None and (not hasattr(lines, "__index__") or lines < 0):
            raise InvalidDataError(f"skip_rows must be a count of lines, got {lines!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidDataError(f"there is no encoding {self.encoding!r}") from None
