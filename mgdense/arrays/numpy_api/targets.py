"""Calls that write into a NumPy array, as `c -= X.mean(axis=0)` does, or may share its memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.evaluation.evaluator import compute
from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Stored
from mgdense.ops.algebra import products
from mgdense.ops.elementwise import broadcast_shape
from mgdense.ops.leaves import leaves
from mgdense.ops.unsupported import unsupported
from mgdense.runtime.base import Runtime


def call_ufunc(
    runtime: Runtime, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """NumPy does the last step, so its rules for casting and `where=` hold."""
    name = ufunc.__name__
    if method == "at":
        return ufunc.at(*_evaluate(runtime, inputs))
    if ufunc is np.matmul and method == "__call__":
        return _matmul(runtime, *inputs, **kwargs)
    if method != "__call__" or ufunc.signature:
        raise unsupported(f"numpy.{name}.{method}".removesuffix(".__call__"))
    if any(isinstance(target, Node) for target in kwargs["out"]):
        raise unsupported(f"numpy.{name} with both kinds of array in out=")
    target = next(target for target in kwargs["out"] if target is not None)
    where, *operands = _evaluate_for(runtime, name, target, [kwargs.get("where", True), *inputs])
    return ufunc(*operands, **{**kwargs, "where": where})


def copyto(
    runtime: Runtime, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True
) -> None:
    if not isinstance(dst, np.ndarray):
        raise unsupported("numpy.copyto")
    src, where = _evaluate_for(runtime, "copyto", dst, [src, where])
    np.copyto(dst, src, casting, where)


def assign(runtime: Runtime, name: str, out: HostArray, values: Node) -> HostArray:
    np.copyto(out, *_evaluate_for(runtime, name, out, [values]))
    return out


def _matmul(runtime: Runtime, a: Any, b: Any, out: Any, axes: Any = None, **others: Any) -> Any:
    # `c @= X` spells out the usual axes.
    if others or any(tuple(pair) not in ((-1,), (-2, -1)) for pair in axes or ()):
        raise unsupported(f"numpy.matmul with {next(iter(others), 'axes')}=")
    (target,), product = out, products.matmul(a, b, runtime.precision)
    if product.shape != target.shape:
        raise ShapeError(
            f"matmul: the product has shape {product.shape}, the target {target.shape}"
        )
    return assign(runtime, "matmul", target, product)


def _evaluate_for(
    runtime: Runtime, name: str, target: HostArray, operands: Sequence[Any]
) -> list[Any]:
    shapes = [operand.shape for operand in operands if isinstance(operand, Node)]
    if (shape := broadcast_shape(name, [target.shape, *shapes])) != target.shape:
        raise ShapeError(
            f"{name}: a result of shape {shape} does not fit the NumPy array of shape "
            f"{target.shape}; assign it to a name instead, as in c = c - X"
        )
    return _evaluate(runtime, operands)


def _evaluate(runtime: Runtime, operands: Sequence[Any]) -> list[Any]:
    values = iter(compute(runtime, [operand for operand in operands if isinstance(operand, Node)]))
    return [next(values) if isinstance(operand, Node) else operand for operand in operands]


def overlap(test: Callable[[Any, Any], bool], a: Any, b: Any, max_work: Any = None) -> bool:
    """NumPy's `test`. Values leave as copies, so only borrowed memory is shared with NumPy."""
    if isinstance(a, Node) and isinstance(b, Node):
        return not {*leaves(a)}.isdisjoint(leaves(b))
    node, other = (a, b) if isinstance(a, Node) else (b, a)
    return any(
        isinstance(held.block, np.ndarray) and test(held.block, other)
        for leaf in leaves(node)
        if isinstance(op := leaf.op, Stored) and op.borrowed
        for held in op.blocks
    )
