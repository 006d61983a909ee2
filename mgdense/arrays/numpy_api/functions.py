"""The NumPy functions that work on arrays, with NumPy's signatures, over expressions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mgdense.arrays.numpy_api import targets
from mgdense.eager import weighted
from mgdense.eager.indexing import compaction, indexing
from mgdense.eager.ordering import counting, sorting, unique
from mgdense.errors import ShapeError
from mgdense.evaluation import chains
from mgdense.evaluation.evaluator import compute, known_values
from mgdense.expr.dtypes import HALVES, DType, held, is_narrow
from mgdense.expr.elementwise import UFUNC_NAMES
from mgdense.expr.nodes import Node
from mgdense.ops import conversion, creation, elementwise, views
from mgdense.ops.algebra import diagonals, norms, products
from mgdense.ops.arguments import checked_axis, checked_count, no_out
from mgdense.ops.elementwise import Operand, as_node
from mgdense.ops.indexing import updates
from mgdense.ops.ordering import quantiles, scans
from mgdense.ops.reductions import AxisLike, reduction
from mgdense.ops.shapes import joining, reshaping
from mgdense.ops.unsupported import unsupported
from mgdense.runtime.base import Runtime


def _result_type(dtype: Any) -> DType | None:
    """A `dtype=` argument. A narrow type is kept, because the values must wrap as it does."""
    if dtype is None:
        return None
    return np.dtype(dtype) if is_narrow(dtype) else held(dtype)


def _accumulating(
    name: str,
    a: Operand,
    axis: AxisLike = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Node:
    no_out(out)
    return reduction(name, as_node(a), axis, _result_type(dtype), keepdims)


def _spread(
    name: str,
    a: Operand,
    axis: AxisLike = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Node:
    no_out(out)
    return reduction(name, as_node(a), axis, _result_type(dtype), keepdims, ddof)


def _selecting(
    name: str, a: Operand, axis: AxisLike = None, out: None = None, keepdims: bool = False
) -> Node:
    no_out(out)
    return reduction(name, as_node(a), axis, None, keepdims)


def _where(runtime: Runtime, condition: Operand, *choices: Operand) -> Node | tuple[Node, ...]:
    if len(choices) not in (0, 2):
        raise TypeError("np.where needs a condition and two choices, or a condition alone")
    return elementwise.where(condition, *choices) if choices else _nonzero(runtime, condition)


def _nonzero(runtime: Runtime, a: Node) -> tuple[Node, ...]:
    if not a.ndim:
        raise ShapeError("nonzero needs a vector or a matrix, got an array of 0 dimensions")
    flat = compaction.flatnonzero(runtime, a)
    return (flat,) if a.ndim == 1 else elementwise.divmod_(flat, max(a.shape[1], 1))


def _clip(
    a: Operand,
    a_min: Operand = None,
    a_max: Operand = None,
    out: None = None,
    *,
    min: Operand = None,
    max: Operand = None,
) -> Node:
    no_out(out)
    return elementwise.clip(a, a_min if min is None else min, a_max if max is None else max)


def _dot(runtime: Runtime, a: Operand, b: Operand, out: None = None) -> Node:
    no_out(out)
    if all(x.ndim if isinstance(x, Node) else np.ndim(x) for x in (a, b)):
        return products.matmul(a, b, runtime.precision)
    return elementwise.ufunc("multiply", a, b)


def _transpose(a: Node, axes: Any = None) -> Node:
    order = range(a.ndim)[::-1] if axes is None else [checked_axis(a, x) for x in np.ravel(axes)]
    if sorted(order) != list(range(a.ndim)):
        raise ShapeError(f"axes={axes} must name each axis of shape {a.shape} once")
    return views.transpose(a) if list(order) == [1, 0] else a


def _trace(
    a: Node, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Node:
    return _accumulating("sum", diagonals.diagonal(a, offset, axis1, axis2), None, dtype, out)


def _full_like(a: Node, fill_value: Operand, dtype: Any = None) -> Node:
    if dtype is None:
        return updates.fill(a, fill_value)
    if is_narrow(dtype) and isinstance(fill_value, Node):
        fill_value = conversion.convert(fill_value, dtype)
    elif is_narrow(dtype):
        fill_value = np.full(np.shape(fill_value), fill_value, dtype)[()]
    return updates.fill(elementwise.cast(a, held(dtype)), fill_value)


def _stack(axis: int, widen: Callable[[Node], Node] | None, tup: Any) -> Node:
    half = kind if (kind := elementwise.joint_type(*tup)) in HALVES else None
    nodes = [as_node(operand, half) for operand in tup]
    nodes = [node if node.ndim else reshaping.reshape(node, 1) for node in nodes]
    nodes = [widen(node) if widen and node.ndim == 1 else node for node in nodes]
    return joining.concatenate(nodes, min(axis, nodes[0].ndim - 1))


def _diff(
    runtime: Runtime, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None
) -> Node:
    node, n = as_node(a), checked_count(n, "n")
    if not n:
        return views.detach(node)
    if not node.ndim:
        raise ShapeError("diff needs a vector or a matrix, got an array of 0 dimensions")
    axis = checked_axis(node, axis)
    node = elementwise.workable(scans.extend(node, axis, prepend, append))
    for _ in range(min(n, node.shape[axis])):  # a large n makes a chain that needs checkpoints
        node = scans.differences(chains.cut_if_long(runtime, node), axis)
    return node


def _allclose(runtime: Runtime, *args: Any, **kwargs: Any) -> bool:
    return bool(compute(runtime, [reduction("all", elementwise.isclose(*args, **kwargs))])[0])


def _array_equal(runtime: Runtime, a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    # A uint64 beyond int64 cannot be a node.
    x, y = (a if isinstance(a, Node) else creation.host_array(a) for a in (a1, a2))
    if x.shape != y.shape:
        return False
    same = elementwise.ufunc("equal", x, y)
    if equal_nan and all(a.dtype.kind not in "biu" for a in (x, y)):
        same = elementwise.where(elementwise.ufunc("isnan", x), elementwise.ufunc("isnan", y), same)
    return bool(compute(runtime, [reduction("all", same)])[0])


_BY_NAME: dict[Callable[..., Node], str] = {
    _accumulating: "sum prod mean nansum nanprod nanmean",
    _spread: "var std nanvar nanstd",
    _selecting: "min max argmin argmax all any nanmin nanmax nanargmin nanargmax count_nonzero",
    quantiles.median: "median nanmedian",
    quantiles.quantile: "quantile nanquantile percentile nanpercentile",
    scans.cumulative: "cumsum nancumsum cumprod nancumprod",
}
"""Each of these takes the name of NumPy's function first."""

LAZY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(np, name): partial(signature, name)
        for signature, names in _BY_NAME.items()
        for name in names.split()
    },
    np.amin: partial(_selecting, "min"),
    np.amax: partial(_selecting, "max"),
    np.may_share_memory: partial(targets.overlap, np.may_share_memory),
    np.shares_memory: partial(targets.overlap, np.shares_memory),
    np.roll: joining.roll,
    np.clip: _clip,
    np.nan_to_num: elementwise.nan_to_num,
    **dict.fromkeys((np.round, np.around), lambda a, decimals=0: elementwise.round_(a, decimals)),
    np.isclose: elementwise.isclose,
    np.isposinf: lambda x: elementwise.ufunc("equal", x, np.inf),
    np.isneginf: lambda x: elementwise.ufunc("equal", x, -np.inf),
    np.linalg.norm: norms.norm,
    np.concatenate: joining.concatenate,
    np.stack: joining.stack,
    np.reshape: reshaping.reshape,
    np.ravel: reshaping.ravel,
    np.vstack: partial(_stack, 0, views.as_row),
    np.hstack: partial(_stack, 1, None),
    np.column_stack: partial(_stack, 1, views.as_column),
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.astype: lambda x, dtype, copy=True: views.detach(conversion.convert(x, dtype)),
    np.copy: lambda a: views.detach(a),
    np.result_type: elementwise.joint_type,
    np.vdot: lambda a, b: norms.vdot(a, b),
    np.transpose: _transpose,
    np.diag: diagonals.diag,
    np.diagonal: diagonals.diagonal,
    np.trace: _trace,
    np.triu: partial(diagonals.triangle, "less_equal"),
    np.tril: partial(diagonals.triangle, "greater_equal"),
    np.outer: diagonals.outer,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}
"""These build nodes from nodes."""

EAGER_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.flatnonzero: lambda runtime, a: compaction.flatnonzero(runtime, a),
    np.where: _where,
    np.nonzero: _nonzero,
    np.argwhere: lambda runtime, a: joining.stack(_nonzero(runtime, a), 1),
    np.sort: partial(sorting.numpy_sort, False),
    np.argsort: partial(sorting.numpy_sort, True),
    np.take_along_axis: sorting.take_along_axis,
    np.searchsorted: sorting.searchsorted,
    np.digitize: sorting.digitize,
    np.isin: sorting.isin,
    np.unique: unique.unique,
    np.bincount: counting.bincount,
    np.histogram: counting.histogram,
    np.average: weighted.average,
    np.cov: weighted.cov,
    np.take: indexing.take,
    np.dot: _dot,
    np.corrcoef: weighted.corrcoef,
    np.diff: _diff,
    np.allclose: _allclose,
    np.array_equal: _array_equal,
    np.copyto: targets.copyto,
}
"""These take the runtime first, to evaluate or to read its settings."""

BY_MODULE: dict[str, Callable[[Any, Any, dict[str, Any]], Any]] = {}
"""For a module of NumPy, what a higher layer does with the functions that the tables lack."""

_NEEDED_AT_THE_CALL: dict[Any, str] = {
    **dict.fromkeys((np.quantile, np.nanquantile, np.percentile, np.nanpercentile), "q"),
    np.roll: "shift",
}
"""The second arguments whose values decide what is built. An Array there is evaluated."""

VIEWS = {np.transpose, np.reshape, np.ravel, np.diagonal, np.diag, np.astype}

_COMPOUND_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.divmod: elementwise.divmod_,
    np.modf: elementwise.modf,
    np.frexp: elementwise.frexp,
}


def call_function(runtime: Runtime, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    ours = LAZY_FUNCTIONS.get(function)
    if function in EAGER_FUNCTIONS:
        ours = partial(EAGER_FUNCTIONS[function], runtime)
    elif name := _NEEDED_AT_THE_CALL.get(function):
        args = (*args[:1], *known_values(runtime, args[1:2]), *args[2:])
        if name in kwargs:
            kwargs[name] = known_values(runtime, kwargs[name])
    return invoke(function, ours, args, kwargs)


def viewed_argument(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For one of `VIEWS`: the argument that NumPy would give a view of in this call, or None."""
    if kwargs.get("copy", function is np.astype):
        return None
    array: Any = args[0] if args else kwargs.get("a", kwargs.get("v"))
    if function is np.astype:
        return array if np.dtype(args[1]) == array.dtype else None
    return None if function is np.diag and array.ndim == 1 else array


def invoke(function: Any, ours: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls our form of a NumPy function. If there is none, or it lacks an argument, says so."""
    if ours is None:
        raise unsupported(f"{function.__module__}.{function.__name__}")
    try:
        return ours(*args, **kwargs)
    except TypeError:  # checked only now, since reading a signature takes longer than the call
        try:
            inspect.signature(ours).bind(*args, **kwargs)
        except TypeError as error:
            name = f"{function.__module__}.{function.__name__}"
            raise unsupported(f"this form of {name} ({error})") from None
        raise


def find_ufunc(runtime: Runtime, ufunc: np.ufunc, method: str, kwargs: dict[str, Any]) -> Any:
    """The function that builds a ufunc's nodes from its inputs."""
    name = ufunc.__name__
    if method != "__call__":
        raise unsupported(f"numpy.{name}.{method}")
    if kwargs:
        raise unsupported(f"numpy.{name} with {', '.join(f'{key}=' for key in kwargs)}")
    if ufunc is np.matmul:
        return partial(products.matmul, precision=runtime.precision)
    if ufunc in _COMPOUND_UFUNCS:
        return _COMPOUND_UFUNCS[ufunc]
    if name not in UFUNC_NAMES or ufunc is not getattr(np, name):
        raise unsupported(f"the ufunc {name}", elementwise=ufunc.signature is None)
    return partial(elementwise.ufunc, name)
