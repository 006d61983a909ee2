"""An array as the graph that `dask.compute` and `dask.persist` ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from dask import get as get_sync
from dask.task_spec import DataNode, Task

from mgdense.backends.base import as_numpy
from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Stored
from mgdense.runtime.base import Runtime
from mgdense.runtime.dask_internals import graphs


class Collection(Mapping[Any, Any]):
    """Dask looks at a graph just to recognise a collection, so nothing runs until it is read."""

    scheduler = staticmethod(get_sync)

    def __init__(
        self,
        runtime: Runtime,
        node: Node,
        token: str,
        persist: Callable[[], Node],
        compute: Callable[[], HostArray],
    ) -> None:
        client, self._futures = runtime.client, runtime.futures
        self.persisted, self._compute, self._axis = cache(persist), compute, node.layout.axis
        # Only the scheduler that holds the blocks can be given their keys.
        ours = client is not None and graphs.default_scheduler() is client
        self._by_block = ours and node.placement is not ON_CLIENT
        self._embedded = client is None
        count = node.layout.n_blocks if self._by_block else 1
        self._keys = [(f"mgdense-{self._by_block:d}{token}", index) for index in range(count)]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __getitem__(self, key: Any) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        if not self._by_block:
            return DataNode(key, _Pending(self._compute) if self._embedded else self._compute())
        op = self.persisted().op
        assert isinstance(op, Stored)
        return Task(key, _same, *self._futures([op.blocks[key[1]]]))

    def copy(self) -> dict[Any, Any]:
        """Dask calls this before it sends a graph. Later, its client is locked against our work."""
        graph = _Graph(self)
        graph.origin = self
        return graph

    def postcompute(self) -> Any:
        return _joined, (self._axis,)


class _Graph(dict[Any, Any]):
    origin: Collection

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _Pending:
    """Values that are computed only if they are asked for, or have to leave this process."""

    def __init__(self, compute: Callable[[], HostArray]) -> None:
        self._compute = cache(compute)

    def __array__(self, dtype: Any = None, copy: Any = None) -> HostArray:
        return self._compute()

    def __reduce__(self) -> Any:
        return np.asarray, (self._compute(),)


def _same(block: Any) -> Any:
    return block


def _joined(blocks: Sequence[Any], axis: int | None) -> Any:
    arrays = [as_numpy(block) for block in blocks]
    return np.concatenate(arrays, axis) if arrays[1:] else arrays[0][()]
