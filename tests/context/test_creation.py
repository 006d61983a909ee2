import dask.array as da
import numpy as np
import pandas as pd
import pytest

import mgdense as mg
from tests.helpers import (
    LAYOUTS,
    SHAPE,
    check,
    check_all,
    each_dtype,
    each_float,
    each_layout,
    sample,
)


@each_layout
@each_dtype
def test_asarray_round_trip(ctx, layout, dtype):
    a = sample(dtype=dtype)
    x = ctx.asarray(a, **layout)
    assert (x.partition, x.order) == (layout["partition"], layout["order"])
    assert x.parts == layout.get("parts", SHAPE[:1])
    assert (x.ndim, x.size, x.nbytes, len(x), x.columns) == (2, a.size, a.nbytes, len(a), None)
    check(x, a, exact=True)


@each_layout
def test_no_memory_is_shared_with_the_caller(ctx, layout):
    a = sample()
    x = ctx.asarray(a, **layout)
    a[:] = 0
    x.compute()[:] = 0
    check(x, sample(), exact=True)


def test_large_arrays_travel_whole(ctx):
    a = sample((700, 400))
    for partition in ("rows", "cols", "replicated"):
        x = ctx.asarray(a, partition=partition, order="F")
        y = ctx.asarray(a, parts=3)
        for _ in range(2):  # the second time, a replicated array's copies are in place
            check_all(
                [(x, a), (x + y, a + a), (y * a, a * a), (x[5:, ::2], a[5:, ::2])], exact=True
            )
        check((x * 2).persist().sum(axis=1), (a * 2).sum(axis=1), scale=50)


@pytest.mark.parametrize(
    ("given", "widened"),
    [("f2", "f4"), (">f8", "f8"), ("i1", "i4"), ("u2", "i4"), ("u4", "i8"), ("u8", "i8")],
)
def test_other_types_widen(embedded, given, widened):
    a = np.arange(6, dtype=given).reshape(3, 2)
    check(embedded.asarray(a), a.astype(widened), exact=True)


def test_asarray_of_other_containers(ctx):
    check(ctx.asarray([[1, 2], [3, 4]]), np.array([[1, 2], [3, 4]]))
    check(ctx.asarray(2.5), np.array(2.5))
    check(ctx.asarray([]), np.array([]))
    check(ctx.asarray(sample()[::-2, 1::3]), sample()[::-2, 1::3])
    check(ctx.asarray(da.from_array(sample(), chunks=5)), sample())
    x = ctx.asarray(pd.DataFrame({"a": [1.5, 2], "b": pd.array([3, None], dtype="Int64")}))
    assert x.columns == mg.drop_nonfinite(x).columns == ("a", "b")
    check(x, np.array([[1.5, 3], [2, np.nan]]))
    table = pd.DataFrame({"a": [2.5, 3], "b": [True, False]}).set_axis(["a", "a"], axis=1)
    check(table + ctx.asarray(table), np.array([[5.0, 2], [6, 0]]))


def test_a_dask_array_is_computed_on_the_contexts_cluster(cluster):
    check(cluster.asarray(cluster.client.persist(da.ones((10, 3), chunks=5))), np.ones((10, 3)))


@pytest.mark.parametrize("value", [2**40, np.nan])
def test_a_value_that_does_not_fit_the_dtype_is_refused(cpu, value):
    with pytest.raises(mg.InvalidDataError, match=f"{value}, which does not fit int32"):
        cpu.asarray([1, value], dtype=np.int32)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (np.zeros((2, 2, 2)), mg.ShapeError, r"\(2, 2, 2\)"),
        (np.zeros(2, complex), TypeError, "complex128"),
        (["a"], TypeError, "U1"),
        (pd.DataFrame({"city": ["x"]}), TypeError, "'city'"),
    ],
)
def test_asarray_refuses(cpu, values, error, message):
    with pytest.raises(error, match=message):
        cpu.asarray(values)


@each_layout
def test_constants(ctx, layout):
    check(ctx.zeros(SHAPE, **layout).persist(), np.zeros(SHAPE))
    check(ctx.ones(SHAPE, dtype=np.float32, **layout), np.ones(SHAPE, np.float32))
    check(ctx.full(SHAPE, 7, **layout), np.full(SHAPE, 7))


@each_float
@pytest.mark.parametrize("dist", ["normal", "uniform"])
def test_random_depends_on_seed_and_position_alone(ctx, cpu, dtype, dist):
    made = [
        ctx.random(SHAPE, seed=5, dist=dist, dtype=dtype, **layout) for layout in LAYOUTS.values()
    ]
    first, *others = mg.compute(*made)
    for other in others:
        check(other, first, exact=True)
    check(cpu.random(SHAPE, seed=5, dist=dist, dtype=dtype), first)
    assert not np.isin(ctx.random(SHAPE, seed=6, dist=dist, dtype=dtype).compute(), first).any()


def test_random_has_the_right_distribution(embedded):
    from scipy import stats

    for dist, name in (("normal", "norm"), ("uniform", "uniform")):
        values = embedded.random((20_000, 4), seed=0, dist=dist).compute()
        assert stats.kstest(values.ravel(), name).pvalue > 1e-3
        assert np.abs(np.corrcoef(values.T) - np.eye(4)).max() < 0.03


@each_layout
def test_repartition(ctx, layout):
    a = sample()
    x = ctx.asarray(a, **layout)
    for target in LAYOUTS.values():
        y = x.repartition(**target).persist()
        assert (y.partition, y.order) == (target["partition"], target["order"])
        check(y, a, exact=True)
        strided_as = "c_contiguous" if y.order == "C" else "f_contiguous"
        assert y.map_blocks(lambda b, flag=strided_as: b * 0 + getattr(b.flags, flag)).all()


def test_repartition_evens_blocks_out(ctx):
    x = ctx.asarray(sample(), parts=(22, 1, 0))
    assert max(x.repartition().parts) - min(x.repartition().parts) <= 1
    assert x.repartition(order="F").parts == (22, 1, 0)


def test_scalar_conversions(ctx):
    x = ctx.asarray([1.5, 2.0], parts=2)
    assert (float(x.sum()), int(x.sum()), bool(x.sum() > 4), f"{x.sum():.2f}") == (
        3.5,
        3,
        False,
        "3.50",
    )
    assert type(x.sum().compute()) is np.float64
    assert mg.compute(x.max(), "text") == (2.0, "text")
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(TypeError, match=r"\(2,\)"):
        float(x)
    assert not hasattr(x, "__cuda_array_interface__")


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_arrives_whole_however_it_lies(embedded, order):
    a = np.arange(9_000_003, dtype=np.float64)
    wide = a.reshape(3, -1)
    for source in (a, a[::-2], wide, wide.T, wide[:, 1:], a.astype(">u4")):
        check(embedded.asarray(source, order=order, dtype=np.float64), source + 0.0, exact=True)
