"""Exports an array to Dask, to CuPy, and through DLPack."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NoReturn

from mgdense.arrays.handle import Handle
from mgdense.eager.interop import exporting
from mgdense.evaluation import evaluator
from mgdense.ops.interop import dlpack

if TYPE_CHECKING:
    from mgdense.expr.nodes import Node
    from mgdense.runtime.interop.collection import Collection

_DLPACK_CPU = (1, 0)


class Exports(Handle):
    _as_collection: tuple[Node, weakref.ref[Collection]] | None = None

    def to_dask(self) -> Any:
        """A `dask.array` with a chunk for each block. It evaluates, and moves nothing.

        On a cluster the chunks stay on the workers, so it is for that cluster's client to compute.

        >>> ctx.ones((4, 2), parts=2).to_dask().chunks
        ((2, 2), (2,))
        """
        return exporting.to_dask(self._runtime, self._node)

    @property
    def chunks(self) -> NoReturn:
        """Dask asks for this, and finds none. Arrays have `parts`."""
        raise AttributeError("an Array has no chunks; X.parts gives its blocks' sizes")

    @property
    def _meta(self) -> NoReturn:
        """`da.from_array` reads this of any Dask collection that it is about to wrap."""
        raise TypeError(
            "dask.array cannot wrap an mgdense Array, whose blocks belong to its context; "
            "use X.to_dask(), or X.compute() for NumPy"
        )

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "_meta"]  # debuggers read each one

    def to_cupy(self) -> Any:
        """A CuPy array on this process's GPU. It is a finished copy, and outlives the context.

        >>> torch.from_dlpack(X.to_cupy())  # doctest: +SKIP
        """
        return exporting.to_cupy(self._runtime, self._node)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.dlpack_device(self._runtime) or _DLPACK_CPU

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("an mgdense array is exported as a copy; leave copy=False out")
        if tuple(options.get("dl_device") or self.__dlpack_device__()) == _DLPACK_CPU:
            values = evaluator.compute(self._runtime, [self._node])[0]
            return dlpack.capsule(values, {**options, "stream": None})
        return exporting.to_gpu_capsule(self._runtime, self._node, options)

    def _collection(self, node: Node | None = None) -> Collection:
        """Our Dask collection. It is reused while a graph holds it, so blocks are made once."""
        node, known = node or self._node, self._as_collection
        if (collection := known[1]() if known and known[0] is node else None) is None:
            collection = exporting.collection(self._runtime, node)
            self._as_collection = node, weakref.ref(collection)
        return collection

    def __dask_graph__(self) -> Any:
        # xarray calls this only to test our type, so it must not raise for a lost update.
        return self._collection(self._unchecked())

    @property
    def dask(self) -> Any:
        """The graph, for Dask's own use."""
        return self._collection()

    def __dask_keys__(self) -> list[Any]:
        return list(self._collection())

    def __dask_tokenize__(self) -> str:
        return exporting.token(self._node)

    def __dask_postcompute__(self) -> Any:
        return self._collection().postcompute()

    def __dask_postpersist__(self) -> Any:
        collection, empty = self._collection(), self._like(self._node)
        return lambda *_, **__: empty._like(collection.persisted()), ()

    __dask_optimize__ = None

    @property
    def __dask_scheduler__(self) -> Any:
        return self._collection().scheduler
