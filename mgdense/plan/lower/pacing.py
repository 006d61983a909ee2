"""Bounds the panels in flight to each worker.

Dask starts every restricted task as soon as it can, so the bound has to be in the graph: a new
panel waits for a token from the step that used up an earlier one.
"""

from __future__ import annotations

from collections import defaultdict, deque

from mgdense.layout import power_at_most
from mgdense.plan.steps import Limits, Value

PANELS_IN_FLIGHT = 3


def panel_room(memory: int) -> int:
    """The largest panel for a GPU with this much memory.

    A worker may hold three panels coming in, three going out, one being assembled and one of
    scratch. Those eight must fit in three sixteenths of it.
    """
    return max(power_at_most(memory // 16), 1 << 20) * 3 // 8


class Pacer:
    def __init__(self, limits: Limits) -> None:
        self._room = PANELS_IN_FLIGHT * limits.panel_bytes
        self._n_workers = limits.n_workers
        self._in_flight: defaultdict[int, deque[tuple[int, Value]]] = defaultdict(deque)
        self._waits: defaultdict[int, list[Value]] = defaultdict(list)

    def admit(self, slot: int, nbytes: int) -> list[Value]:
        """The values that must be made before a panel is sent to `slot`."""
        if self._n_workers == 1:  # steps then run depth first, one panel at a time
            return []
        in_flight, finished = self._in_flight[slot % self._n_workers], []
        while in_flight and nbytes + sum(size for size, _ in in_flight) > self._room:
            finished.append(in_flight.popleft()[1])
        if finished:
            self._waits[slot % self._n_workers] = finished
        return self._waits[slot % self._n_workers]

    def last_user(self, slot: int) -> list[Value]:
        """The last value that is made from a panel on this slot's worker."""
        in_flight = self._in_flight[slot % self._n_workers]
        return [in_flight[-1][1]] if in_flight and self._n_workers > 1 else []

    def used_by(self, user: Value, slot: int, nbytes: int) -> None:
        """Notes the value whose making frees the panel just admitted."""
        self._in_flight[slot % self._n_workers].append((nbytes, user))
