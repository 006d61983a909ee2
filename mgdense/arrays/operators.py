"""An array's operators, and NumPy's protocols."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np

from mgdense.arrays.columns import checks, names
from mgdense.arrays.handle import Handle, Same, by_element, eagerly, lazily, multiplied, with_names
from mgdense.arrays.numpy_api import functions, targets
from mgdense.ops import elementwise
from mgdense.ops.algebra import products


def _binary(name: str, reflected: bool = False) -> Callable[[Same, Any], Same]:
    def method(self: Same, other: Any) -> Same:
        operands = (other, self) if reflected else (self, other)
        result: Same = by_element(elementwise.ufunc, name, *operands)
        return result

    return method


def _in_place(name: str, symbol: str) -> Callable[[Same, Any], Same]:
    def method(self: Same, other: Any) -> Same:
        self._update(symbol, by_element(elementwise.ufunc, name, self, other), operator=True)
        return self

    return method


def _unary(name: str) -> Callable[[Same], Same]:
    return lambda self: by_element(elementwise.ufunc, name, self)


def _call(ufunc: np.ufunc, *operands: Any) -> Any:
    return functions.call_ufunc(ufunc, "__call__", operands, {})


class Operators(Handle):
    # SciPy and pandas then leave their operators to us.
    __array_priority__ = 100
    __pandas_priority__ = 5000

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

    def __imatmul__(self, other: Any) -> Self:
        self._update("@=", self @ other, operator=True)
        return self

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __matmul__(self, other: Any) -> Self:
        result: Self = multiplied(products.matmul, None, self, other)
        checks.check_product(self, other)
        return result

    def __rmatmul__(self, other: Any) -> Self:
        result: Self = multiplied(products.matmul, None, other, self)
        checks.check_product(other, self)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and ufunc.signature is None:
            return by_element(partial(_call, ufunc), *inputs)
        if method == "__call__":
            (checks.check_product if ufunc is np.matmul else checks.check_elementwise)(*inputs)
        if targets.is_written(method, inputs, kwargs):
            return eagerly(targets.call_ufunc, ufunc, method, inputs, kwargs)
        target, *others = kwargs.get("out", (None,))
        if updates := not others and isinstance(target, Handle):
            del kwargs["out"]
        if ufunc is np.matmul and method == "__call__" and not kwargs:
            a, b = self._beside(inputs)
            result: Any = self._named(products.matmul(a, b, self._runtime.precision), None)
        elif updates and not any(isinstance(x, Handle) for x in inputs):
            result = functions.call_ufunc(ufunc, method, inputs, kwargs)
        else:
            result = lazily(functions.call_ufunc, ufunc, method, inputs, kwargs)
        if method == "__call__" and ufunc.signature is None:
            with_names(result, names.of_operands, *inputs)
        if not updates:
            return result
        target._update(ufunc.__name__, result)
        return target

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in functions.SOLVER_FUNCTIONS:
            # The solvers are a layer above arrays, and load with SciPy on first use.
            return import_module("mgdense.linalg.numpy_api").call(func, args, kwargs)
        if func is np.clip and isinstance(target := kwargs.get("out"), Handle | np.ndarray):
            clipped = eagerly(functions.call_function, func, args, {**kwargs, "out": None})
            checks.check_elementwise(*args, **{**kwargs, "out": None})
            with_names(clipped, names.of_operands, *args)
            if isinstance(target, np.ndarray):
                return eagerly(targets.assigned, "clip", target, clipped)
            target._update("clip", clipped)
            return target
        result = eagerly(functions.call_function, func, args, kwargs)
        if check := checks.CHECKS.get(func):
            check(*args, **kwargs)
        if (array := functions.viewed_argument(func, args, kwargs)) is not None:
            array._as_view(result)
        rule = names.RULES.get(func)
        return result if rule is None else with_names(result, rule, *args, **kwargs)
