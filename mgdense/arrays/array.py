"""The `Array` class. Its methods pass expressions to `ops` and `eager`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal
from weakref import ref

import numpy as np
from numpy.typing import DTypeLike

from mgdense.arrays import aliasing, display
from mgdense.arrays.columns import checks, names
from mgdense.arrays.columns import indexing as by_name
from mgdense.arrays.columns.checks import ELEMENTWISE, PRODUCT
from mgdense.arrays.exports import Exports
from mgdense.arrays.handle import call, fetch, runtime_of
from mgdense.arrays.numpy_api.columns import RULES
from mgdense.arrays.operators import Operators
from mgdense.eager.indexing import indexing
from mgdense.errors import ShapeError
from mgdense.evaluation import evaluator, user_functions
from mgdense.expr.dtypes import HostArray, held
from mgdense.expr.formula import Precision
from mgdense.layout import Order, Partition, Parts, checked_layout
from mgdense.ops import conversion, elementwise, mapping, views
from mgdense.ops.algebra import products
from mgdense.ops.indexing import keys, updates
from mgdense.ops.reductions import AxisLike, reduction
from mgdense.ops.shapes import reshaping


def _method(function: Any) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    method.__name__, method.__doc__ = function.__name__, f"As `np.{function.__name__}`."
    return method


def _reduction(function: Any) -> Callable[..., Array]:
    name, rule = function.__name__, RULES[function]

    def method(self: Array, axis: AxisLike = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return self.__array_function__(function, (), (self, axis, *args), kwargs)
        if self._names or not (axis is None or type(axis) is int):
            return call(partial(reduction, name), self, axis, rule=rule)
        return Array(self._runtime, reduction(name, self._operand(), axis))  # the usual call

    method.__name__, method.__doc__ = name, f"As `np.{name}`: lazy, and one pass over the data."
    return method


class Array(Operators, Exports):
    """A lazy array of 0, 1 or 2 dimensions, in blocks on a context's workers.

    A `Context` makes them. Operations are checked at the call and run when a value is needed.
    """

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("an array of 0 dimensions has no len(); use float(x) for its value")
        return self.shape[0]

    def __repr__(self) -> str:
        parts = self.parts
        shown = f"({', '.join(map(str, parts[:6]))}, ...)" if len(parts) > 6 else parts
        blocks = "" if self.partition == "replicated" else f", parts={shown}"
        return (
            f"mgdense.Array(shape={self.shape}, dtype={self.dtype}, partition={self.partition!r}"
            f"{blocks}, order={self.order!r}, device={self._runtime.device!r})"
        )

    def __str__(self) -> str:
        return display.text(self._runtime, self._node)

    def _repr_html_(self) -> str:
        return display.html(self._runtime, self._node, self.columns)

    def explain(self) -> str:
        """The plan by which `persist()` would evaluate this, with its passes and bytes. It runs
        nothing.

        >>> "Passes: 1" in ctx.asarray(np.ones((4, 2))).sum().explain()
        True
        """
        return evaluator.explain(self._runtime, [self._node], "persist")

    def compute(self) -> Any:
        """Evaluates to a NumPy array, or to a NumPy scalar where there are no dimensions.

        All the values come to the client.

        >>> ctx.arange(3).compute()
        array([0, 1, 2])
        """
        return fetch([self])[0][()]

    def persist(self, where: Literal["auto", "gpu", "host"] = "auto") -> Array:
        """Evaluates, waits, and returns an array whose blocks stay on the workers.

        `where="auto"` keeps in pinned host memory what the GPUs cannot hold. "gpu" and "host"
        insist on that memory, and copy stored blocks that lie in the other. On the CPU, `where` has
        no effect. A large array that was updated, as by `+=`, reuses its own memory if it can.

        >>> X = ctx.random((1000, 8), seed=0).persist()
        >>> X.shape
        (1000, 8)
        """
        if not (isinstance(where, str) and where == "auto"):
            return self._like(evaluator.persist(self._runtime, self._node, where))
        if self._updated:
            self._update_in_place(self._updated())
        return self._like(*evaluator.keep(self._runtime, [self._node]))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("an mgdense array cannot become a NumPy array without a copy")
        return np.asarray(fetch([self])[0], dtype)

    def item(self) -> Any:
        """Evaluates the only element, to a Python value.

        >>> ctx.arange(4).sum().item()
        6
        """
        if self._own.size != 1:
            raise TypeError(
                f"only an array of one element is a scalar, got shape {self.shape}; "
                "reduce it first, as in X.sum()"
            )
        return fetch([self])[0].item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind != "i":
            raise TypeError(f"only an integer of 0 dimensions is an index, got {self!r}")
        return operator.index(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth of an array of shape {self.shape} is ambiguous; "
                "use .any() or .all(), and & or | in place of `and` or `or`"
            )
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __iter__(self) -> Iterator[Array]:
        # The rows get no `Place`, because no assignment follows `row *= 2` in a loop.
        rows = (self[index] for index in range(len(self)))
        return map(self._as_view, rows) if self.ndim == 2 else rows

    def __contains__(self, value: Any) -> bool:
        return bool(self.__eq__(value).any())

    def __reduce__(self) -> Any:
        raise TypeError(
            "an Array cannot be pickled or sent to another process; use X.compute() or "
            "mg.write(X, path), or threads, as in joblib.parallel_config(backend='threading')"
        )

    @property
    def T(self) -> Array:
        """The transpose. It moves nothing: rows become columns, and C order becomes F."""
        node = views.transpose(self._operand())
        named = names.after_transpose(self._names, node.ndim)
        return self._as_view(Array(self._runtime, node, named=named))

    # xarray gathers a result that lacks `real` or `imag`.
    @property
    def real(self) -> Array:
        """A new Array of the same values, since no type is complex. It costs nothing."""
        return self._as_view(self.copy())

    @property
    def imag(self) -> Array:
        """Lazy zeros of the same shape and type, since no type is complex."""
        return self._like(updates.fill(self._node, 0))

    def transpose(self, *axes: Any) -> Array:
        """The array with its axes in the order `axes`, by default reversed as in `T`.

        `axes` is one sequence or separate integers. It is lazy, and moves nothing.

        >>> ctx.ones((4, 2)).transpose(1, 0).shape
        (2, 4)
        """
        is_whole = len(axes) == 1 and (axes[0] is None or np.iterable(axes[0]))
        order = axes[0] if is_whole else axes or None
        result: Array = self.__array_function__(np.transpose, (), (self, order), {})
        return result

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The same elements in a `shape` of at most two dimensions, read in `order`, "C" or "F".

        It is lazy, and only elements that cross the edge of a block move. As of any slice, an
        update of the result is an error, unless `copy` is true.

        >>> ctx.arange(6).reshape(-1, 2).shape
        (3, 2)
        """
        result: Array = call(reshaping.reshape, self, shape[0] if len(shape) == 1 else shape, order)
        return result if copy else self._as_view(result)

    def ravel(self, order: str = "C") -> Array:
        """The elements as a vector, read in `order`, lazily. Later updates of this array do not
        show in it.

        >>> print(ctx.eye(2).ravel())
        [1. 0. 0. 1.]
        """
        return self._as_view(self.flatten(order))

    def flatten(self, order: str = "C") -> Array:
        """As `ravel`, but a copy, which may be updated.

        >>> print(ctx.eye(2).flatten())
        [1. 0. 0. 1.]
        """
        return call(reshaping.ravel, self, order)

    def take(
        self, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise"
    ) -> Array:
        """The rows or columns at `indices` along `axis`, as `np.take`. It is a lazy copy.

        With no `axis`, it takes from the flattened array. `mode` is "raise", "wrap" or "clip", for
        indices that are out of range. `out` must be None. Indices that are an Array are checked at
        the call, and stay on the workers.

        >>> print(ctx.arange(10, 15).take([4, 0]))
        [14 10]
        """
        result: Array = self.__array_function__(np.take, (), (self, indices, axis, out, mode), {})
        return result

    def __getitem__(self, key: Any) -> Array:
        named, waiting = self._names, self._unassigned
        is_basic = (index := self._index(key, named)).is_basic
        # A slice takes over the error, since xarray slices again before it assigns.
        is_deferred = waiting and is_basic and all(x.slice() is not None for x in waiting)
        node = self._own if is_deferred else self._operand()
        if named:
            index, named = by_name.select(self._runtime, node, named, index)
        node = indexing.getitem(self._runtime, node, index)
        result = Array(self._runtime, node, named=named)
        if is_deferred:
            result._unassigned = aliasing.overlapping(waiting, self, index.window)
        if is_basic and (node.ndim or any(x is ... for x in keys.entries(key))):
            self._as_view(result, aliasing.Place(ref(self), index.window))
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if (index := self._index(key, named := self._names)).is_basic:
            aliasing.close(self._owner._unassigned, self, index.window)
        runtime, values = self._runtime, self._unwrap(value)
        if keys.is_everything(key):
            named = self._names_after(value)
        elif named and (theirs := checks.names_or_index(value)):
            checks.check_names(by_name.select(runtime, self._own, named, index)[1], theirs)
        self._change("an assignment", lambda old: indexing.setitem(runtime, old, index, values))
        self._own_names = named

    def _index(self, key: Any, named: names.Names | None) -> keys.Index:
        positions = self._unwrap(by_name.as_positions(named, self._own.ndim, key))
        index = indexing.resolve(self._runtime, self._own, positions)
        if named and not index.is_basic:
            by_name.check_masks(self._own, named, index, key)
        return index

    def col_ref(self, j: int) -> Array:
        """Column `j` as a vector that shows later updates of this matrix, and whose own updates
        change it.

        It copies nothing.

        >>> X = ctx.zeros((1, 2))
        >>> X.col_ref(1).fill(7)
        >>> print(X)
        [[0. 7.]]
        """
        return self._column_view(operator.index(j), None)

    def col_slice(self, start: int, stop: int) -> Array:
        """Columns `start` to `stop` as a matrix that is tied to this one, as by `col_ref`.

        >>> X = ctx.zeros((1, 3))
        >>> X.col_slice(0, 2).fill(7)
        >>> print(X)
        [[7. 7. 0.]]
        """
        return self._column_view(operator.index(start), operator.index(stop))

    def ax(self, a: Any, x: Any) -> None:
        """Becomes the number `a` times the array `x`, lazily. Its shape, type and layout stay.

        >>> z = ctx.zeros(2)
        >>> z.ax(3, ctx.arange(2))
        >>> print(z)
        [0. 3.]
        """
        self._update("ax", self._scaled(a, x))

    def axpy(self, a: Any, x: Any, y: Any) -> None:
        """Becomes `a * x + y`, for a number `a`, lazily. Its shape, type and layout stay.

        >>> z = ctx.zeros(2)
        >>> z.axpy(3, ctx.arange(2), z + 1)
        >>> print(z)
        [1. 4.]
        """
        self._update("axpy", self._scaled(a, x) + y)

    def assign(self, f: Callable[..., Any], *xs: Any) -> None:
        """Becomes `f(*xs)`, lazily. `f` gets the operands as they are, and may get this array.

        >>> z = ctx.zeros(2)
        >>> z.assign(np.exp, z)
        >>> print(z)
        [1. 1.]
        """
        if not callable(f):
            raise TypeError(f"assign takes a function first, got {type(f).__name__}; see copy_from")
        if (value := f(*xs)) is None:
            raise TypeError("the function given to assign must return the new values, got None")
        self._update("assign", value)

    def fill(self, value: Any) -> None:
        """Becomes `value` everywhere, lazily, without reading the old values.

        >>> z = ctx.zeros(2)
        >>> z.fill(7)
        >>> print(z)
        [7. 7.]
        """
        number = self._unwrap(value)
        self._change("fill", lambda old: updates.fill(old, number))

    def copy_from(self, x: Any) -> None:
        """Takes the values of `x`, lazily. Its shape, type and layout stay.

        >>> z = ctx.zeros(2)
        >>> z.copy_from(np.array([1, 2]))
        >>> print(z)
        [1. 2.]
        """
        self._update("copy_from", x)

    def assign_gemm(
        self,
        A: Any,
        B: Any,
        *,
        alpha: Any = 1,
        beta: Any = 0,
        trans_a: bool = False,
        trans_b: bool = False,
        precision: Precision | None = None,
    ) -> None:
        """Becomes `alpha * A @ B + beta * self`, lazily. The rest is as for `mg.gemm`.

        >>> C = ctx.ones((1, 1))
        >>> C.assign_gemm(ctx.ones((1, 4)), ctx.ones((4, 1)), beta=1)
        >>> print(C)
        [[5.]]
        """
        args = A, B, trans_a, trans_b, self, alpha, beta, precision_of(precision, self)
        self._update("assign_gemm", call(products.gemm, *args, rule=PRODUCT))
        if A is self or B is self:
            self._own_names = None

    def assign_gemv(
        self, A: Any, x: Any, *, alpha: Any = 1, beta: Any = 0, trans: bool = False
    ) -> None:
        """Becomes `alpha * A @ x + beta * self`, lazily. The rest is as for `mg.gemv`.

        >>> z = ctx.zeros(2)
        >>> z.assign_gemv(ctx.ones((2, 4)), np.ones(4))
        >>> print(z)
        [4. 4.]
        """
        args = A, x, trans, False, self, alpha, beta, self._runtime.precision
        self._update("assign_gemv", call(products.gemm, *args, "gemv", rule=PRODUCT))

    def _scaled(self, a: Any, x: Any) -> Array:
        factor, values = self._unwrap((a, x))
        product = elementwise.ufunc("multiply", elementwise.scalar(factor, "the factor a"), values)
        return Array(self._runtime, product, named=names.of(x))

    def astype(
        self,
        dtype: DTypeLike,
        order: Literal["C", "F", "A", "K"] | None = "K",
        casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] | None = "unsafe",
        subok: bool = True,
        copy: bool | None = True,
    ) -> Array:
        """The values as `dtype`, converted as in NumPy, lazily and with no pass of its own.

        Integers narrower than int32 are then held in a wider type. The other arguments are NumPy's.

        >>> ctx.ones(3).astype("bfloat16").nbytes
        6
        """
        node = conversion.convert(self._operand(), dtype)
        if casting and casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(
                f"casting={casting!r} does not allow {self.dtype} to become {np.dtype(dtype)}; "
                "leave casting out"
            )
        result = self if node is self._node and not copy else self._like(node)
        if order is None or order == "K" or order == "A" or order == self.order:
            return result
        return result.repartition(order=order)

    def copy(self) -> Array:
        """A separate handle to the same values. It costs nothing, since the two share blocks.

        >>> x = ctx.ones(2)
        >>> y = x.copy()
        >>> y += 1
        >>> print(x, y)
        [1. 1.] [2. 2.]
        """
        return self._like(views.detach(self._node))

    __copy__ = copy

    def with_columns(self, names: Sequence[str] | None) -> Array:
        """The same matrix with these column `names`, or with none for None. It costs nothing.

        >>> print(ctx.eye(2).with_columns(["age", "dose"])["dose"])
        [0. 1.]
        """
        if names is not None and (isinstance(names, str) or (len(names),) != self.shape[1:]):
            raise ShapeError(
                f"with_columns needs a name for each column of shape {self.shape}, got {names!r}"
            )
        return Array(self._runtime, self._node, None if names is None else tuple(map(str, names)))

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def repartition(
        self,
        partition: Partition | None = None,
        parts: Parts | None = None,
        order: Order | None = None,
    ) -> Array:
        """The same values in another layout, lazily. What changes its worker moves.

        `partition` is "rows", "cols" or "replicated", `parts` a number of blocks or their sizes,
        and `order` "C" or "F". With no arguments it evens the blocks out, over any new workers too.
        With `order` alone it keeps them.

        >>> ctx.ones((4, 6)).repartition("cols", 2).parts
        (3, 3)
        """
        if partition is None and parts is None and order is not None:
            parts = self._node.layout.parts or None
        if partition is None:
            splits = self.partition == "replicated" and parts is not None
            partition = "rows" if splits else self.partition
        if partition != "replicated":
            self._runtime.spread()
        of_file = parts is None and self.reads_files
        count = (self._runtime.file_parts if of_file else self._runtime.default_parts)(self.nbytes)
        layout = checked_layout(self.shape, partition, parts, order or self.order, count)
        return self._like(views.relayout(self._operand(), layout))

    def map_blocks(self, fn: Callable[[Any], Any], *, dtype: DTypeLike | None = None) -> Array:
        """Lazily applies `fn` to each block that has elements.

        `fn` gets a CuPy or NumPy block, under the context's stream. It must not change the block,
        and returns one of the same shape, and of the same dtype unless `dtype` is given. It may be
        random: the result is kept at its first use if there is room, and must otherwise come out
        the same each time. It may move columns, so the result has no names.

        >>> print(ctx.arange(3).map_blocks(lambda block: block**2))
        [0 1 4]
        """
        return self._map(mapping.map_blocks, dtype, fn)

    def map_rows(
        self,
        fn: Callable[..., Any],
        *others: Any,
        width: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """Lazily applies `fn` to whole rows of this array and of `others`, on any partitioning.

        `fn` gets the same rows of each operand, as CuPy or NumPy arrays that it must not change. It
        returns as many rows of `width` columns, or a vector if `width` is None, in this array's
        dtype unless `dtype` is given. It is called as by `map_blocks`. Operands that are split by
        columns, or into other rows, are moved first.

        >>> print(ctx.eye(2).map_rows(lambda x, y: x.max(axis=1) - y, ctx.arange(2.0)))
        [1. 0.]
        """
        return self._map(mapping.map_rows, dtype, fn, others, width)

    def _map(self, build: Callable[..., Any], dtype: DTypeLike | None, *args: Any) -> Array:
        node = build(*self._unwrap((self, *args)), None if dtype is None else held(dtype))
        result = Array(self._runtime, user_functions.add_checkpoint(self._runtime, node))
        return result if dtype is None else result.astype(dtype)

    sum = _reduction(np.sum)
    prod = _reduction(np.prod)
    mean = _reduction(np.mean)
    var = _reduction(np.var)
    std = _reduction(np.std)
    min = _reduction(np.min)
    max = _reduction(np.max)
    argmin = _reduction(np.argmin)
    argmax = _reduction(np.argmax)
    any = _reduction(np.any)
    all = _reduction(np.all)

    cumsum = _method(np.cumsum)
    cumprod = _method(np.cumprod)
    argsort = _method(np.argsort)
    searchsorted = _method(np.searchsorted)
    nonzero = _method(np.nonzero)

    def dot(self, other: Any) -> Array:
        """`self @ other`, or the elementwise product if either is a number, lazily.

        >>> int(ctx.arange(3).dot(ctx.arange(3)))
        5
        """
        result: Array = self.__array_function__(np.dot, (), (self, other), {})
        return result

    def clip(self, min: Any = None, max: Any = None) -> Array:
        """The values held between `min` and `max`, lazily and with no pass of its own.

        >>> print(ctx.arange(4).clip(1, 2))
        [1 1 2 2]
        """
        return call(elementwise.clip, self, min, max, rule=ELEMENTWISE)

    def round(self, decimals: int = 0) -> Array:
        """The values rounded to `decimals` places, lazily and with no pass of its own.

        >>> print(ctx.asarray([0.126]).round(2))
        [0.13]
        """
        return call(elementwise.round_, self, decimals, rule=ELEMENTWISE)


def checked(x: Array) -> Array:
    if not isinstance(x, Array):
        raise TypeError(
            f"expected an mgdense Array, got {type(x).__name__}; make one with ctx.asarray(values)"
        )
    return x


def precision_of(precision: Precision | None, first: Any, *others: Any) -> Precision:
    """The precision that a product was given, or else that of its operands' context."""
    if precision is None:
        return (first._runtime if isinstance(first, Array) else runtime_of(first, others)).precision
    return products.checked_precision(precision)
