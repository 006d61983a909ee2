"""One BLAS thread for the client's small algebra between the passes.

NumPy and SciPy each bring their own threads, which spin against each other for longer than a pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from mgdense.backends.cpu.products import blas_threads


class OneThread(ExitStack):
    def __enter__(self) -> Self:
        self.enter_context(blas_threads(1))
        return self

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a pass, which may run in this process and need the threads."""
        self.close()
        yield
        self.__enter__()
