"""Brings a user's array into a context."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from mgdense.evaluation import evaluator, user_functions
from mgdense.expr import rounding
from mgdense.expr.dtypes import FLOAT64, HALVES, DType, held
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Blocks, Stored
from mgdense.layout import Layout, as_index
from mgdense.ops import creation, views
from mgdense.ops.elementwise import cast
from mgdense.ops.interop import dlpack, frames
from mgdense.primitives.sources import Adopt
from mgdense.runtime.base import Runtime
from mgdense.runtime.embedded import Embedded

_DASK = "the Dask array"
_MOST_KEPT_CHUNKS = 64
_DLPACK_CUDA = (2, 13)  # device and managed memory


def _on_gpu(values: Any) -> bool:
    return hasattr(values, "__cuda_array_interface__") or (
        hasattr(values, "__dlpack_device__") and values.__dlpack_device__()[0] in _DLPACK_CUDA
    )


def readable(runtime: Runtime, values: Any, dtype: DType | None) -> Any:
    """`values` as a NumPy or Dask array or, where it can stay on the GPU, as a CuPy array.

    `dtype` is the type that the user asked for.
    """
    may_round = rounding.accepts_rounding(dtype)
    if hasattr(values, "__dask_graph__"):
        from mgdense.runtime.interop.dask_arrays import sized

        return sized(_as_dask_array(values, dtype), runtime.client)
    if _on_gpu(values):
        if isinstance(runtime, Embedded) and runtime.device == "cuda":
            return runtime.backend.imported(values, dtype)
        if hasattr(values, "get"):
            return values.get(order="A")
        return dlpack.to_numpy(values, device="cpu")
    if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
        return dlpack.to_numpy(values)
    return creation.host_array(values, may_round)


def _as_dask_array(values: Any, dtype: DType | None) -> Any:
    """A Dask frame of pandas partitions, each converted as a pandas frame is."""
    from mgdense.runtime.dask_internals.graphs import meta_of

    meta = meta_of(values)
    if not hasattr(meta, "isna") or hasattr(meta, "to_cupy"):
        return values
    common = frames.pandas_type(meta, may_round := rounding.accepts_rounding(dtype))
    if common.kind != "f" and frames.is_nullable(meta) and (dtype is None or may_round):
        common = FLOAT64  # whether it has a null is not known yet
    convert = partial(frames.from_pandas, may_round=may_round, common=common)
    return values.map_partitions(convert, meta=convert(meta), enforce_metadata=False)


def imported(
    runtime: Runtime, array: Any, dtype: DType, layout: Layout, columns: rounding.Names
) -> Node:
    """A copy of what `readable` gave, in `layout`. No value may lie beyond the range of `dtype`."""
    if hasattr(array, "__dask_graph__"):
        return _from_dask(runtime, array, dtype, layout)
    if not isinstance(array, np.ndarray):
        assert isinstance(runtime, Embedded)
        source = Node(Layout(array.shape), array.dtype, Stored((), Blocks([runtime.hold(array)])))
        copied = cast(views.copy(source), held(dtype))
        return evaluator.persist(runtime, views.relayout(copied, layout))
    array = rounding.converted(array, dtype, creation.GIVEN, columns, asked=True)
    node = views.relayout(creation.local(array).tuned(runtime.tuning), layout)
    if node.placement is ON_CLIENT or (layout.axis is None and not isinstance(runtime, Embedded)):
        return creation.local(np.array(array, order=layout.order), layout.order)
    return evaluator.persist(runtime, node)


def own_parts(array: Any, partition: str) -> tuple[int, ...] | None:
    """A Dask array's chunks along the partitioned axis, if they are few enough to be blocks."""
    if not hasattr(array, "__dask_graph__") or not array.ndim or partition == "replicated":
        return None
    chunks: tuple[int, ...] = array.chunks[-1 if partition == "cols" else 0]
    return chunks if len(chunks) <= _MOST_KEPT_CHUNKS and len(chunks) == array.npartitions else None


def _from_dask(runtime: Runtime, array: Any, dtype: DType, layout: Layout) -> Node:
    from mgdense.runtime.dask_internals.graphs import meta_of
    from mgdense.runtime.interop.dask_arrays import parts_of

    rounding.check_whole(array.dtype, dtype, _DASK)
    if rounding.can_fail(array.dtype, dtype, asked=True) or np.ma.isMaskedArray(meta_of(array)):
        array = array.map_blocks(_checked_chunk, dtype, meta=meta_of(array))
    regions = [layout.region(index) for index in range(layout.n_blocks)]
    parts = parts_of(array, regions, runtime.client)
    if isinstance(runtime, Embedded):
        parts = [runtime.hold(part) for part in parts]
    node = Node(layout, held(dtype), Adopt((), tuple(parts)))
    return evaluator.persist(runtime, user_functions.with_checksums(runtime, node, array))


def _checked_chunk(chunk: Any, dtype: DType) -> Any:
    if np.ma.isMaskedArray(chunk):
        chunk = frames.unmasked(chunk, may_round=True)  # and so fits only a real type
    rounding.check_fits(chunk, dtype, _DASK)
    return chunk


def borrowed(runtime: Runtime, values: Any, array: Any, dtype: DType, layout: Layout) -> Node:
    """Blocks that are views of `array`, which `readable` gave for `values`."""
    on_gpu, obstacle = not isinstance(array, np.ndarray), None
    if not isinstance(runtime, Embedded):
        obstacle = "a cluster's workers cannot share this process's memory"
    elif not any(hasattr(values, name) for name in ("__dlpack__", "__cuda_array_interface__")):
        obstacle = f"a {type(values).__name__} has no memory to lend"
    elif on_gpu != (runtime.device == "cuda") or on_gpu != _on_gpu(values):
        obstacle = f"the array is not in {runtime.device} memory"
    elif array.dtype != dtype or array.itemsize != getattr(values, "itemsize", array.itemsize):
        obstacle = (
            f"its {getattr(values, 'dtype', array.dtype)} values must be converted to {dtype}"
        )
        if array.dtype in HALVES and array.dtype != dtype:
            obstacle += f", unless you pass dtype={array.dtype.name!r}"
    elif array.ndim == 2 and min(array.shape) > 1 and creation.order_of(array) != layout.order:
        obstacle = f"it is not in order {layout.order!r}"
    elif any(stride % dtype.itemsize for stride in array.strides):
        obstacle = f"its strides {array.strides} are not whole elements"
    if obstacle:
        raise ValueError(f"copy=False cannot borrow this array: {obstacle}; leave copy= out")
    assert isinstance(runtime, Embedded)
    blocks = (array[as_index(layout.region(index))] for index in range(layout.n_blocks))
    return Node(layout, dtype, Stored((), Blocks(map(runtime.hold, blocks)), borrowed=True))
