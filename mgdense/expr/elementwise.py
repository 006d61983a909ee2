"""The table of elementwise functions: one row gives the NumPy and the CUDA definition."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from mgdense.expr import keys, random
from mgdense.expr.dtypes import HostArray

CAST = "cast"


class Function(NamedTuple):
    """`cuda` is a C++ expression of the arguments `{0}`, `{1}`, ... and the result type `{T}`.

    Its helpers are in `math.cuh`. Arguments already have the types of NumPy's loop.
    """

    numpy: Callable[..., Any]
    cuda: str


def _sigmoid(x: HostArray) -> Any:
    decay = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, decay) / (1 + decay)


def _power(base: HostArray, exponent: HostArray) -> Any:
    if base.dtype.kind == "f":
        # NumPy takes a square root for a broadcast 0.5, which differs from pow at -0 and -inf.
        return np.power(*map(np.ascontiguousarray, np.broadcast_arrays(base, exponent)))
    return np.power(base, exponent)


_SAME_NAME = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs rint"
_HELPERS_OF_ONE = "negative absolute sign reciprocal floor ceil trunc spacing isnan isinf isfinite"
_HELPERS_OF_TWO = (
    "add subtract multiply floor_divide remainder fmod maximum minimum fmax fmin "
    "logaddexp logaddexp2 heaviside hypot ldexp left_shift right_shift gcd lcm"
)
_UFUNCS = {
    **{name: f"{name}({{0}})" for name in _SAME_NAME.split()},
    **{name: f"mg_{name}({{0}})" for name in _HELPERS_OF_ONE.split()},
    **{name: f"mg_{name}({{0}}, {{1}})" for name in _HELPERS_OF_TWO.split()},
    "arcsin": "asin({0})",
    "arccos": "acos({0})",
    "arctan": "atan({0})",
    "arcsinh": "asinh({0})",
    "arccosh": "acosh({0})",
    "arctanh": "atanh({0})",
    "arctan2": "atan2({0}, {1})",
    "copysign": "copysign({0}, {1})",
    "nextafter": "nextafter({0}, {1})",
    "float_power": "pow({0}, {1})",
    "signbit": "mg_signbit({0})",
    "divide": "{0} / {1}",
    "square": "mg_multiply({0}, {0})",
    "positive": "{0}",
    "conjugate": "{0}",
    **dict.fromkeys(("deg2rad", "radians"), "{0} * ({T}(PI) / {T}(180))"),
    **dict.fromkeys(("rad2deg", "degrees"), "{0} * ({T}(180) / {T}(PI))"),
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "logical_and": "bool({0}) && bool({1})",
    "logical_or": "bool({0}) || bool({1})",
    "logical_xor": "bool({0}) != bool({1})",
    "logical_not": "!{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "mg_invert({0})",
    "bitwise_count": "mg_bitwise_count({0})",
}

_NARROW_INTEGERS = {
    "int8": "signed char",
    "int16": "short",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
}

FUNCTIONS: dict[str, Function] = {
    **{name: Function(getattr(np, name), cuda) for name, cuda in _UFUNCS.items()},
    "power": Function(_power, "mg_power({0}, {1})"),
    "where": Function(np.where, "{0} ? {1} : {2}"),
    "sigmoid": Function(_sigmoid, "mg_sigmoid({0})"),
    "mantissa": Function(lambda x: np.frexp(x)[0], "mg_mantissa({0})"),
    "exponent": Function(lambda x: np.frexp(x)[1], "mg_exponent({0})"),
    # Every result is converted to its instruction's type, which is all that a cast needs.
    CAST: Function(lambda x: x, "mg_convert<{T}>({0})"),
    **{
        f"as_{name}": Function(methodcaller("astype", name), f"{{T}}(({c_type})({{0}}))")
        for name, c_type in _NARROW_INTEGERS.items()
    },
    keys.ORDER_KEY: Function(keys.order_key, "mg_order_key({0})"),
    keys.KEYED_VALUE: Function(keys.keyed_value, "mg_keyed_value({0})"),
    keys.POSITIVE_NAN: Function(
        lambda x: np.where(x != x, np.nan, x), "{0} != {0} ? {T}(NOT_A_NUMBER) : {0}"
    ),
    "permuted": Function(random.permuted, "mg_permuted({0}, {1}, {2}, {3})"),
    "random_normal": Function(random.normal, "mg_normal({0}, {1}, {2})"),
    "random_uniform32": Function(partial(random.uniform, 24), "mg_uniform<24>({0}, {1}, {2})"),
    "random_uniform64": Function(partial(random.uniform, 53), "mg_uniform<53>({0}, {1}, {2})"),
}

_EXACT = (
    "add subtract multiply divide square sqrt negative positive absolute fabs floor ceil trunc "
    "rint equal not_equal less less_equal greater greater_equal logical_and logical_or "
    "logical_xor logical_not isnan isinf isfinite where"
)
EXACT_FOR_REALS = frozenset(_EXACT.split())
"""The functions whose real results have the same bits in NumPy and on a GPU."""
UFUNC_NAMES = frozenset((*_UFUNCS, "power"))
