"""Bars for calls that run long, on a terminal or in a notebook."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from mgdense.errors import MgdenseError

DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.25


def step_counter(title: str, shown: bool, verbose: bool = False) -> Any:
    """A bar for a solver's steps, which appears once they have taken a while.

    With `verbose` it appears at once, on a terminal.
    """
    bar = import_module("tqdm.auto" if shown else "tqdm").tqdm  # the first is slow to import
    options = {"disable": None} if verbose else {"delay": DELAY_SECONDS, "disable": not shown}
    return bar(desc=title, unit=" steps", leave=False, **options)


@contextmanager
def step_count(title: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function to tell how many of a loop's steps are finished."""
    if not shown:
        yield lambda count: None
        return
    with step_counter(title, shown) as bar:
        bar.total = total
        yield lambda count: bar.disable or bar.update(count - bar.n)


def counted(spans: Sequence[range], title: str, unit: str, shown: bool) -> Iterator[range]:
    """The spans in turn, with a bar of their items once they have taken a while."""
    if not shown:
        yield from spans
        return
    from tqdm.auto import tqdm

    total = sum(map(len, spans))
    with tqdm(desc=title, total=total, unit=unit, leave=False, delay=DELAY_SECONDS) as bar:
        for span in spans:
            yield span
            bar.update(len(span))


@contextmanager
def tracked(labels: Iterable[str], count_left: Callable[[], int]) -> Iterator[None]:
    """Shows how many of these steps are done. A thread asks, so that one long step shows too."""
    over, counts = threading.Event(), Counter(labels)

    def show() -> None:
        if over.wait(DELAY_SECONDS):
            return
        from tqdm.auto import tqdm

        title = ", ".join(label for label, _ in counts.most_common(3))
        style = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} steps [{elapsed}<{remaining}]"
        with tqdm(desc=title, total=counts.total(), bar_format=style, leave=False) as bar:
            if bar.disable:  # by TQDM_DISABLE
                return
            bar.start_t -= DELAY_SECONDS
            while not over.is_set():
                with suppress(OSError, MgdenseError):  # the call itself reports a failed cluster
                    bar.n = max(bar.total - count_left(), 0)
                bar.refresh()
                over.wait(_REFRESH_SECONDS)

    (thread := threading.Thread(target=show, name="mgdense-progress", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join(DELAY_SECONDS)  # its question may wait for a worker that has frozen
