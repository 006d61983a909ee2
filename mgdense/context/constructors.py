"""The methods of `Context` that make an Array from values or from a rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from mgdense.arrays.array import Array
from mgdense.eager.interop import importing
from mgdense.errors import ContextError, ShapeError
from mgdense.expr import rounding
from mgdense.expr.dtypes import HALVES, INT64, DType, held, widened
from mgdense.layout import Layout, Order, Partition, Parts, checked_layout, checked_shape
from mgdense.ops import creation, views
from mgdense.ops.interop import frames
from mgdense.ops.shapes import ranges
from mgdense.runtime.base import Runtime

ShapeLike = int | Sequence[int]


class Constructors:
    _runtime: Runtime

    def asarray(
        self,
        a: Any,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order | None = None,
        parts: Parts | None = None,
        copy: bool | None = True,
    ) -> Array:
        """Copies an array or a frame of another library, or nested lists, to the workers.

        It takes whatever has NumPy's, Arrow's or DLPack's protocol, and Dask's arrays and frames.
        Column names are kept, and a null or a masked cell becomes NaN. Half precision becomes
        float32, unless `dtype` names it. An integer is rounded only if `dtype` is a real type, and
        a value beyond the range of `dtype` is an error. An Array is converted as by `astype`.

        It keeps `a`'s storage order unless `order` is given. With `copy=False`, an embedded context
        borrows `a`'s memory, which must then stay unchanged; if it cannot, that is an error.

        `partition` is "rows", "cols" or "replicated". `parts` is the number of blocks, or their
        sizes. `order` is "C" or "F". The copy is made at the call, and on a cluster it passes
        through the client, unless `a` is Dask's.

        >>> X = ctx.asarray([[1, 2], [3, 4], [5, 6]], dtype="float32", parts=2)
        >>> X.shape, X.parts
        ((3, 2), (2, 1))
        """
        asked = None if dtype is None else np.dtype(dtype)
        found = frames.labelled(a, rounding.accepts_rounding(asked))
        values, names = found.values, found.names
        if isinstance(values, Array):
            given: Array = values if names is None else values.with_columns(names)
            if given._runtime is not self._runtime:
                raise ContextError("the array belongs to another context; pass X.compute()")
            same = given if copy is False else given.copy()
            same = same.astype(given.dtype if dtype is None else dtype)
            if parts is None and partition == given.partition != "replicated":
                parts = given.parts
            layout = self._layout(given.shape, same.dtype, partition, order or given.order, parts)
            return same._like(views.relayout(same._operand(), layout))
        self._runtime.check_open()
        array = importing.readable(self._runtime, values, asked)
        if dtype is None or array.dtype.kind != "f":
            widened(array.dtype)
        wanted = widened(array.dtype) if dtype is None else held(dtype)
        parts = importing.own_parts(array, partition) if parts is None else parts
        layout = self._layout(
            array.shape, wanted, partition, order or creation.order_of(array), parts
        )
        if copy is False:
            node = importing.borrowed(self._runtime, a, array, wanted, layout)
        else:
            final = wanted if asked is None else asked
            node = importing.imported(self._runtime, array, final, layout, names)
        return Array(self._runtime, node, names)

    def full(
        self,
        shape: ShapeLike,
        value: Any,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """One value everywhere. Lazy: it takes no memory until it is persisted.

        `shape` has at most two sizes, and `dtype` defaults to that of `value`. `partition`, `order`
        and `parts` say how it is cut into blocks, as in `asarray`.

        >>> ctx.full((2, 2), 7).compute().tolist()
        [[7, 7], [7, 7]]
        """
        if np.ndim(value):
            raise ShapeError(f"full takes one value, got shape {np.shape(value)}; use asarray")
        asked = None if dtype is None else np.dtype(dtype)
        given = creation.host_array(value, rounding.accepts_rounding(asked))
        own = widened(given.dtype)
        fill = rounding.converted(given, own if asked is None else asked, "the value", asked=True)
        layout = self._layout(shape, fill.dtype, partition, order, parts)
        return Array(self._runtime, creation.constant(fill[()], fill.dtype, layout))

    def zeros(
        self,
        shape: ShapeLike,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """`full(shape, 0.0)`, with the same options. Lazy: it takes no memory until persisted.

        >>> ctx.zeros(3).compute().tolist()
        [0.0, 0.0, 0.0]
        """
        return self.full(shape, 0.0, dtype=dtype, partition=partition, order=order, parts=parts)

    def ones(
        self,
        shape: ShapeLike,
        *,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """`full(shape, 1.0)`, with the same options. Lazy: it takes no memory until persisted.

        >>> ctx.ones((1, 2), dtype=int).compute().tolist()
        [[1, 1]]
        """
        return self.full(shape, 1.0, dtype=dtype, partition=partition, order=order, parts=parts)

    def arange(
        self,
        start: Any = None,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        *,
        partition: Partition = "rows",
        parts: Parts | None = None,
    ) -> Array:
        """As `np.arange`. Lazy: each value is made where it is read.

        The values go from `start` by `step`, and end before `stop`. `partition` and `parts` are as
        in `asarray`.

        >>> ctx.arange(2, 10, 3).compute().tolist()
        [2, 5, 8]
        """
        start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
        start, stop, step = map(ranges.number, (start, stop, step))
        length = ranges.arange_length(start, stop, step)
        own = np.result_type(np.int64, start, stop, step)
        wanted = held(own if dtype is None else dtype)
        layout = self._layout(length, wanted, partition, "C", parts)
        values = ranges.arange(start, step, own if dtype is None else np.dtype(dtype), layout)
        return Array(self._runtime, values)

    def permutation(
        self, n: int, *, seed: int, partition: Partition = "rows", parts: Parts | None = None
    ) -> Array:
        """The integers below `n` in a random order, which depends on `n` and the seed alone.

        Lazy: each value is made where it is read.

        `partition` and `parts` are as in `asarray`.

        >>> sorted(ctx.permutation(4, seed=0).compute().tolist())
        [0, 1, 2, 3]
        """
        if not hasattr(n, "__index__") or np.ndim(n):
            raise TypeError(f"permutation takes a count, got {n!r}; mg.shuffle reorders an array")
        layout = self._layout(n, INT64, partition, "C", parts)
        return Array(self._runtime, creation.permutation(layout, seed))

    def eye(
        self,
        N: int,
        M: int | None = None,
        k: int = 0,
        dtype: DTypeLike | None = None,
        *,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """As `np.eye`. Lazy: it takes no memory until it is persisted.

        It has `N` rows and `M` columns, with ones on the diagonal that is `k` above the main one.
        `partition`, `order` and `parts` say how it is cut into blocks, as in `asarray`.

        >>> ctx.eye(2, 3, k=1, dtype=int).compute().tolist()
        [[0, 1, 0], [0, 0, 1]]
        """
        wanted = held(np.float64 if dtype is None else dtype)
        layout = self._layout((N, N if M is None else M), wanted, partition, order, parts)
        return Array(self._runtime, ranges.eye(k, wanted, layout))

    def random(
        self,
        shape: ShapeLike,
        *,
        seed: int,
        dist: Literal["normal", "uniform"] = "normal",
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order = "C",
        parts: Parts | None = None,
    ) -> Array:
        """Standard normal values, or uniform ones in [0, 1), lazily.

        Each depends on the seed and its position alone, not on the layout.

        `dist` is "normal" or "uniform", and `dtype` a real type, float64 by default. `partition`,
        `order` and `parts` say how it is cut into blocks, as in `asarray`. The values are made
        again at each use, until `persist()`.

        >>> A, B = (ctx.random((100, 3), seed=1, parts=n) for n in (1, 4))
        >>> bool((A == B).all())
        True
        """
        wanted = held(np.float64 if dtype is None else dtype)
        layout = self._layout(shape, wanted, partition, order, parts)
        values = Array(self._runtime, creation.random(layout, widened(wanted), seed, dist))
        if dist == "uniform" and wanted in HALVES:  # which would round the largest up to 1
            values = values.clip(max=1 - float(ml_dtypes.finfo(wanted).epsneg))
        return values.astype(wanted, copy=False)

    def _layout(
        self,
        shape: ShapeLike,
        dtype: DType,
        partition: Partition,
        order: Order,
        parts: Parts | None,
        of_file: bool = False,
    ) -> Layout:
        self._runtime.check_open()
        sizes = checked_shape(shape)
        if parts is None and partition != "replicated":
            self._runtime.spread()
        default = self._runtime.file_parts if of_file else self._runtime.default_parts
        count = default(math.prod(sizes) * dtype.itemsize)
        return checked_layout(sizes, partition, parts, order, count)
