"""The public functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from mgdense.array import Array, checked
from mgdense.expr.program import Precision
from mgdense.handle import (
    by_element,
    computed,
    eagerly,
    explained,
    lazily,
    multiplied,
    unwrapped,
    with_names,
)
from mgdense.ops import (
    compaction,
    elementwise,
    gathering,
    groups,
    joining,
    names,
    norms,
    products,
    top,
    validity,
)
from mgdense.ops.elementwise import as_node
from mgdense.ops.reductions import AxisLike, reduction
from mgdense.ops.validity import ValidityReport

Predicate = Callable[[Array], Array]


def compute(*arrays: Any) -> tuple[Any, ...]:
    """Evaluates arrays together, sharing passes over the data. Other values pass through."""
    ours = [array for array in arrays if isinstance(array, Array)]
    values = iter(computed(ours) if ours else ())
    return tuple(next(values)[()] if isinstance(array, Array) else array for array in arrays)


def explain(*arrays: Array) -> str:
    """What `compute` would do for these arrays together. Runs nothing."""
    return explained([*map(checked, arrays)], "fetch")


def _lazy(build: Callable[..., Any], *args: Any) -> Array:
    result: Array = lazily(build, *args)
    return result


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, lazily, with no overflow."""
    result: Array = by_element(elementwise.sigmoid, checked(x))
    return result


def dot(u: Any, v: Any) -> Array:
    """The inner product of two vectors: a lazy scalar, one pass."""
    return _lazy(lambda a, b: norms.dot(as_node(a), as_node(b)), u, v)


def vdot(x: Any, y: Any) -> Array:
    """The sum of `x * y` over two arrays of equal shape: a lazy scalar, one pass."""
    return _lazy(norms.vdot, x, y)


def squared_norm(x: Array, axis: AxisLike = None) -> Array:
    """The sum of squares, over all elements or along `axis`. Lazy, one pass."""
    return _lazy(norms.squared_norm, checked(x), axis)


def nrm1(x: Array, axis: AxisLike = None) -> Array:
    """The sum of magnitudes, over all elements or along `axis`. Lazy, one pass."""
    return _lazy(norms.nrm1, checked(x), axis)


def nrm2(x: Array, axis: AxisLike = None) -> Array:
    """The Euclidean norm, with no overflow or underflow on the way. Lazy, one pass."""
    return _lazy(norms.nrm2, checked(x), axis)


def nrm_max(x: Array, axis: AxisLike = None) -> Array:
    """The largest magnitude, or 0 of no elements. Lazy, one pass."""
    return _lazy(norms.nrm_max, checked(x), axis)


def gram(x: Array, *, precision: Precision | None = None) -> Array:
    """`x.T @ x`, from one triangle and so exactly symmetric. Lazy; replicated unless large."""
    result: Array = multiplied(products.gram, precision, checked(x))
    return result


def gemm(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = None,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: Precision | None = None,
) -> Array:
    """`alpha * op(A) @ op(B) + beta * C` as a new, lazy array. With `beta=0`, `C` is not read.

    Whichever of the three moves the fewest bytes stays in place; `explain()` names it.
    `precision` is the context's unless it is given: see `Context`.
    """
    result: Array = multiplied(products.gemm, precision, A, B, C, alpha, beta, trans_a, trans_b)
    return result


def gemv(
    A: Any, x: Any, y: Any = None, *, alpha: Any = 1, beta: Any = None, trans: bool = False
) -> Array:
    """`alpha * op(A) @ x + beta * y` as a new, lazy vector."""
    result: Array = multiplied(products.gemv, None, A, x, y, alpha, beta, trans)
    return result


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Array:
    """Joins arrays along an axis, lazily. Along the partitioned axis, their blocks line up."""
    result = _lazy(joining.concatenate, arrays, axis)
    return result._named(result._node, names.joined(arrays, axis, result.shape))


def _applied(name: str, function: Callable[..., Any], *arrays: Any) -> Array:
    unwrapped(arrays)
    if not callable(function):
        raise TypeError(
            f"{name} takes a function, such as lambda x: x > 0, got {type(function).__name__}"
        )
    result = function(*arrays)
    if not isinstance(result, Array):
        raise TypeError(
            f"the function given to {name} must return an array built from its arguments, "
            f"got {type(result).__name__}"
        )
    return result


def map_reduce(f: Callable[..., Array], op: Literal["sum", "min", "max"], *xs: Any) -> Array:
    """`op` over all elements of `f(*xs)`, fused into one lazy pass."""
    if not isinstance(op, str) or op not in ("sum", "min", "max"):
        raise ValueError(f"op must be 'sum', 'min' or 'max', got {op!r}")
    return _lazy(reduction, op, _applied("map_reduce", f, *xs))


def _flags(name: str, x: Array, pred: Predicate) -> Array:
    flags = _applied(name, pred, checked(x))
    lazily(compaction.check_flags, flags, x, name)
    return flags


def all_of(x: Array, pred: Predicate) -> Array:
    """Whether `pred` holds for every element: a lazy bool, one pass."""
    return _flags("all_of", x, pred).all()


def any_of(x: Array, pred: Predicate) -> Array:
    """Whether `pred` holds for some element: a lazy bool, one pass."""
    return _flags("any_of", x, pred).any()


def none_of(x: Array, pred: Predicate) -> Array:
    """Whether `pred` holds for no element: a lazy bool, one pass."""
    return (~_flags("none_of", x, pred)).all()


def all_finite(x: Array) -> Array:
    """Whether no element is NaN or infinite: a lazy bool, one pass."""
    return _lazy(elementwise.ufunc, "isfinite", checked(x)).all()


def validate(x: Array) -> ValidityReport:
    """Counts NaN and infinite values and finds the first. Runs at the call, in one pass."""
    report: ValidityReport = eagerly(validity.validate, checked(x))
    return report


def copy_if(x: Array, pred: Predicate) -> Array:
    """A vector of the elements for which `pred` holds, in row-major order. Runs at the call."""
    kept: Array = eagerly(compaction.select, _flags("copy_if", x, pred), x, "copy_if")
    return kept


def remove_if(x: Array, pred: Predicate) -> Array:
    """A vector of the elements for which `pred` fails, in row-major order. Runs at the call."""
    kept: Array = eagerly(compaction.select, ~_flags("remove_if", x, pred), x, "remove_if")
    return kept


def flatnonzero(mask: Array) -> Array:
    """The row-major positions of the elements that are not zero. Runs at the call."""
    found: Array = eagerly(compaction.flatnonzero, checked(mask))
    return found


def compress(mask: Any, *arrays: Any) -> Any:
    """The rows of each array where `mask` is true: a tuple if given several. Runs at the call."""
    if not arrays:
        raise TypeError("compress needs an array after the mask, as in mg.compress(mask, X)")
    runtime, nodes = unwrapped((mask, *arrays))
    flags, *sources = map(as_node, nodes)
    return _rows(runtime, arrays, compaction.compress(runtime, flags, sources, 0, "compress"))


def drop_nonfinite(*arrays: Any) -> Any:
    """The rows that are finite in every array: a tuple if given several. Runs at the call."""
    runtime, nodes = unwrapped(arrays)
    return _rows(runtime, arrays, compaction.drop_nonfinite(runtime, [*map(as_node, nodes)]))


def shuffle(*arrays: Any, seed: int) -> Any:
    """The rows of each array in one random order, lazily: a tuple if given several.

    The order is `ctx.permutation(len(X), seed=seed)`, whatever the layouts. Each evaluation moves
    the rows, none more than once, so `persist()` a result that is read often.

    >>> X, y = mg.shuffle(X, y, seed=0)
    """
    runtime, nodes = unwrapped(arrays)
    return _rows(runtime, arrays, gathering.shuffle([*map(as_node, nodes)], seed))


def topk(x: Array, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest, or smallest, values along `axis` and their indices, best first.

    Ties go to the lower index, and NaN counts as the largest. It is lazy and takes one pass, which
    `mg.compute(values, indices)` shares. Elementwise work and products are fused in.

    >>> scores, rows = mg.compute(*mg.topk(X @ query, 10))
    """
    values, indices = eagerly(top.topk, checked(x), k, axis, largest)
    return with_names((values, indices), names.along, x, axis)  # type: ignore[no-any-return]


def group_reduce(
    x: Any,
    labels: Any,
    op: Literal["sum", "mean", "var", "min", "max", "count"] = "sum",
    *,
    n_groups: int | None = None,
) -> Array:
    """`op` over the rows of `x` that share a label: a row for each label from 0.

    `labels` holds an integer for each row, and is checked at the call. `n_groups` is one more than
    the largest unless it is given. An empty group's sum and count are 0, and the rest NaN. The
    result is lazy, and takes one pass, or two for "var".

    >>> centres = mg.group_reduce(X, labels, "mean")
    """
    result: Array = eagerly(groups.group_reduce, x, labels, op, n_groups)
    return result if op == "count" else result._named(result._node, names.after_row_filter(x))


def _rows(runtime: Any, sources: tuple[Any, ...], nodes: list[Any]) -> Array | tuple[Array, ...]:
    kept = tuple(
        Array(runtime, node)._named(node, names.after_row_filter(source))
        for source, node in zip(sources, nodes, strict=True)
    )
    return kept if len(kept) > 1 else kept[0]
