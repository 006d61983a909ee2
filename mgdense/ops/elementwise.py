"""Elementwise expressions, with NumPy's rules for broadcasting and result types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import ml_dtypes
import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr import rounding
from mgdense.expr.dtypes import (
    BOOL,
    FLOAT32,
    HALVES,
    INT32,
    INT64,
    TYPES,
    DType,
    as_type,
    widened,
)
from mgdense.expr.elementwise import CAST
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Apply
from mgdense.layout import Layout, Shape, checked_shape
from mgdense.ops import client_vectors, views
from mgdense.ops.creation import GIVEN, constant, host_array, local
from mgdense.primitives.by_block import MapBlocks

Operand = Any
"""A node, a Python or NumPy scalar, or anything that NumPy can read as an array."""

_LAYOUT = operator.attrgetter("layout")
_MOST_DIGITS = 18  # of a power of ten in int64

_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}


def as_node(operand: Operand, dtype: DType | None = None) -> Node:
    if isinstance(operand, Node):
        return operand if dtype is None or operand.dtype == dtype else cast(operand, dtype)
    if isinstance(operand, int | float | np.generic):
        if isinstance(operand, np.generic):
            widened(operand.dtype)
        return constant(operand, dtype or widened(np.result_type(operand)))
    array = host_array(operand)
    own = widened(array.dtype)  # which refuses a type that is no real number
    if (wanted := dtype or own).kind == "i":
        rounding.check_range(array, wanted, GIVEN)
    node = local(np.array(as_type(array, wanted)))  # a copy, since the user may change theirs
    if node.ndim > 2:
        checked_shape(node.shape)
    return node


def scalar(value: Operand, name: str) -> Operand:
    if shape := (value.shape if isinstance(value, Node) else np.shape(value)):
        raise ShapeError(f"{name} must be one number, got shape {shape}")
    return value


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    if node.dtype in HALVES:
        if dtype != FLOAT32:
            return cast(cast(node, FLOAT32), dtype)
        if matrix := views.transpose_source(node):  # which passes and symmetric products look for
            return views.transpose(cast(matrix, dtype))
    return apply(CAST, dtype, node)


def workable(node: Node) -> Node:
    """`node` in a type that has arithmetic."""
    return cast(node, FLOAT32) if node.dtype in HALVES else node


def strip_widening(node: Node) -> Node:
    """The half-precision array that `node` is a cast of, or else `node`."""
    op = node.op
    is_cast = type(op) is Apply and op.name == CAST and node.dtype == FLOAT32
    return op.args[0] if is_cast and op.args[0].dtype in HALVES else node


def apply(name: str, dtype: DType, *args: Node) -> Node:
    layout = _result_layout(name, *map(_LAYOUT, args))
    if len(layout.shape) == 1 and layout.axis is not None and client_vectors.best_on_client(args):
        gathered = tuple(map(client_vectors.gather, args))
        node = Node(Layout(layout.shape), dtype, Apply(gathered, name))
        if node.placement is ON_CLIENT:
            return views.relayout(node, layout)
    return Node(layout, dtype, Apply(args, name))


def check_blocks(node: Node, check: Callable[[Any], Any]) -> Node:
    """Runs `check` on each block that has elements, since a kernel cannot raise an error.

    It gets a CuPy or NumPy block, and returns it or raises.
    """
    return MapBlocks.like(node, check, False, None)


@lru_cache(maxsize=256)
def _result_layout(name: str, *operands: Layout) -> Layout:
    """A result is split as its largest partitioned operand is, the first among equals."""
    arrays = [layout for layout in operands if layout.shape] or operands
    shape = broadcast_shape(name, [layout.shape for layout in arrays])

    def priority(layout: Layout) -> tuple[bool, int]:
        axis, own = layout.axis, layout.shape
        return axis is not None and own[axis] == shape[axis - len(own)], math.prod(own)

    if (lead := max(arrays, key=priority)).shape == shape:
        return lead
    order = max(arrays, key=lambda layout: (layout.shape == shape, priority(layout))).order
    if lead.axis is None or not priority(lead)[0]:
        return Layout(shape, order=order)
    return Layout(shape, lead.axis + len(shape) - len(lead.shape), lead.parts, order)


def broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    # NumPy's own function would give the same error for a result that is merely too large.
    sizes = [{*each} - {1} or {1} for each in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(each) > 1 for each in sizes):
        raise ShapeError(
            f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast; matched from the "
            "right, sizes must be equal or 1 (v[:, None] makes a vector a column)"
        )
    return tuple(each.pop() for each in reversed(sizes))


def _typed(operand: Operand) -> Operand:
    """The operand with a `dtype`, unless it is a Python number, which adapts to the others."""
    if type(operand) in (int, float) or isinstance(operand, Node | np.generic):
        return operand
    array = host_array(operand)
    widened(array.dtype)
    return array


def _promoting(kind: Any) -> Any:
    """What a type counts as in NumPy's promotion, which makes float64 of uint64 beside int64."""
    if isinstance(kind, np.dtype) and (kind.kind, kind.itemsize) == ("u", 8):
        return INT64
    return FLOAT32 if kind in HALVES else kind


@lru_cache(maxsize=1024)
def _loop(name: str, kinds: tuple[Any, ...]) -> tuple[DType, ...]:
    """The argument and result types of the loop that NumPy would pick."""
    function: np.ufunc = getattr(np, name)
    given = (*map(_promoting, kinds), *[None] * function.nout)
    return tuple(map(widened, function.resolve_dtypes(given)))


def ufunc(name: str, *operands: Operand) -> Node:
    typed, kinds = [], list[Any]()
    for operand in operands:
        typed.append(operand if type(operand) in (Node, int, float) else _typed(operand))
        kinds.append(getattr(typed[-1], "dtype", type(operand)))
    *loop, result = _loop(name, tuple(kinds))
    if name in _COMPARISONS:
        if all(np.dtype(kind).kind in "biu" for kind in kinds):
            return _compare_integers(name, typed, loop[0])
        typed = [_as_compared(*typed), _as_compared(*typed[::-1])]
    elif name == "power":
        return _power(typed[0], typed[1], result)
    return apply(name, result, *map(as_node, typed, loop))


def _as_compared(operand: Operand, other: Operand) -> Operand:
    """Rounds a float to the other side's half type, as NumPy does, unless that gives 0 or inf."""
    if type(operand) is not float or getattr(other, "dtype", None) not in HALVES:
        return operand
    rounded = float(as_type(np.array(operand), other.dtype))
    return rounded if 0 < abs(rounded) < np.inf else operand


def _power(base: Operand, exponent: Operand, dtype: DType) -> Node:
    if isinstance(exponent, int | float | np.integer | np.floating):
        if dtype.kind == "i" and exponent < 0:
            _check_exponents(np.asarray(exponent))
        if exponent == 2 or (exponent == 0.5 and dtype.kind == "f"):
            return apply("square" if exponent == 2 else "sqrt", dtype, as_node(base, dtype))
    elif dtype.kind == exponent.dtype.kind == "i" and exponent.size:
        if isinstance(exponent, Node):
            exponent = check_blocks(exponent, _check_exponents)
        else:
            _check_exponents(exponent)
    return apply("power", dtype, as_node(base, dtype), as_node(exponent, dtype))


def _check_exponents(block: Any) -> Any:
    if (lowest := int(block.min())) < 0:
        raise ValueError(
            f"integers cannot be raised to the negative power {lowest}; use astype(float)"
        )
    return block


def _compare_integers(name: str, operands: Sequence[Operand], dtype: DType) -> Node:
    """A comparison that is exact for Python integers of any size, and for any uint64."""
    if not any(isinstance(x, Node) for x in operands):
        return as_node(getattr(np, name)(*operands))
    sides = [x.item() if isinstance(x, np.uint64) else x for x in operands]
    if any(type(x) is int and not -(2**31) <= x < 2**31 for x in sides):
        dtype = INT64
    for side, x in enumerate(sides):
        if type(x) is int and not -(2**63) <= x < 2**63:
            # Every int64 lies on the same side of it as 0 does.
            holds = getattr(np, name)(*((0, x) if side else (x, 0)))
            return ufunc("equal" if holds else "not_equal", sides[1 - side], sides[1 - side])
        if isinstance(x, np.ndarray) and x.dtype.name == "uint64":
            sides[side] = bits = as_node(x.astype(INT64))  # negative where it is beyond int64
            holds = getattr(np, name)(1 - side, side)
            return where(ufunc("less", bits, 0), holds, ufunc(name, *sides))
    return apply(name, BOOL, *(as_node(x, dtype) for x in sides))


def common_type(*operands: Operand) -> DType:
    """The type of arithmetic on the operands."""
    typed = map(_typed, operands)
    return widened(np.result_type(*(_promoting(getattr(x, "dtype", x)) for x in typed)))


def joint_type(*operands: Operand) -> DType:
    """The type of an array of the operands' own values, which is a half type if all have it."""
    halves = [x.dtype for x in operands if isinstance(x, Node) and x.dtype in HALVES]
    if halves and all(getattr(x, "dtype", None) == halves[0] for x in operands):
        return halves[0]
    return common_type(*operands)


def where(condition: Operand, x: Operand, y: Operand) -> Node:
    dtype = joint_type(x, y)
    return apply("where", dtype, as_node(condition, BOOL), as_node(x, dtype), as_node(y, dtype))


def clip(x: Operand, low: Operand | None, high: Operand | None) -> Node:
    node = as_node(x)
    for name, bound in (("maximum", low), ("minimum", high)):
        if node.dtype.kind == "i" and type(bound) is int:
            limits = np.iinfo(node.dtype)
            bound = max(bound, limits.min) if name == "maximum" else min(bound, limits.max)
        if bound is not None:
            node = ufunc(name, node, bound)
    return node


def _as_real(x: Operand) -> Node:
    node = as_node(x)
    return cast(node, _loop("exp", (node.dtype,))[-1])


def sigmoid(x: Operand) -> Node:
    node = _as_real(x)
    return apply("sigmoid", node.dtype, node)


def frexp(x: Operand) -> tuple[Node, Node]:
    node = _as_real(x)
    return apply("mantissa", node.dtype, node), apply("exponent", INT32, node)


def modf(x: Operand) -> tuple[Node, Node]:
    node = _as_real(x)
    whole = ufunc("trunc", node)
    fraction = where(ufunc("isinf", node), 0.0, ufunc("subtract", node, whole))
    return ufunc("copysign", fraction, node), whole


def divmod_(x: Operand, y: Operand) -> tuple[Node, Node]:
    return ufunc("floor_divide", x, y), ufunc("remainder", x, y)


def nan_to_num(
    x: Node, copy: bool = True, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Node:
    if not copy:
        raise TypeError("copy=False is not supported; write X.assign(np.nan_to_num, X)")
    if not TYPES[x.dtype].is_real:
        return x
    limits, result = ml_dtypes.finfo(x.dtype), x
    for flags, value in [
        (ufunc("isnan", x), nan),
        (ufunc("equal", x, np.inf), limits.max if posinf is None else posinf),
        (ufunc("equal", x, -np.inf), limits.min if neginf is None else neginf),
    ]:
        result = where(flags, as_node(value, x.dtype), result)
    return result


def round_(x: Node, decimals: int) -> Node:
    if operator.index(decimals) >= 0 and not TYPES[x.dtype].is_real:
        return x
    if x.dtype == INT64 and decimals >= -_MOST_DIGITS:
        return _round_to_multiple(x, 10 ** -operator.index(decimals))
    there, back = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    scale = float(f"1e{abs(decimals)}")  # which may be inf, as NumPy's is
    return cast(ufunc(back, ufunc("rint", ufunc(there, x, scale)), scale), widened(x.dtype))


def _round_to_multiple(x: Node, unit: int) -> Node:
    """Rounds half to even. It works in integers, since float64 would round large values."""
    count, rest = divmod_(x, unit)
    is_up = ufunc("greater", ufunc("add", rest, ufunc("bitwise_and", count, 1)), unit // 2)
    return ufunc("multiply", ufunc("add", count, is_up), unit)


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Node:
    dtype = TYPES[common_type(a, b)].real
    x, y = as_node(a, dtype), as_node(b, dtype)
    allowed = ufunc("add", atol, ufunc("multiply", rtol, ufunc("absolute", y)))
    near = ufunc("less_equal", ufunc("absolute", ufunc("subtract", x, y)), allowed)
    near = ufunc("logical_and", near, ufunc("isfinite", y))
    close = ufunc("logical_or", near, ufunc("equal", x, y))
    if equal_nan:
        both_nan = ufunc("logical_and", ufunc("isnan", x), ufunc("isnan", y))
        close = ufunc("logical_or", close, both_nan)
    return close
