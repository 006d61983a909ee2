"""Times a command's steps, and shows them on a terminal."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


class Steps(dict[str, float]):
    """The seconds spent under each name."""

    def __init__(self, expected: int) -> None:
        super().__init__()
        self.expected, self._done = expected, 0

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        start, total = time.perf_counter(), max(self.expected, self._done + 1)
        style = "{desc:<18} |{bar:30}| {n}/{total}"
        with tqdm(
            desc=name, total=total, initial=self._done, bar_format=style, leave=False, disable=None
        ):
            yield
        self[name], self._done = self.get(name, 0) + time.perf_counter() - start, self._done + 1
