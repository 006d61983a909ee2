"""The public functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from mgdense.arrays.array import Array, checked, precision_of
from mgdense.arrays.columns import names
from mgdense.arrays.columns.checks import ELEMENTWISE, JOIN, PAIRWISE, PRODUCT, Rule
from mgdense.arrays.handle import call, fetch, roots, runtime_of, unwrapped
from mgdense.eager import validity
from mgdense.eager.indexing import compaction
from mgdense.eager.ordering import groups
from mgdense.eager.ordering.topk import select_topk
from mgdense.eager.validity import ValidityReport
from mgdense.evaluation import evaluator
from mgdense.expr.formula import Precision
from mgdense.ops import elementwise
from mgdense.ops.algebra import norms, products
from mgdense.ops.arguments import check_choice
from mgdense.ops.elementwise import as_node
from mgdense.ops.indexing import gathering
from mgdense.ops.indexing.keys import check_flags
from mgdense.ops.reductions import AxisLike, reduction
from mgdense.ops.shapes import joining

Predicate = Callable[[Array], Array]


def compute(*arrays: Any) -> tuple[Any, ...]:
    """Evaluates `arrays` together, and gives a tuple of NumPy values. Others pass through.

    Reductions of one matrix share a pass over it, and all the results come to the client.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> print(*mg.compute(X.min(), X.max()))
    -4.0 12.0
    """
    ours = [array for array in arrays if isinstance(array, Array)]
    values = iter(fetch(ours) if ours else ())
    return tuple(next(values)[()] if isinstance(array, Array) else array for array in arrays)


def persist(*arrays: Any) -> tuple[Any, ...]:
    """Evaluates `arrays` together, and gives a tuple of persisted arrays. Others pass through.

    They share passes and repeated work, as in `compute`. Large results stay on the workers.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> sums, peaks = mg.persist(X.sum(axis=1), X.max(axis=1))
    >>> print(sums, peaks)
    [-1. 12.] [ 3. 12.]
    """
    ours = [array for array in arrays if isinstance(array, Array)]
    if len(ours) < 2:  # one array may be updated in place
        made = iter([array.persist() for array in ours])
    else:
        made = map(Array._like, ours, evaluator.keep(*roots(ours)))
    return tuple(next(made) if isinstance(array, Array) else array for array in arrays)


def explain(*arrays: Array) -> str:
    """The plan by which `compute` would evaluate `arrays`, as text. It runs nothing.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> "Passes: 1" in mg.explain(X.min(), X.max())
    True
    """
    return evaluator.explain(*roots([*map(checked, arrays)]), "fetch")


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))` for each element, with no overflow. It is lazy, and takes no pass of its
    own.

    >>> print(mg.sigmoid(ctx.asarray([-1000.0, 0.0])))
    [0.  0.5]
    """
    return call(elementwise.sigmoid, checked(x), rule=ELEMENTWISE)


def dot(u: Any, v: Any) -> Array:
    """The inner product of the vectors `u` and `v`. It is lazy, and takes one pass.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> float(mg.dot(v, v))
    169.0
    """
    return call(norms.dot, u, v, rule=PAIRWISE)


def vdot(x: Any, y: Any) -> Array:
    """The sum of `x * y`, for two arrays of equal shape. It is lazy, and takes one pass.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> float(mg.vdot(X, X))
    169.0
    """
    return call(norms.vdot, x, y, rule=PAIRWISE)


def squared_norm(x: Array, axis: AxisLike = None) -> Array:
    """The sum of squares. `axis` is as for `nrm2`. It is lazy, and takes one pass.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> print(mg.squared_norm(X, axis=1))
    [ 25. 144.]
    """
    return call(norms.squared_norm, checked(x), axis)


def nrm1(x: Array, axis: AxisLike = None) -> Array:
    """The sum of absolute values. `axis` is as for `nrm2`. It is lazy, and takes one pass.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> float(mg.nrm1(X))
    19.0
    """
    return call(norms.nrm1, checked(x), axis)


def nrm2(x: Array, axis: AxisLike = None) -> Array:
    """The Euclidean norm, with no overflow or underflow on the way.

    `axis` is 0 for a value for each column, 1 for each row, or None for one of all the elements. It
    is lazy, and takes one pass over `x`.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> float(mg.nrm2(X))
    13.0
    """
    return call(norms.nrm2, checked(x), axis)


def nrm_max(x: Array, axis: AxisLike = None) -> Array:
    """The largest absolute value, or 0 of no elements. `axis` and the cost are as for `nrm2`.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> print(mg.nrm_max(X, axis=1))
    [ 4. 12.]
    """
    return call(norms.nrm_max, checked(x), axis)


def gram(x: Array, *, precision: Precision | None = None) -> Array:
    """`x.T @ x`, exactly symmetric.

    `precision` is "auto", "highest" or "tf32", and by default the context's. It is lazy, and takes
    half the work of a general product.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> mg.gram(X).compute().tolist()
    [[9.0, -12.0], [-12.0, 160.0]]
    """
    return Array(checked(x)._runtime, products.gram(x._operand(), precision_of(precision, x)))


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
    """`alpha * A @ B + beta * C`, as a new, lazy matrix.

    `trans_a` and `trans_b` transpose `A` and `B` first. Giving `C` needs a `beta`, and with
    `beta=0` it is not read. `precision` is "auto", "highest" or "tf32", and by default the
    context's. Of the three matrices, the one that would cost most to move stays in place.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> mg.gemm(X, X, np.eye(2), beta=100, trans_b=True).compute().tolist()
    [[125.0, -48.0], [-48.0, 244.0]]
    """
    chosen = precision_of(precision, A, B, C, alpha, beta)
    return call(products.gemm, A, B, trans_a, trans_b, C, alpha, beta, chosen, rule=PRODUCT)


def gemv(
    A: Any, x: Any, y: Any = None, *, alpha: Any = 1, beta: Any = None, trans: bool = False
) -> Array:
    """`alpha * A @ x + beta * y`, as a new, lazy vector.

    `trans` transposes `A` first. Giving `y` needs a `beta`. It takes one pass over `A`.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> print(mg.gemv(X, np.ones(2), alpha=2))
    [-2. 24.]
    """
    chosen = precision_of(None, A, x, y, alpha, beta)
    return call(products.gemm, A, x, trans, False, y, alpha, beta, chosen, "gemv", rule=PRODUCT)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Array:
    """Joins `arrays` along `axis`, lazily. Some may be NumPy's.

    Along the partitioned axis, the result has the blocks of each in turn. It is a copy once it is
    stored.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> mg.concatenate([X, np.ones((1, 2))]).shape
    (3, 2)
    """
    return call(joining.concatenate, arrays, axis, rule=JOIN)


def _apply(name: str, function: Callable[..., Any], *arrays: Any) -> Array:
    runtime_of(arrays)  # refuses arrays of different contexts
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
    """`op`, which is "sum", "min" or "max", over all elements of `f(*xs)`.

    `f` is written with operators and NumPy functions. It is lazy, and takes one pass that stores
    nothing.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> float(mg.map_reduce(lambda a, b: abs(a - b), "max", v, 1))
    11.0
    """
    check_choice(op, "op", ("sum", "min", "max"))
    return call(reduction, op, _apply("map_reduce", f, *xs))


def _flags(name: str, x: Array, pred: Predicate) -> Array:
    flags = _apply(name, pred, checked(x))
    call(check_flags, flags, x, name)
    return flags


def all_of(x: Array, pred: Predicate) -> Array:
    """Whether `pred` holds for every element of `x`. It is lazy, and takes one pass.

    `pred` is a function from an array to bools of its shape, written with operators and NumPy
    functions.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> bool(mg.all_of(v, lambda x: x > 0))
    False
    """
    return _flags("all_of", x, pred).all()


def any_of(x: Array, pred: Predicate) -> Array:
    """Whether `pred` holds for some element of `x`. `pred` and the cost are as for `all_of`.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> bool(mg.any_of(v, lambda x: x > 0))
    True
    """
    return _flags("any_of", x, pred).any()


def none_of(x: Array, pred: Predicate) -> Array:
    """Whether `pred` holds for no element of `x`. `pred` and the cost are as for `all_of`.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> bool(mg.none_of(v, np.isnan))
    True
    """
    return (~_flags("none_of", x, pred)).all()


def all_finite(x: Array) -> Array:
    """Whether no element of `x` is NaN or infinite. It is lazy, and takes one pass.

    >>> bool(mg.all_finite(ctx.asarray([1.0, np.inf])))
    False
    """
    finite: Array = call(elementwise.ufunc, "isfinite", checked(x))
    return finite.all()


def validate(x: Array) -> ValidityReport:
    """Counts the NaN and infinite values of `x`, and finds the first. It runs at the call, in one
    pass.

    >>> print(mg.validate(ctx.asarray([[1.0, np.nan]])))
    1 NaN, 0 +inf, 0 -inf; the first at (0, 1)
    """
    return call(validity.validate, checked(x)._runtime, x)


def copy_if(x: Array, pred: Predicate) -> Array:
    """A vector of the elements of `x` for which `pred` holds, in row-major order.

    `pred` is a function from an array to bools of its shape, written with operators and NumPy
    functions. It runs at the call, in one or two passes.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> print(mg.copy_if(v, lambda x: x > 0))
    [ 3. 12.]
    """
    return call(compaction.select, checked(x)._runtime, _flags("copy_if", x, pred), x, "copy_if")


def remove_if(x: Array, pred: Predicate) -> Array:
    """A vector of the elements of `x` for which `pred` fails. The rest is as for `copy_if`.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> print(mg.remove_if(v, lambda x: x > 0))
    [-4.]
    """
    flags = _flags("remove_if", x, pred)
    return call(compaction.select, x._runtime, ~flags, x, "remove_if")


def flatnonzero(mask: Array) -> Array:
    """The row-major positions where `mask` is not zero. It runs at the call, in one pass.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> print(mg.flatnonzero(v > 0))
    [0 2]
    """
    return call(compaction.flatnonzero, checked(mask)._runtime, mask)


def compress(mask: Any, *arrays: Any) -> Any:
    """The rows of each of `arrays` where the vector `mask` is true: a tuple if given several.

    It runs at the call, and copies those rows on their own workers.

    >>> X = ctx.asarray([[3.0, -4.0], [0.0, 12.0]])
    >>> print(*mg.compress(X[:, 0] > 0, X, ctx.arange(2)))
    [[ 3. -4.]] [0]
    """
    if not arrays:
        raise TypeError("compress needs an array after the mask, as in mg.compress(mask, X)")
    runtime, nodes = unwrapped((mask, *arrays))
    flags, *sources = map(as_node, nodes)
    return _rows(runtime, arrays, compaction.compress(runtime, flags, sources, 0, "compress"))


def drop_nonfinite(*arrays: Any) -> Any:
    """The rows that have no NaN or infinity in any of `arrays`: a tuple if given several.

    It runs at the call, and takes a pass and a copy of those rows.

    >>> print(*mg.drop_nonfinite(ctx.asarray([[1.0], [2.0]]), ctx.asarray([np.nan, 5.0])))
    [[2.]] [5.]
    """
    runtime, nodes = unwrapped(arrays)
    return _rows(runtime, arrays, compaction.drop_nonfinite(runtime, [*map(as_node, nodes)]))


def shuffle(*arrays: Any, seed: int) -> Any:
    """The rows of each array in one random order, lazily: a tuple if given several.

    The order is `ctx.permutation(len(X), seed=seed)`, whatever the layouts. Each evaluation moves
    the rows, none more than once, so `persist()` a result that is read often.

    >>> X, y = mg.shuffle(ctx.eye(5), ctx.arange(5), seed=0)
    >>> np.array_equal(X.argmax(axis=1), y)
    True
    """
    runtime, nodes = unwrapped(arrays)
    return _rows(runtime, arrays, gathering.shuffle([*map(as_node, nodes)], seed))


def topk(x: Array, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest, or smallest, values along `axis` and their indices, best first.

    Ties go to the lower index, and NaN counts as the largest. It is lazy and takes one pass, which
    `mg.compute(values, indices)` shares. Elementwise work and products are fused in.

    >>> v = ctx.asarray([3.0, -4.0, 12.0])
    >>> print(*mg.topk(v, 2))
    [12.  3.] [2 0]
    """
    build = partial(select_topk, checked(x)._runtime)
    return call(build, x, axis, k, largest, rule=Rule(names=names.along))


def group_reduce(
    x: Any,
    labels: Any,
    op: Literal["sum", "mean", "var", "min", "max", "count"] = "sum",
    *,
    n_groups: int | None = None,
) -> Array:
    """`op` over the rows of `x` that share a label: a row for each label from 0.

    `labels` holds an integer for each row, and is checked at the call. `n_groups` is one more than
    the largest unless it is given. An empty group's sum and count are 0, and the rest NaN. "min"
    and "max" of int64 are exact. The result is lazy, and takes one pass, or two for "var".

    >>> print(mg.group_reduce(ctx.asarray([1.0, 10.0, 3.0]), np.array([0, 1, 0]), "mean"))
    [ 2. 10.]
    """
    runtime, nodes = unwrapped((x, labels, op, n_groups))
    node = groups.group_reduce(runtime, *nodes)
    return Array(runtime, node, named=None if op == "count" else names.after_row_filter(x))


def _rows(runtime: Any, sources: tuple[Any, ...], nodes: list[Any]) -> Array | tuple[Array, ...]:
    kept = tuple(
        Array(runtime, node, named=names.after_row_filter(source))
        for source, node in zip(sources, nodes, strict=True)
    )
    return kept if len(kept) > 1 else kept[0]
