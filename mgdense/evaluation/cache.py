"""What the evaluator remembers about a context's nodes, for as long as each node lives."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

from mgdense.expr.nodes import Node
from mgdense.runtime.base import Runtime

Item = TypeVar("Item")


class Cache:
    """Most tables are keyed by weak references, since a `WeakKeyDictionary` is slower."""

    def __init__(self) -> None:
        self.values: dict[ref[Node], Node] = {}
        """A leaf with the values of each evaluated node on the client, and of some others."""
        self.evaluations: dict[ref[Node], int] = {}
        """How often each vector that could be stored has been computed."""
        self.chains: dict[ref[Node], int] = {}
        """How many calls have read each long expression."""
        self.copies: dict[ref[Node], dict[int, Any]] = {}
        """Handles to the copies of a large replicated array, by worker."""
        self.heavy_nodes: WeakKeyDictionary[Node, ref[Node] | None] = WeakKeyDictionary()
        """The heavy nodes behind checkpoints. One that is read again gets its own checkpoint."""
        self.to_review: deque[ref[Node]] = deque()
        """The checkpoints that were made or read since the last call ended."""


def put(table: dict[ref[Node], Item], node: Node, item: Item) -> None:
    table[ref(node, table.pop)] = item


_CACHES: WeakKeyDictionary[Runtime, Cache] = WeakKeyDictionary()


def cache_of(runtime: Runtime) -> Cache:
    return _CACHES.get(runtime) or _CACHES.setdefault(runtime, Cache())
