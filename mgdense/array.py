"""The handle that users hold: a thin wrapper that passes expressions to `ops`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mgdense.errors import ContextError
from mgdense.expr.dtypes import DType, HostArray, widened
from mgdense.expr.nodes import Node
from mgdense.expr.window import Window
from mgdense.expr.work import Precision
from mgdense.layout import Order, Partition, Parts, Shape, checked_layout
from mgdense.ops import (
    elementwise,
    evaluation,
    indexing,
    inspection,
    numpy_api,
    products,
    updates,
    views,
)
from mgdense.ops.reductions import AxisLike
from mgdense.runtime.base import Runtime


def _binary(name: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Array:
        operands = (other, self) if reflected else (self, other)
        result: Array = lazily(elementwise.ufunc, name, *operands)
        return result

    return method


def _in_place(name: str, symbol: str) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Array:
        self._update(symbol, lazily(elementwise.ufunc, name, self, other))
        return self

    return method


def _unary(name: str) -> Callable[[Array], Array]:
    return lambda self: lazily(elementwise.ufunc, name, self)


def _reduction(function: Any) -> Callable[..., Array]:
    def method(self: Array, axis: AxisLike = None, *args: Any, **kwargs: Any) -> Array:
        result: Array = self.__array_function__(function, (), (self, axis, *args), kwargs)
        return result

    method.__name__ = function.__name__
    method.__doc__ = f"As `np.{function.__name__}`: lazy, and one pass over the data."
    return method


class _Followed(NamedTuple):
    """A column view's matrix, and the matrix's expression when the view last looked."""

    base: Array
    window: Window
    seen: Node


class Array:
    """A lazy array of 0, 1 or 2 dimensions, in blocks on a context's workers.

    A `Context` makes them. Operations are checked at the call and run when a value is needed.
    """

    # SciPy and pandas then leave their operators to us.
    __array_priority__ = 100
    __pandas_priority__ = 5000

    def __init__(
        self, runtime: Runtime, node: Node, columns: tuple[str, ...] | None = None
    ) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError("arrays are made by a context, as in ctx.asarray(values)")
        self._runtime = runtime
        self._own = node
        self._columns = columns
        self._follows: _Followed | None = None

    @property
    def _node(self) -> Node:
        if self._follows is not None:
            base, window, seen = self._follows
            if (current := base._node) is not seen:
                self._own, self._follows = (
                    views.view(current, window),
                    _Followed(base, window, current),
                )
        return self._own

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    @property
    def partition(self) -> Partition:
        return self._node.layout.partition

    @property
    def parts(self) -> tuple[int, ...]:
        """Each block's size along the partitioned axis. A replicated array is one block of rows."""
        return self._node.layout.parts or self.shape[:1]

    @property
    def order(self) -> Order:
        return self._node.layout.order

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The column names that the data came with, if any."""
        return self._columns

    @property
    def reads_files(self) -> bool:
        """Whether each evaluation reads a file, which `persist()` would do once."""
        return inspection.reads_files(self._node)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("an array of 0 dimensions has no len(); use float(x) for its value")
        return self.shape[0]

    def __repr__(self) -> str:
        shown = ", ".join(map(str, self.parts[:6])) + (", ..." if len(self.parts) > 6 else "")
        blocks = "" if self.partition == "replicated" else f", parts=({shown})"
        return (
            f"mgdense.Array(shape={self.shape}, dtype={self.dtype}, partition={self.partition!r}"
            f"{blocks}, order={self.order!r}, device={self._runtime.device!r})"
        )

    def __str__(self) -> str:
        return inspection.corners(self._runtime, self._node)

    def explain(self) -> str:
        """The steps, route, passes, bytes moved and peak bytes of `persist()`. Runs nothing."""
        goal = evaluation.fetch_roots if self._node.small else evaluation.store_root
        return inspection.explain(self._runtime, [self._node], goal)

    def compute(self) -> Any:
        """Evaluates to a NumPy array, or to a NumPy scalar where there are no dimensions."""
        return self.__array__()[()]

    def persist(self) -> Array:
        """Evaluates, waits, and returns an array whose blocks stay on the workers."""
        return self._like(evaluation.persist(self._runtime, self._node))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("an mgdense array cannot become a NumPy array without a copy")
        return np.asarray(evaluation.compute(self._runtime, [self._node])[0], dtype)

    def item(self) -> Any:
        """The only element, as a Python value."""
        if self.size != 1:
            raise TypeError(
                f"only an array of one element is a scalar, got shape {self.shape}; "
                "reduce it first, as in X.sum()"
            )
        return self.__array__().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind != "i":
            raise TypeError(f"only an integer of 0 dimensions is an index, got {self!r}")
        return operator.index(self.item())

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
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(self.__eq__(value).any())

    def __reduce__(self) -> Any:
        raise TypeError("an Array cannot be pickled; use X.compute() or mg.write(X, path)")

    @property
    def T(self) -> Array:
        """The transpose. It moves nothing: rows become columns, and C order becomes F."""
        result: Array = lazily(views.transpose, self)
        return result

    def __getitem__(self, key: Any) -> Array:
        result: Array = eagerly(indexing.getitem, self, key)
        if result.ndim == 2:
            result._columns = indexing.column_names(self._columns, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        runtime, nodes = unwrapped((self, key, value))
        self._rebind(updates.setitem(runtime, *nodes))

    def col_ref(self, j: int) -> Array:
        """Column `j` as a vector that follows this matrix. Updating it updates the matrix."""
        return self._column_view(operator.index(j), None)

    def col_slice(self, start: int, stop: int) -> Array:
        """Columns `start` to `stop` as a matrix that follows this one, and writes through."""
        return self._column_view(operator.index(start), operator.index(stop))

    def ax(self, a: Any, x: Any) -> None:
        """Becomes `a * x`, lazily. As in every update, shape, dtype and layout stay."""
        self._update("ax", self._scaled(a, x))

    def axpy(self, a: Any, x: Any, y: Any) -> None:
        """Becomes `a * x + y`, lazily."""
        self._update("axpy", self._scaled(a, x) + y)

    def assign(self, f: Callable[..., Any], *xs: Any) -> None:
        """Becomes `f(*xs)`, lazily. `f` gets the operands as they are, and may get this array."""
        if not callable(f):
            raise TypeError(f"assign takes a function first, got {type(f).__name__}; see copy_from")
        if (value := f(*xs)) is None:
            raise TypeError("the function given to assign must return the new values, got None")
        self._update("assign", value)

    def fill(self, value: Any) -> None:
        """Becomes one value everywhere, lazily, without reading the old values."""
        self._rebind(updates.filled(self._node, self._beside(value)))

    def copy_from(self, x: Any) -> None:
        """Takes `x`'s values, lazily."""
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
        precision: Precision = "highest",
    ) -> None:
        """Becomes `alpha * op(A) @ op(B) + beta * self`, lazily. See `mg.gemm`."""
        a, b, c, alpha, beta = self._beside((A, B, self, alpha, beta))
        self._update(
            "assign_gemm", products.gemm(a, b, c, alpha, beta, trans_a, trans_b, precision)
        )

    def assign_gemv(
        self, A: Any, x: Any, *, alpha: Any = 1, beta: Any = 0, trans: bool = False
    ) -> None:
        """Becomes `alpha * op(A) @ x + beta * self`, lazily."""
        a, x, y, alpha, beta = self._beside((A, x, self, alpha, beta))
        self._update("assign_gemv", products.gemv(a, x, y, alpha, beta, trans))

    def _scaled(self, a: Any, x: Any) -> Array:
        factor, values = self._beside((a, x))
        product = elementwise.ufunc("multiply", updates.scalar(factor, "the factor a"), values)
        return Array(self._runtime, product)

    def astype(self, dtype: DTypeLike) -> Array:
        return self._like(elementwise.cast(self._operand(), widened(dtype)))

    def copy(self) -> Array:
        """A separate handle to the same values. It costs nothing, since blocks never change."""
        return self._like(views.detached(self._node))

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def repartition(
        self,
        partition: Partition | None = None,
        parts: Parts | None = None,
        order: Order | None = None,
    ) -> Array:
        """The same values in another layout, lazily.

        With no arguments it evens the blocks out. With `order` alone it keeps them.
        """
        if partition is None and parts is None and order is not None:
            parts = self._node.layout.parts or None
        if partition is None:
            partition = "rows" if self.partition == "replicated" and parts else self.partition
        count = self._runtime.default_parts(self.nbytes)
        layout = checked_layout(self.shape, partition, parts, order or self.order, count)
        return self._like(views.relayout(self._operand(), layout))

    def map_blocks(self, fn: Callable[[Any], Any], *, dtype: DTypeLike | None = None) -> Array:
        """Lazily applies `fn` to each block that has elements.

        `fn` gets a CuPy or NumPy block, under the context's stream. It must not change the block,
        and returns one of the same shape, and of the same dtype unless `dtype` is given.
        """
        wanted = None if dtype is None else widened(dtype)
        result: Array = lazily(elementwise.map_blocks, self, fn, wanted)
        return result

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

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")

    __iadd__, __isub__ = _in_place("add", "+="), _in_place("subtract", "-=")
    __imul__, __itruediv__ = _in_place("multiply", "*="), _in_place("divide", "/=")
    __ifloordiv__, __imod__ = _in_place("floor_divide", "//="), _in_place("remainder", "%=")
    __iand__, __ior__ = _in_place("bitwise_and", "&="), _in_place("bitwise_or", "|=")
    __ixor__, __ipow__ = _in_place("bitwise_xor", "^="), _in_place("power", "**=")
    __ilshift__, __irshift__ = _in_place("left_shift", "<<="), _in_place("right_shift", ">>=")

    def __imatmul__(self, other: Any) -> Array:
        self._update("@=", self @ other)
        return self

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def dot(self, other: Any) -> Array:
        result: Array = lazily(numpy_api.LAZY_FUNCTIONS[np.dot], self, other)
        return result

    def clip(self, min: Any = None, max: Any = None) -> Array:
        result: Array = lazily(elementwise.clip, self, min, max)
        return result

    def round(self, decimals: int = 0) -> Array:
        result: Array = lazily(elementwise.round_, self, decimals)
        return result

    def __matmul__(self, other: Any) -> Array:
        result: Array = lazily(products.matmul, self, other)
        return result

    def __rmatmul__(self, other: Any) -> Array:
        result: Array = lazily(products.matmul, other, self)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        target, *others = kwargs.get("out", (None,))
        if others or not isinstance(target, Array):
            return lazily(numpy_api.call_ufunc, ufunc, method, inputs, kwargs)
        del kwargs["out"]
        target._update(
            ufunc.__name__, numpy_api.call_ufunc(ufunc, method, target._beside(inputs), kwargs)
        )
        return target

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is np.clip and isinstance(target := kwargs.get("out"), Array):
            clipped = eagerly(numpy_api.call_function, func, args, {**kwargs, "out": None})
            target._update("clip", clipped)
            return target
        return eagerly(numpy_api.call_function, func, args, kwargs)

    def _like(self, node: Node) -> Array:
        return Array(self._runtime, node, self._columns)

    def _operand(self) -> Node:
        """Our expression, to build on. One that has grown past the bound is materialized first."""
        if self._follows is not None:
            self._follows.base._operand()
        elif self._own.overgrown:
            evaluation.cut_down(self._runtime, self._own)
        return self._node

    def _rebind(self, node: Node) -> None:
        if self._follows is None:
            self._own = node
        else:
            base, window, _ = self._follows
            base._rebind(updates.patched(base._operand(), window, node))

    def _update(self, name: str, value: Any) -> None:
        self._rebind(updates.conformed(self._node, self._beside(value), name))

    def _beside(self, values: Any) -> Any:
        """`values` unwrapped, once it is known that any arrays among them share our context."""
        return unwrapped(values, self._runtime)[1]

    def _column_view(self, start: int, stop: int | None) -> Array:
        node = self._operand()
        window = indexing.column_window(node, start, stop)
        names = None if stop is None else indexing.column_names(self._columns, np.s_[:, start:stop])
        view = Array(self._runtime, views.view(node, window), names)
        view._follows = _Followed(self, window, node)
        return view


def checked(x: Array) -> Array:
    if not isinstance(x, Array):
        raise TypeError(
            f"expected an mgdense Array, got {type(x).__name__}; make one with ctx.asarray(values)"
        )
    return x


def unwrapped(values: Any, *known: Runtime) -> tuple[Runtime, Any]:
    """Nested tuples, lists and dicts with nodes in place of arrays, and those arrays' runtime."""
    runtimes = set(known)

    def unwrap(value: Any) -> Any:
        if isinstance(value, Array):
            runtimes.add(value._runtime)
            return value._operand()
        if type(value) in (tuple, list):
            return type(value)(map(unwrap, value))
        if type(value) is dict:
            return {name: unwrap(item) for name, item in value.items()}
        return value

    nodes = unwrap(values)
    if not runtimes:
        raise TypeError("expected an mgdense Array; make one with ctx.asarray(values)")
    if len(runtimes) > 1:
        raise ContextError(
            "these arrays belong to different contexts; move one with ctx.asarray(X.compute())"
        )
    return runtimes.pop(), nodes


def _wrapped(runtime: Runtime, result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(_wrapped(runtime, item) for item in result)
    return Array(runtime, result) if isinstance(result, Node) else result


def lazily(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function of expressions with arrays."""
    runtime, (nodes, named) = unwrapped((args, kwargs))
    return _wrapped(runtime, build(*nodes, **named))


def eagerly(run: Callable[..., Any], *args: Any) -> Any:
    """The same for a function that takes the runtime first, because it may evaluate."""
    runtime, nodes = unwrapped(args)
    return _wrapped(runtime, run(runtime, *nodes))
