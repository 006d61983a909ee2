"""The NumPy functions that work on arrays, with NumPy's signatures, over expressions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.evaluation.evaluator import compute
from mgdense.expr.dtypes import HALVES, DType, held, is_narrow
from mgdense.expr.elementwise import UFUNC_NAMES
from mgdense.expr.nodes import Node
from mgdense.ops import (
    closeness,
    compaction,
    conversion,
    creation,
    elementwise,
    indexing,
    joining,
    norms,
    numpy_targets,
    products,
    reshaping,
    sharing,
    updates,
    views,
)
from mgdense.ops.elementwise import Operand, as_node
from mgdense.ops.reductions import AxisLike, checked_axis, reduction
from mgdense.ops.refusals import unsupported
from mgdense.runtime.base import Runtime


def _no_out(out: Any) -> None:
    if out is not None:
        raise TypeError("out= is not supported here; assign the result instead")


def _asked(dtype: Any) -> DType | None:
    """A narrow type stays narrow, since the values must become its own."""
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
    _no_out(out)
    return reduction(name, as_node(a), axis, _asked(dtype), keepdims)


def _spread(
    name: str,
    a: Operand,
    axis: AxisLike = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Node:
    _no_out(out)
    return reduction(name, as_node(a), axis, _asked(dtype), keepdims, ddof)


def _selecting(
    name: str, a: Operand, axis: AxisLike = None, out: None = None, keepdims: bool = False
) -> Node:
    _no_out(out)
    return reduction(name, as_node(a), axis, None, keepdims)


def _where(condition: Operand, *choices: Operand) -> Node:
    if len(choices) != 2:
        raise TypeError("np.where needs a condition and two choices; mg.flatnonzero gives indices")
    return elementwise.where(condition, *choices)


def _clip(
    a: Operand,
    a_min: Operand = None,
    a_max: Operand = None,
    out: None = None,
    *,
    min: Operand = None,
    max: Operand = None,
) -> Node:
    _no_out(out)
    return elementwise.clip(a, a_min if min is None else min, a_max if max is None else max)


def _dot(runtime: Runtime, a: Operand, b: Operand, out: None = None) -> Node:
    _no_out(out)
    scalar = not all(x.ndim if isinstance(x, Node) else np.ndim(x) for x in (a, b))
    return (
        elementwise.ufunc("multiply", a, b) if scalar else products.matmul(a, b, runtime.precision)
    )


def _transpose(a: Node, axes: Any = None) -> Node:
    order = range(a.ndim)[::-1] if axes is None else [checked_axis(a, axis) for axis in axes]
    if sorted(order) != list(range(a.ndim)):
        raise ShapeError(f"axes={axes} must name each axis of shape {a.shape} once")
    return views.transpose(a) if list(order) == [1, 0] else a


def _nan_to_num(
    x: Node, copy: bool = True, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Node:
    if not copy:
        raise TypeError("copy=False is not supported; write X.assign(np.nan_to_num, X)")
    return elementwise.nan_to_num(x, nan, posinf, neginf)


def _norm(x: Node, ord: Any = None, axis: AxisLike = None, keepdims: bool = False) -> Node:
    return norms.norm(x, ord, axis, keepdims)


def _full_like(a: Node, fill_value: Operand, dtype: Any = None) -> Node:
    if dtype is None:
        return updates.filled(a, fill_value)
    like = elementwise.cast(a, held(dtype))
    return updates.filled(like, conversion.narrowed(fill_value, dtype))


def _astype(x: Node, dtype: Any, copy: bool = True) -> Node:
    return views.detached(conversion.converted(x, dtype))


def _stacking(axis: int, widen: Callable[[Node], Node] | None) -> Callable[..., Node]:
    def stack(tup: Any) -> Node:
        half = kind if (kind := elementwise.joint_type(*tup)) in HALVES else None
        nodes = [as_node(operand, half) for operand in tup]
        nodes = [widen(node) if widen and node.ndim == 1 else node for node in nodes]
        return joining.concatenate(nodes, min(axis, nodes[0].ndim - 1))

    return stack


def _roll(runtime: Runtime, a: Node, shift: Any, axis: Any = None) -> Node:
    def known(count: Any) -> Any:
        return compute(runtime, [count])[0] if isinstance(count, Node) else count

    shifts = [*map(known, shift)] if isinstance(shift, list | tuple) else known(shift)
    return joining.roll(a, shifts, axis)


def _allclose(runtime: Runtime, *args: Any, **kwargs: Any) -> bool:
    return bool(compute(runtime, [reduction("all", closeness.isclose(*args, **kwargs))])[0])


def _array_equal(runtime: Runtime, a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    # As a node, a uint64 would be rounded to float64.
    x, y = (a if isinstance(a, Node) else creation.host_array(a) for a in (a1, a2))
    if x.shape != y.shape:
        return False
    same = elementwise.ufunc("equal", x, y)
    if equal_nan:
        same = elementwise.where(elementwise.ufunc("isnan", x), elementwise.ufunc("isnan", y), same)
    return bool(compute(runtime, [reduction("all", same)])[0])


_REDUCTIONS: dict[Callable[..., Node], str] = {
    _accumulating: "sum prod mean nansum nanprod nanmean",
    _spread: "var std nanvar nanstd",
    _selecting: "min max argmin argmax all any nanmin nanmax nanargmin nanargmax count_nonzero",
}

LAZY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(np, name): partial(signature, name)
        for signature, names in _REDUCTIONS.items()
        for name in names.split()
    },
    np.amin: partial(_selecting, "min"),
    np.amax: partial(_selecting, "max"),
    np.where: _where,
    np.clip: _clip,
    np.nan_to_num: _nan_to_num,
    **dict.fromkeys((np.round, np.around), lambda a, decimals=0: elementwise.round_(a, decimals)),
    np.isclose: closeness.isclose,
    np.isposinf: lambda x: elementwise.ufunc("equal", x, np.inf),
    np.isneginf: lambda x: elementwise.ufunc("equal", x, -np.inf),
    np.linalg.norm: _norm,
    np.concatenate: joining.concatenate,
    np.stack: joining.stack,
    np.reshape: reshaping.reshape,
    np.ravel: reshaping.ravel,
    np.vstack: _stacking(0, views.as_row),
    np.hstack: _stacking(1, None),
    np.column_stack: _stacking(1, views.as_column),
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.astype: _astype,
    np.copy: lambda a: views.detached(a),
    np.result_type: elementwise.joint_type,
    np.vdot: lambda a, b: norms.vdot(a, b),
    np.transpose: _transpose,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}

EAGER_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.flatnonzero: lambda runtime, a: compaction.flatnonzero(runtime, a),
    np.take: indexing.take,
    np.roll: _roll,
    np.dot: _dot,
    np.allclose: _allclose,
    np.array_equal: _array_equal,
    np.copyto: numpy_targets.copyto,
    np.may_share_memory: partial(sharing.overlap, np.may_share_memory),
    np.shares_memory: partial(sharing.overlap, np.shares_memory),
}

_COMPOUND_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.divmod: elementwise.divmod_,
    np.modf: elementwise.modf,
    np.frexp: elementwise.frexp,
}


def call_function(runtime: Runtime, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function in EAGER_FUNCTIONS:
        ours: Callable[..., Any] = partial(EAGER_FUNCTIONS[function], runtime)
    elif function in LAZY_FUNCTIONS:
        ours = LAZY_FUNCTIONS[function]
    else:
        raise unsupported(name)
    try:
        return ours(*args, **kwargs)
    except TypeError:  # only now, since a signature takes longer than the call
        try:
            inspect.signature(ours).bind(*args, **kwargs)
        except TypeError as error:
            raise unsupported(f"this form of {name} ({error})") from None
        raise


def call_ufunc(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    name = ufunc.__name__
    if method != "__call__":
        raise unsupported(f"numpy.{name}.{method}")
    if kwargs:
        raise unsupported(f"numpy.{name} with {', '.join(f'{key}=' for key in kwargs)}")
    if ufunc in _COMPOUND_UFUNCS:
        return _COMPOUND_UFUNCS[ufunc](*args)
    if name not in UFUNC_NAMES or ufunc is not getattr(np, name):
        raise unsupported(f"the ufunc {name}", elementwise=ufunc.signature is None)
    return elementwise.ufunc(name, *args)
