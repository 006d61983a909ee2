import tracemalloc

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import LAYOUTS, check, check_all, each_float, each_layout, sample


@each_layout
@each_float
def test_tall_products(ctx, layout, dtype):
    a, b, w = sample(dtype=dtype), sample(dtype=dtype, seed=1), sample((9, 4), dtype)
    x = ctx.asarray(a, **layout)
    pairs = [(x.T @ ctx.asarray(b, **other), a.T @ b) for other in LAYOUTS.values()]
    pairs += [
        (x @ w, a @ w),
        (x @ ctx.asarray(w, partition="replicated", order="F"), a @ w),
        (x @ w[:, 0], a @ w[:, 0]),
        (b[:, 0] @ x, b[:, 0] @ a),
        (x.T @ x[:, 2], a.T @ a[:, 2]),
        (x @ x.T, a @ a.T),
        (x[::2, 1:] @ w[1:], a[::2, 1:] @ w[1:]),
        ((x + 1).T @ (2 * x), (a + 1).T @ (2 * a)),
    ]
    check_all(pairs, scale=10)


@each_float
@pytest.mark.parametrize("order", "CF")
def test_gram_of_a_long_lazy_matrix(ctx, dtype, order):
    a = sample((20_011, 150), dtype)
    x = ctx.asarray(a, order=order, parts=(17_000, 0, 3011))
    wide = a.astype(np.float64)
    z, standard = (
        (x - x.mean(axis=0)) / x.std(axis=0),
        (wide - wide.mean(axis=0)) / wide.std(axis=0),
    )
    for gram, source in zip(mg.compute(mg.gram(x), z.T @ z), (wide, standard), strict=True):
        check(gram, (source.T @ source).astype(dtype), scale=len(a))
        check(gram, gram.T, exact=True)
    check(x.T @ x[:, 0], (wide.T @ wide[:, 0]).astype(dtype), scale=len(a))


@pytest.mark.parametrize("left", ["rows", "cols"])
@pytest.mark.parametrize("right", ["rows", "cols"])
def test_no_row_is_counted_twice(ctx, left, right):
    products = [
        ctx.ones((6, 7), partition=left, parts=p).persist()
        @ ctx.ones((7, 6), partition=right, parts=q)
        for p in (2, 3, 4)
        for q in (2, 3, 4)
    ]
    check_all([(product, np.full((6, 6), 7.0)) for product in products])


def test_integer_and_bool_products_are_exact(ctx):
    a = np.array([[2**31 + 1, 3], [5, 2**30 + 7], [1, 1]])
    x = ctx.asarray(a, parts=2)
    check_all([(x.T @ x, a.T @ a), (x @ a.T, a @ a.T), ((x > 4).T @ (x > 2), (a > 4).T @ (a > 2))])


def test_shape_errors_come_at_the_call(cpu):
    with pytest.raises(mg.ShapeError, match=r"\(4, 1\) and \(5, 2\)"):
        cpu.ones((4, 1)) @ cpu.ones((5, 2))


def test_scratch_does_not_grow_with_the_blocks(cpu):
    def peak(parts):
        x = cpu.asarray(sample((2000, 300)), parts=parts)
        tracemalloc.start()
        (x.T @ x).compute()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(200) < 1.15 * peak(100) < 25 * 300 * 300 * 8
