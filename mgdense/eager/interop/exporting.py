"""Exports an array's values to other libraries."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from mgdense.backends import factory
from mgdense.backends.machine.detect import detect_gpus
from mgdense.errors import DeviceError
from mgdense.evaluation import evaluator
from mgdense.expr.nodes import Node
from mgdense.layout import whole
from mgdense.runtime.base import Runtime
from mgdense.runtime.embedded import Embedded

if TYPE_CHECKING:
    from mgdense.runtime.interop.collection import Collection

_DLPACK_CUDA = 2
_TOKENS: WeakKeyDictionary[Node, str] = WeakKeyDictionary()


def token(node: Node) -> str:
    """The token by which Dask identifies these values."""
    return _TOKENS.setdefault(node, uuid.uuid4().hex)


def to_dask(runtime: Runtime, node: Node) -> Any:
    from mgdense.runtime.interop.dask_arrays import as_dask_array

    blocks = evaluator.blocks(runtime, node)
    if isinstance(runtime, Embedded):
        blocks = [runtime.backend.exported(held.block) for held in blocks]
    else:
        blocks = runtime.futures(blocks)
    on_gpu = dlpack_device(runtime) is not None
    meta = factory.cuda_exports().meta(_gpu(runtime), node.ndim, node.dtype) if on_gpu else None
    return as_dask_array(runtime.client, blocks, node.layout, node.dtype, meta)


def to_cupy(runtime: Runtime, node: Node) -> Any:
    layout = node.layout
    if isinstance(runtime, Embedded) and runtime.device == "cuda":
        blocks = enumerate(evaluator.blocks(runtime, node))
        parts = [(layout.region(index), held.block) for index, held in blocks]
    elif problem := detect_gpus().problem:
        raise DeviceError(f"to_cupy needs a GPU in this process: {problem}. compute() gives NumPy")
    else:
        parts = [(whole(node.shape), evaluator.compute(runtime, [node])[0])]
    return factory.cuda_exports().joined(_gpu(runtime), parts, node.shape, layout.order)


def to_gpu_capsule(runtime: Runtime, node: Node, options: dict[str, Any]) -> Any:
    array = to_cupy(runtime, node)
    return factory.cuda_exports().capsule(array, options)


def _gpu(runtime: Runtime) -> int:
    """Where exports go: an embedded context's own GPU, or else this thread's current one."""
    if isinstance(runtime, Embedded) and runtime.device == "cuda":
        return int(cast(Any, runtime.backend).card.id)
    return int(factory.cuda_exports().current_gpu())


def dlpack_device(runtime: Runtime) -> tuple[int, int] | None:
    """This process's GPU, if it has one and the arrays are on GPUs."""
    if runtime.device != "cuda" or (runtime.client is not None and detect_gpus().problem):
        return None
    return _DLPACK_CUDA, _gpu(runtime)


def collection(runtime: Runtime, node: Node) -> Collection:
    from mgdense.runtime.interop.collection import Collection

    return Collection(
        runtime,
        node,
        token(node),
        lambda: evaluator.persist(runtime, node),
        lambda: evaluator.compute(runtime, [node])[0],
    )
