"""Standard output and error that survive when their reader exits, as in `mgdense ... | head`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any


class _Stream:
    """Once its reader has gone, what is written is dropped, and the command runs to its end."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = stream, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._failures():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._failures():
            self._stream.flush()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # What stays in the buffer would fail again at exit, and change the status.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, ConnectionError) and self._name != "standard error":
                raise OSError(error.errno, error.strerror, self._name) from None


@contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    # A stream that was closed before the start is None.
    out: Any = sys.stdout and _Stream(sys.stdout, "standard output")
    errors: Any = sys.stderr and _Stream(sys.stderr, "standard error")
    try:
        with redirect_stdout(out), redirect_stderr(errors):
            yield
    finally:
        for stream in filter(None, (out, errors)):
            with suppress(OSError):
                stream.flush()
