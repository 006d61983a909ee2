"""The NumPy functions that work on arrays, with NumPy's signatures, over expressions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mgdense.expr.dtypes import widened
from mgdense.expr.elementwise import UFUNC_NAMES
from mgdense.expr.nodes import Node
from mgdense.ops import compaction, elementwise, norms, products, views
from mgdense.ops.elementwise import Operand, as_node
from mgdense.ops.reductions import AxisLike, reduction
from mgdense.runtime.base import Runtime


def _no_out(out: Any) -> None:
    if out is not None:
        raise TypeError("out= is not supported here; assign the result instead")


def _accumulating(
    name: str,
    a: Operand,
    axis: AxisLike = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Node:
    _no_out(out)
    return reduction(name, as_node(a), axis, None if dtype is None else widened(dtype), keepdims)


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
    wanted = None if dtype is None else widened(dtype)
    return reduction(name, as_node(a), axis, wanted, keepdims, ddof)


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


def _dot(a: Operand, b: Operand, out: None = None) -> Node:
    _no_out(out)
    scalar = not all(x.ndim if isinstance(x, Node) else np.ndim(x) for x in (a, b))
    return elementwise.ufunc("multiply", a, b) if scalar else products.matmul(a, b)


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
    np.dot: _dot,
    np.vdot: lambda a, b: norms.vdot(a, b),
    np.transpose: lambda a: views.transpose(a),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}

EAGER_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.flatnonzero: lambda runtime, a: compaction.flatnonzero(runtime, a),
}


def call_function(runtime: Runtime, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in EAGER_FUNCTIONS:
        return EAGER_FUNCTIONS[function](runtime, *args, **kwargs)
    if function not in LAZY_FUNCTIONS:
        raise _unsupported(f"{function.__module__}.{function.__name__}")
    return LAZY_FUNCTIONS[function](*args, **kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    name = ufunc.__name__
    if method != "__call__":
        raise _unsupported(f"numpy.{name}.{method}")
    if kwargs:
        raise _unsupported(f"numpy.{name} with {', '.join(f'{key}=' for key in kwargs)}")
    if ufunc is np.matmul:
        return products.matmul(*args)
    if name not in UFUNC_NAMES or ufunc is not getattr(np, name):
        raise _unsupported(f"the ufunc {name}")
    return elementwise.ufunc(name, *args)


def _unsupported(what: str) -> TypeError:
    return TypeError(
        f"{what} is not supported on mgdense arrays; use X.map_blocks for block-local work, "
        "or X.compute() to bring the whole array to NumPy"
    )
