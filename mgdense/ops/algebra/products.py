"""Matrix products."""

from __future__ import annotations

from typing import get_args

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import HALVES, TYPES
from mgdense.expr.formula import Precision
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.ops import client_vectors, views
from mgdense.ops.algebra import norms
from mgdense.ops.arguments import check_choice
from mgdense.ops.client_vectors import is_small
from mgdense.ops.creation import constant
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, scalar, ufunc, where
from mgdense.plan.passes import is_tall
from mgdense.primitives.products.operations import Product


def checked_precision(precision: Precision) -> Precision:
    check_choice(precision, "precision", get_args(Precision))
    return precision


def matmul(x: Operand, y: Operand, precision: Precision) -> Node:
    """`x @ y`, in the layout that is cheapest by itself. The planner suits it to its reader."""
    a, b = as_node(x), as_node(y)
    dtype = a.dtype if a.dtype == b.dtype and a.dtype not in HALVES else common_type(x, y)
    if not a.ndim or not b.ndim:
        raise ShapeError(f"@ takes vectors and matrices, got shapes {a.shape} and {b.shape}; use *")
    if a.shape[-1] != b.shape[0]:
        raise ShapeError(
            f"cannot multiply shapes {a.shape} and {b.shape}: the inner dimension k is "
            f"{a.shape[-1]} on the left and {b.shape[0]} on the right"
        )
    if a.ndim == b.ndim == 1:
        return norms.dot(cast(a, dtype), cast(b, dtype))
    # Every block of the matrix needs all of such a vector.
    if a.layout.axis == 0 and is_small(b):
        b = client_vectors.gather(b)
    elif b.layout.axis == 1 and is_small(a):
        a = client_vectors.gather(a)
    elif a.ndim == 1 and is_tall(b.layout):
        a = client_vectors.move_to_rows(a, b.layout)
    elif b.ndim == 1 and (matrix := views.transpose_source(a)) and is_tall(matrix.layout):
        b = client_vectors.move_to_rows(b, matrix.layout)
    working = TYPES[dtype].arithmetic
    left, right = a if a.ndim == 2 else views.as_row(a), b if b.ndim == 2 else views.as_column(b)
    if not a.dtype == b.dtype == working:
        left, right = cast(left, working), cast(right, working)
    symmetric = a.ndim == b.ndim and (
        views.transpose_source(a) is b or views.transpose_source(b) is a
    )
    product = cast(Product.of(left, right, symmetric, precision), dtype)
    if a.ndim == b.ndim:
        return product
    vector = views.as_vector(product, 1 if a.ndim == 1 else 0)
    # A solver reads such a vector next, so it comes to the client, unless a row pass can use it.
    shrinks = vector.size < b.shape[0] and a.ndim == 2 and not is_tall(a.layout)
    is_split = vector.layout.axis is not None
    if is_split and (shrinks or vector.size == b.shape[0]) and is_small(vector):
        return views.relayout(client_vectors.gather(vector), vector.layout)
    return vector


def gram(x: Node, precision: Precision) -> Node:
    if x.ndim != 2:
        raise ShapeError(f"gram takes a matrix, got shape {x.shape}; v[:, None] makes one")
    return matmul(views.transpose(x), x, precision)


def gemm(
    a: Operand,
    b: Operand,
    trans_a: bool,
    trans_b: bool,
    addend: Operand | None,
    alpha: Operand,
    beta: Operand | None,
    precision: Precision,
    function: str = "gemm",
) -> Node:
    """`alpha * a @ b + beta * addend`. For the `function` "gemv", `b` and `addend` are vectors."""
    a = _matrix(a, trans_a, function, "A")
    b, name = (as_node(b), "y") if function == "gemv" else (_matrix(b, trans_b, function, "B"), "C")
    if function == "gemv" and b.shape != a.shape[1:]:
        raise ShapeError(
            f"gemv: k is {a.shape[1]} in op(A) of shape {a.shape}, but x has shape "
            f"{b.shape}; it must be a vector of k entries, or check trans"
        )
    if a.shape[1] != b.shape[0]:
        raise ShapeError(
            f"gemm: k is {a.shape[1]} in op(A) of shape {a.shape} and {b.shape[0]} in "
            f"op(B) of shape {b.shape}; check trans_a and trans_b"
        )
    alpha, beta = scalar(alpha, "alpha"), scalar(beta, "beta")
    c = None if addend is None else as_node(addend)
    if c is None and not (beta is None or _equals(beta, 0)):
        raise ValueError(f"{function}: beta was given with no {name} to scale; pass {name} too")
    if c is not None and beta is None:
        raise ValueError(f"{function}: giving {name} needs a beta; beta=1 adds the product to it")
    if c is not None and c.shape != (shape := (a.shape[0], *b.shape[1:])):
        sizes = zip("mn", c.shape, shape, strict=False)
        wrong = [f"{size} is {x} there and {y} in the product" for size, x, y in sizes if x != y]
        detail = f": {', and '.join(wrong)}" if c.ndim == len(shape) else ""
        raise ShapeError(f"{function}: {name} has shape {c.shape} and the product {shape}{detail}")
    result = matmul(a, b, precision)
    if c is not None and c.placement is not ON_CLIENT:  # the client's C moves instead
        result = views.relayout(result, c.layout)
    if not a.shape[1] or _equals(alpha, 0):  # as in BLAS, A and B are then not read
        result = constant(0, common_type(result, _as_factor(alpha, result)), result.layout)
    elif not _equals(alpha, 1):
        result = ufunc("multiply", _as_factor(alpha, result), result)
    if c is None:
        return result
    if _equals(beta, 0):  # then C is not read, and its NaNs do not matter
        return cast(result, common_type(result, c))
    scaled = ufunc("multiply", _as_factor(beta, c), c)
    if isinstance(beta, Node):
        scaled = where(ufunc("equal", beta, 0), 0, scaled)
    return ufunc("add", result, scaled)


def _matrix(operand: Operand, transposed: bool, function: str, name: str) -> Node:
    node = as_node(operand)
    if transposed not in (False, True):
        raise TypeError(
            f"{function}: whether to transpose {name} is True or False, got {transposed!r}"
        )
    if node.ndim != 2:
        raise ShapeError(
            f"{function}: {name} must be a matrix, got shape {node.shape}; @ takes vectors"
        )
    return views.transpose(node) if transposed else node


def _equals(scalar: Operand, number: int) -> bool:
    return not isinstance(scalar, Node) and bool(scalar == number)


def _as_factor(scalar: Operand, matrix: Node) -> Operand:
    """As in BLAS, a factor takes a real matrix's type: a float64 alpha does not widen float32."""
    return as_node(scalar, kind.real) if (kind := TYPES[matrix.dtype]).is_real else scalar
