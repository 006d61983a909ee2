import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgdense as mg
from tests.helpers import (
    LAYOUTS,
    check_all,
    each_dtype,
    each_float,
    each_layout,
    examples,
    layouts,
    sample,
    shapes,
)

METHODS = ["sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"]
NAN_FORMS = [f"nan{name}" for name in METHODS[:8]]
AXES = [None, 0, 1]
NORMS = {
    mg.squared_norm: lambda a, axis: (a * a).sum(axis),
    mg.nrm1: lambda a, axis: np.abs(a).sum(axis),
    mg.nrm2: lambda a, axis: np.sqrt((a * a).sum(axis)),
    mg.nrm_max: lambda a, axis: np.abs(a).max(axis, initial=0),
}


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return function(*args, **kwargs)


@each_layout
@each_dtype
def test_methods(ctx, layout, dtype):
    a = sample(dtype=dtype)
    x = ctx.asarray(a, **layout)
    calls = [(name, axis) for name in METHODS for axis in AXES]
    check_all([(getattr(x, name)(axis=axis), getattr(a, name)(axis=axis)) for name, axis in calls])


@each_layout
@each_float
def test_norms(ctx, layout, dtype):
    a, b = sample(dtype=dtype), sample(dtype=dtype, seed=1)
    x, y = ctx.asarray(a, **layout), ctx.asarray(b, parts=2)
    check_all([(norm(x, axis), wanted(a, axis)) for norm, wanted in NORMS.items() for axis in AXES])
    pairs = [
        (mg.vdot(x, y), np.vdot(a, b)),
        (mg.dot(x[:, 1], b[:, 2]), a[:, 1] @ b[:, 2]),
        (mg.map_reduce(lambda u, v: abs(u - v), "max", x, y), np.abs(a - b).max()),
        (mg.map_reduce(lambda u: u * u, "sum", x), (a * a).sum()),
    ]
    check_all(pairs, scale=10)


@each_layout
def test_nan_propagates_or_is_skipped(ctx, layout):
    a = sample()
    a[[2, 9, 9, 22], [3, 0, 3, 8]] = np.nan
    a[5, 5] = np.inf
    x = ctx.asarray(a, **layout)
    functions = [getattr(np, name) for name in METHODS + NAN_FORMS]
    check_all([(f(x, axis=axis), quietly(f, a, axis=axis)) for f in functions for axis in AXES])
    check_all([(norm(x, axis), wanted(a, axis)) for norm, wanted in NORMS.items() for axis in AXES])


def test_keywords(ctx):
    a = sample()
    x = ctx.asarray(a, **LAYOUTS["rows-C"])
    calls = [
        lambda v: v.var(axis=0, ddof=1),
        lambda v: np.std(v, axis=-1, ddof=2, keepdims=True),
        lambda v: np.sum(v, axis=(0, 1), keepdims=True),
        lambda v: v.max(0, keepdims=True),
        lambda v: v[:, 0].argmin(axis=0),
        lambda v: v.prod(axis=1),
        lambda v: v.astype(np.float32).sum(dtype=np.float64),
        lambda v: np.count_nonzero(v > 0, axis=1),
        lambda v: v.sum().sum(),
    ]
    check_all([(call(x), call(a)) for call in calls], scale=10)
    with pytest.raises(mg.ShapeError, match=r"axis 2.*\(23, 9\)"):
        x.sum(axis=2)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(40_000, 7), (9000, 100), (300, 1001), (5, 70_001), (70_000, 1)])
def test_shapes_that_take_several_tiles_and_thread_blocks(embedded, shape, order):
    a = sample(shape)
    x = embedded.asarray(a, order=order)
    calls = [(name, axis) for name in ("sum", "var", "argmax") for axis in AXES]
    check_all([(getattr(x, n)(axis), getattr(a, n)(axis)) for n, axis in calls], scale=a.size**0.5)


def test_a_large_result_is_merged_on_the_workers(ctx):
    x = ctx.random((2_200_000, 3), seed=2, partition="cols", parts=3).persist()
    total, spread = x.sum(axis=1), x.var(axis=1)
    assert total.partition == "rows"
    a = x.compute()
    check_all([(total, a.sum(axis=1)), (spread, a.var(axis=1))])


def test_any_shapes_and_layouts(ctx):
    @settings(max_examples=examples(ctx, 120))
    @given(shapes, st.sampled_from(AXES), st.data())
    def run(shape, axis, data):
        a = sample(shape).round()  # with ties, for argmin to break
        x = ctx.asarray(a, **data.draw(layouts(shape)))
        names = ["sum", "mean", "var", "all"] + ["argmin", "max"] * all(shape)
        pairs = [(getattr(x, name)(axis), quietly(getattr(a, name), axis)) for name in names]
        check_all([*pairs, (mg.nrm_max(x, axis), NORMS[mg.nrm_max](a, axis))])

    run()


@pytest.mark.parametrize(
    ("values", "dtype", "norm"),
    [
        ([3e200, 4e200], "f8", 5e200),
        ([3e-200, 4e-200], "f8", 5e-200),
        ([3e20, 4e20], "f4", 5e20),
        ([3e-30, 4e-30], "f4", 5e-30),
        ([3 * 5e-324, 4 * 5e-324], "f8", 5 * 5e-324),
        ([3e146, 1e146], "f8", 10**0.5 * 1e146),
        ([3e-154, 1e-154], "f8", 10**0.5 * 1e-154),
        ([1e200, 1e-200], "f8", 1e200),
        ([np.inf, 1], "f8", np.inf),
        ([1e200, np.nan], "f8", np.nan),
        ([1e-200, np.nan], "f8", np.nan),
    ],
)
def test_nrm2_neither_overflows_nor_underflows(ctx, values, dtype, norm):
    for parts in (1, 2):
        x = ctx.asarray(np.array(values, dtype), parts=parts)
        expected = np.array(norm, dtype)
        check_all([(mg.nrm2(x), expected), (mg.nrm2(x[None, :], axis=1)[0], expected)], scale=0)


def test_float32_means_do_not_drift(ctx):
    means = ctx.full((4_194_304, 2), 300.1, dtype=np.float32, parts=2).persist().mean(axis=0)
    np.testing.assert_array_max_ulp(means.compute(), np.full(2, 300.1, np.float32), 1)


def test_variance_does_not_cancel(ctx):
    assert float(ctx.asarray(1e9 + np.array([1, 2, 3, 4]), parts=(1, 3)).var()) == 1.25
    assert float(ctx.full(1000, 0.1, parts=3).std()) == 0
    assert float(ctx.asarray([1e200, -1e200, 0, 1], parts=1).var()) == np.inf


def test_uneven_empty_and_mismatched_blocks(ctx):
    assert float(ctx.asarray([1.0, 2, 9], parts=(2, 1, 0)).mean()) == 4
    u, v = (
        ctx.asarray([1.0, 2, 3, 4, 5], parts=(2, 3)),
        ctx.asarray([5.0, 4, 3, 2, 1], parts=(4, 1)),
    )
    assert float(mg.dot(u, v)) == 35


def test_a_block_of_nan_alone(ctx):
    x = ctx.asarray([np.nan, np.nan, 2, 5], parts=2)
    assert int(np.nanargmax(x)) == 3
    assert np.isnan(float(np.nanmax(x[:2])))
    with pytest.raises(ValueError, match="All-NaN"):
        int(np.nanargmax(x[:2]))


def test_integers_add_up_exactly(embedded):
    assert int(embedded.asarray(np.full(5, 2**31 - 1, np.int32)).sum()) == 5 * (2**31 - 1)
    x = embedded.asarray([2**62 + 1, 2**62 + 2], parts=2)
    assert (int(x.max()), int(x.argmax())) == (2**62 + 2, 1)


def test_bits_depend_on_parts_alone(cluster, context_for):
    def results(ctx):
        x = ctx.random((5003, 37), seed=3, parts=19).persist()
        y = ctx.random((5003, 37), seed=4, parts=4).persist()
        together = mg.compute(x.sum(), x.var(axis=0), mg.vdot(x, y), x.T @ y, mg.nrm2(x, axis=1))
        return [value.tobytes() for value in (*together, x.sum().compute())]

    assert results(context_for(cluster.device)) == results(cluster)


def test_shape_errors_name_both_shapes(cpu):
    with pytest.raises(mg.ShapeError, match=r"\(4, 3\) and \(3, 4\)"):
        mg.vdot(cpu.ones((4, 3)), cpu.ones((3, 4)))
    with pytest.raises(mg.ShapeError, match="vdot"):
        mg.dot(cpu.ones((4, 3)), cpu.ones((4, 3)))
    with pytest.raises(ValueError, match="'mean'"):
        mg.map_reduce(abs, "mean", cpu.ones(3))


@pytest.mark.parametrize("axis", AXES)
def test_cpu_scratch_is_a_few_tiles(cpu, axis):
    x = cpu.asarray(np.ones((16_000, 1000)))
    tracemalloc.start()
    mg.compute(mg.nrm2(2 * x + np.exp(x), axis), x.var(axis))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20 < x.nbytes / 10
