"""What the evaluator remembers about a context's nodes, for as long as each node lives."""

from __future__ import annotations

from collections import deque
from typing import Any
from weakref import WeakKeyDictionary, ref

from mgdense.expr.nodes import Node
from mgdense.runtime.base import Runtime


class Cache:
    def __init__(self) -> None:
        self.values: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()
        """A leaf with the values of each evaluated node on the client, and of some vectors."""
        self.evaluations: WeakKeyDictionary[Node, int] = WeakKeyDictionary()
        """How often each vector that could be stored has been computed."""
        self.copies: WeakKeyDictionary[Node, dict[int, Any]] = WeakKeyDictionary()
        """Handles to the copies of a large replicated array, by worker."""
        self.unreviewed: deque[ref[Node]] = deque()
        """The checkpoints that were made or read since the last call ended."""


_CACHES: WeakKeyDictionary[Runtime, Cache] = WeakKeyDictionary()


def cache_of(runtime: Runtime) -> Cache:
    return _CACHES.get(runtime) or _CACHES.setdefault(runtime, Cache())
