import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgdense as mg
from mgdense.expr.dtypes import widened
from mgdense.expr.elementwise import UFUNC_NAMES
from tests.helpers import (
    DTYPES,
    LAYOUTS,
    check,
    check_all,
    each_layout,
    examples,
    layouts,
    sample,
    shapes,
    special_values,
)


def check_special(actual, expected):
    check(
        actual, expected, scale=0 if expected.dtype.kind != "f" else np.finfo(expected.dtype).tiny
    )
    zeros = expected == 0
    np.testing.assert_array_equal(np.asarray(actual)[zeros], 0)
    return np.signbit(np.asarray(actual)[zeros]), np.signbit(expected[zeros])


@pytest.mark.parametrize("name", sorted(UFUNC_NAMES))
def test_ufunc_on_special_values(embedded, name):
    ufunc = getattr(np, name)
    for dtype in DTYPES:
        values = special_values(dtype)
        args = [grid.ravel() for grid in np.meshgrid(*[values] * ufunc.nin)]
        if name == "ldexp":
            args[1] = np.resize(np.array([0, 3, -200, 2000, -5], np.int32), args[0].shape)
        if name == "power" and values.dtype.kind == "i":
            args[1] = np.abs(args[1] % 70)
        arrays = [embedded.asarray(arg) for arg in args]
        try:
            loop = ufunc.resolve_dtypes((*(arg.dtype for arg in args), None))
        except TypeError:
            with pytest.raises(TypeError):
                ufunc(*arrays)
            continue
        with np.errstate(all="ignore"):
            expected = ufunc(*(arg.astype(widened(t)) for arg, t in zip(args, loop, strict=False)))
            expected = expected.astype(widened(expected.dtype))
        signs, expected_signs = check_special(ufunc(*arrays).compute(), expected)
        if name not in ("maximum", "minimum", "fmax", "fmin"):  # NumPy's own varies by processor
            np.testing.assert_array_equal(signs, expected_signs)


@pytest.mark.parametrize("source", DTYPES)
def test_astype(embedded, source):
    values = special_values(source)
    for target in DTYPES:
        kept = values[np.abs(values) < 100] if np.dtype(target).kind == "i" else values
        with np.errstate(all="ignore"):
            check(embedded.asarray(kept).astype(target), kept.astype(target), exact=True)


def test_operators_with_scalars_on_either_side(embedded):
    names = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"
    for a, operations in [
        (np.abs(sample(dtype=np.float32)) + 0.5, names),
        (np.abs(sample(dtype=np.int32)) % 9 + 1, "floordiv and_ or_ xor lshift rshift"),
    ]:
        x = embedded.asarray(a)
        for apply in (getattr(operator, name) for name in operations.split()):
            check_all([(apply(x, 3), apply(a, 3)), (apply(3, x), apply(3, a))])
    check_all([(-x, -a), (+x, a), (abs(-x), a), (~x, ~a), (x**2, a**2)])


def test_result_types_are_numpys(cpu):
    others = [
        True,
        2,
        2.5,
        np.float32(2),
        np.float64(2),
        np.int8(2),
        np.ones(3, np.int8),
        [1, 2, 3],
    ]
    for dtype, other in itertools.product(DTYPES, others):
        a = sample(3, dtype)
        x = cpu.asarray(a)
        for expression in (
            lambda v, w: v * w,
            lambda v, w: w / (v + 11),
            lambda v, w: np.where(v, v, w),
        ):
            with np.errstate(all="ignore"):
                expected = expression(a, other)
            check(expression(x, other), expected.astype(widened(expected.dtype)))
    small = cpu.asarray(np.array([5], np.int32))
    assert (small < 2**40).all() and (small > -(2**70)).all()
    with pytest.raises(OverflowError):
        small + 2**40
    with pytest.raises(ValueError, match="negative power"):
        small**-1


@each_layout
def test_operands_are_aligned(ctx, layout):
    a, b = sample(), sample(seed=1)
    x = ctx.asarray(a, **layout)
    check_all(
        [(2 * x + ctx.asarray(b, **other), 2 * a + b) for other in LAYOUTS.values()], exact=True
    )


@each_layout
def test_broadcasting(ctx, layout):
    a, row, column = sample(), sample(9, seed=1), sample(23, seed=2)
    x, u, v = ctx.asarray(a, **layout), ctx.asarray(row, parts=(2, 7)), ctx.asarray(column, parts=3)
    pairs = [
        (x - u, a - row),
        (row - x, row - a),
        (x * v[:, None], a * column[:, None]),
        (v[:, None] + u, column[:, None] + row),
        (x[:1] + x, a[:1] + a),
        (np.where(x > 0, u, 0.0), np.where(a > 0, row, 0.0)),
        ((x - x.mean(axis=0)) / x.std(axis=0), (a - a.mean(axis=0)) / a.std(axis=0)),
        (x / x.max(axis=1, keepdims=True), a / a.max(axis=1, keepdims=True)),
        (np.clip(x, -0.5, 0.5), np.clip(a, -0.5, 0.5)),
    ]
    check_all(pairs)


def test_any_shapes_and_layouts(ctx):
    @settings(max_examples=examples(ctx, 120))
    @given(shapes, st.data())
    def run(shape, data):
        a, b = sample(shape, np.float32), sample(shape[::-1], np.float32, seed=1)
        x, y = (ctx.asarray(v, **data.draw(layouts(v.shape))) for v in (a, b))
        check((x * y.T + x).persist(), a * b.T + a, exact=True)

    run()


def test_sigmoid_does_not_overflow(embedded):
    x = embedded.asarray([-1000, -30, 0, 30, 1000.0])
    check(mg.sigmoid(x), [0, 1 / (1 + np.exp(30)), 0.5, 1 / (1 + np.exp(-30)), 1], scale=0)


def test_numpy_operands_are_snapshots(ctx):
    a = np.ones(4)
    y = ctx.zeros(4) + a
    a[:] = 5
    check(y, np.ones(4))


def test_long_chains_stay_bounded(ctx):
    x = ctx.zeros(5, parts=2)
    for _ in range(400):
        x = x + 1
    check(x, np.full(5, 400.0))


@pytest.mark.parametrize(
    "advance",
    [
        lambda x, other: x @ np.eye(3),
        lambda x, other: x.map_blocks(abs),
        lambda x, other: (other * x).T.T if x.partition == "rows" else x.repartition("rows", 2),
        lambda x, other: x / x.max(axis=1, keepdims=True),
    ],
)
def test_deep_chains_of_any_operation(cpu, advance):
    x, other = cpu.ones((4, 3), parts=2), cpu.ones((4, 3), partition="cols", parts=2).persist()
    for _ in range(200):
        x = advance(x, other)
        check(x, np.ones((4, 3)))


def test_nested_views_do_not_multiply_the_program(embedded):
    x = embedded.asarray(np.ones(1 << 20))
    while len(x) > 1:
        x = x[::2] + x[1::2]
    assert float(x) == 1 << 20


@each_layout
def test_map_blocks(ctx, layout):
    a = sample()
    x = ctx.asarray(a, **layout)
    library = "cupy" if ctx.device == "cuda" else "numpy"
    doubled = x.map_blocks(lambda block: block * 2 * (type(block).__module__ == library))
    check_all(
        [(doubled + 1, a * 2 + 1), (x.map_blocks(lambda block: block > 0, dtype=bool), a > 0)]
    )


def test_map_blocks_errors_reach_the_caller(ctx):
    x = ctx.asarray(sample(), parts=2)
    with pytest.raises(mg.ShapeError, match="keep the shape"):
        x.map_blocks(lambda block: block[:1]).persist()
    with pytest.raises(TypeError, match="dtype="):
        x.map_blocks(lambda block: block > 0).compute()
    with pytest.raises(ZeroDivisionError):
        x.map_blocks(lambda block: 1 // 0).sum().compute()
    check(x, sample())


def test_errors_come_at_the_call(cpu):
    x = cpu.ones((4, 3))
    with pytest.raises(mg.ShapeError, match=r"\(4, 3\) and \(4,\)"):
        x + cpu.ones(4)
    for unsupported in (np.sort_complex, np.linalg.eigvals, np.add.accumulate):
        with pytest.raises(TypeError, match="not supported"):
            unsupported(x)
    with pytest.raises(TypeError, match="not supported"):
        x + 1j


def test_each_map_blocks_call_runs_once(ctx):
    def add_noise(block):
        return block + np.random.default_rng().random()

    x = ctx.zeros((4, 2), parts=2).persist()
    first, second = x.map_blocks(add_noise), x.map_blocks(add_noise)
    draws = [*mg.compute(first, second), *mg.compute(first, second)]
    draws += [ctx.asarray(noisy.to_dask()).compute() for noisy in (first, second)]
    assert len(np.unique(draws)) == 4 and np.array_equal(draws, draws[:2] * 3)
    assert (first != second).all() and (first == first).all()
