"""Exports an array to Dask, to CuPy, and through DLPack."""

from __future__ import annotations

import uuid
import weakref
from typing import TYPE_CHECKING, Any, NoReturn, cast

from mgdense import callers
from mgdense.arrays.handle import Handle
from mgdense.backends import factory
from mgdense.backends.machine.detect import detect_gpus
from mgdense.errors import DeviceError
from mgdense.evaluation import evaluator
from mgdense.expr.nodes import Node
from mgdense.layout import whole
from mgdense.ops.interop import dlpack
from mgdense.runtime.base import Runtime
from mgdense.runtime.embedded import Embedded

if TYPE_CHECKING:
    from mgdense.runtime.interop.collection import Collection

_DLPACK_CPU, _DLPACK_CUDA = (1, 0), 2
_TOKENS: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


class Exports(Handle):
    _as_collection: tuple[Node, weakref.ref[Collection]] | None = None

    def to_dask(self) -> Any:
        """A `dask.array` with a chunk for each block. It evaluates, and moves nothing.

        On a cluster the chunks stay on the workers, so it is for that cluster's client to compute.

        >>> ctx.ones((4, 2), parts=2).to_dask().chunks
        ((2, 2), (2,))
        """
        from mgdense.runtime.interop.dask_arrays import as_dask_array

        runtime, node = self._runtime, self._node
        blocks = evaluator.blocks(runtime, node)
        if isinstance(runtime, Embedded):
            blocks = [runtime.backend.exported(held.block) for held in blocks]
        else:
            blocks = runtime.futures(blocks)
        on_gpu = self.__dlpack_device__() != _DLPACK_CPU
        meta = factory.cuda_exports().meta(_gpu(runtime), node.ndim, node.dtype) if on_gpu else None
        return as_dask_array(runtime.client, blocks, node.layout, node.dtype, meta)

    @property
    def chunks(self) -> NoReturn:
        """Dask asks for this, and finds none. Arrays have `parts`."""
        # `da.from_array` calls no hook, and Dask's other functions read the same attributes.
        if callers.asker() == "dask.array.core.from_array":
            raise TypeError(
                "dask.array cannot wrap an mgdense Array, whose blocks belong to its context; "
                "use X.to_dask(), or X.compute() for NumPy"
            )
        raise AttributeError("an Array has no chunks; X.parts gives its blocks' sizes")

    def to_cupy(self) -> Any:
        """A CuPy array on this process's GPU. It is a finished copy, and outlives the context.

        >>> torch.from_dlpack(X.to_cupy())  # doctest: +SKIP
        """
        runtime, node = self._runtime, self._node
        if isinstance(runtime, Embedded) and runtime.device == "cuda":
            blocks = enumerate(evaluator.blocks(runtime, node))
            parts = [(node.layout.region(index), held.block) for index, held in blocks]
        elif why := detect_gpus().problem:
            raise DeviceError(f"to_cupy needs a GPU in this process: {why}. compute() gives NumPy")
        else:
            parts = [(whole(node.shape), evaluator.compute(runtime, [node])[0])]
        return factory.cuda_exports().joined(_gpu(runtime), parts, node.shape, node.layout.order)

    def __dlpack_device__(self) -> tuple[int, int]:
        runtime = self._runtime
        if runtime.device != "cuda" or (runtime.client is not None and detect_gpus().problem):
            return _DLPACK_CPU
        return _DLPACK_CUDA, _gpu(runtime)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("an mgdense array is exported as a copy; leave copy=False out")
        if tuple(options.get("dl_device") or self.__dlpack_device__()) == _DLPACK_CPU:
            values = evaluator.compute(self._runtime, [self._node])[0]
            return dlpack.capsule(values, {**options, "stream": None})
        array = self.to_cupy()  # first, since it explains a missing GPU
        return factory.cuda_exports().capsule(array, options)

    def _collection(self, node: Node | None = None) -> Collection:
        """Our Dask collection. It is reused while a graph holds it, so blocks are made once."""
        from mgdense.runtime.interop.collection import Collection

        runtime, node, known = self._runtime, node or self._node, self._as_collection
        if (collection := known[1]() if known and known[0] is node else None) is None:
            collection = Collection(
                runtime,
                node,
                _token(node),
                lambda: evaluator.persist(runtime, node),
                lambda: evaluator.compute(runtime, [node])[0],
            )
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
        return _token(self._node)

    def __dask_postcompute__(self) -> Any:
        return self._collection().postcompute()

    def __dask_postpersist__(self) -> Any:
        collection, empty = self._collection(), self._like(self._node)
        return lambda *_, **__: empty._like(collection.persisted()), ()

    __dask_optimize__ = None

    @property
    def __dask_scheduler__(self) -> Any:
        return self._collection().scheduler


def _token(node: Node) -> str:
    return _TOKENS.setdefault(node, uuid.uuid4().hex)


def _gpu(runtime: Runtime) -> int:
    """Where exports go: an embedded context's own GPU, or else this thread's current one."""
    if isinstance(runtime, Embedded) and runtime.device == "cuda":
        return int(cast(Any, runtime.backend).card.id)
    return int(factory.cuda_exports().current_gpu())
