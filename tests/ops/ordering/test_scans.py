"""Running sums and products, differences, weighted means and `nonzero`."""

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, check_all, each_dtype, each_layout, passes_of, sample

SCANS = [np.cumsum, np.cumprod, np.nancumsum, np.nancumprod]


@each_layout
def test_scans_along_every_axis(ctx, layout):
    a = sample()
    a[20, 7] = np.nan
    x = ctx.asarray(a, **layout)
    check_all([(f(x, axis), f(a, axis)) for f in SCANS for axis in (None, 0, 1)], scale=10)


@each_dtype
def test_types_of_results(embedded, dtype):
    x = embedded.asarray(a := sample(dtype=dtype), parts=3)
    calls = [
        lambda v: v.cumsum(0),
        lambda v: v.cumprod(0),
        lambda v: v.cumsum(0, np.int32),
        lambda v: v.cumsum(1, np.float64),
        lambda v: v[:0].cumsum(0),
        lambda v: v[0, 0].cumsum(),
        lambda v: np.diff(v, 2, 0),
    ]
    check_all([(f(x), f(a)) for f in calls])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((700_001,), 0), ((70_001, 9), 0), ((70_001, 3), 0), ((3, 300_001), 1), ((3, 300_001), 0)],
)
def test_long_float32_sums_lose_nothing(embedded, shape, axis):
    x = embedded.asarray(a := abs(sample(shape, np.float32)), parts=2)
    expected = np.cumsum(a, axis, np.float64).astype(np.float32)
    mg.testing.assert_allclose(np.cumsum(x, axis), expected, rtol=2**-23)


def test_a_scan_of_thousands_of_tiles_is_exact(embedded):
    x = embedded.arange(n := 4_300_001)
    assert (np.cumsum(x) == x * (x + 1) // 2).sum() == n


def test_a_block_is_read_once_for_its_total(cpu):
    x = cpu.asarray(sample(), parts=3)
    assert (passes_of(x.cumsum(0)), passes_of(x.cumsum(1))) == (2, 1)


@pytest.mark.parametrize("first", [0, 1e-300, -np.inf])
def test_a_blocks_own_product_may_be_out_of_range(embedded, first):
    a = np.array([first, 1e300, -1e300, 1e-300, 1e-300, 2])
    found = np.cumprod(embedded.asarray(a, parts=(1, 2, 2, 1)))
    mg.testing.assert_allclose(found, np.cumprod(a), rtol=1e-15)


@each_layout
def test_differences_means_and_positions(ctx, layout):
    x, w = ctx.asarray(a := sample(), **layout), abs(sample(seed=1))
    calls = [
        np.diff,
        lambda v: np.diff(v, 3, 0),
        lambda v: np.diff(v, 12),
        lambda v: np.diff(v, axis=0, prepend=0, append=v[:2]),
        lambda v: np.diff(v[0] > 0, 0),
        np.average,
        lambda v: np.average(v, weights=w),
        lambda v: np.average(v, 0, w[:, 0]),
        lambda v: np.average(v > 0, 1, v[0] ** 2, keepdims=True),
        lambda v: np.average(v, 1, w[0], returned=True)[1],
        lambda v: np.average(v, 0, returned=True)[1],
        lambda v: np.nonzero(v > 1)[0],
        lambda v: np.where(v > 1)[1],
        lambda v: (v[0] > 0).nonzero()[0],
        lambda v: np.argwhere(v > 1),
    ]
    check_all([(f(x), f(a)) for f in calls], scale=10)


def test_half_precision_adds_up_in_float32(embedded):
    x = embedded.ones(5000, dtype="float16", parts=2).persist()
    check(x.cumsum(), np.arange(1, 5001, dtype=np.float32), exact=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: np.cumsum(x, 2), mg.ShapeError, "axis 2"),
        (lambda x: np.diff(x, -1), ValueError, "n must be 0 or more, got -1"),
        (lambda x: np.diff(x[0, 0]), mg.ShapeError, "0 dimensions"),
        (lambda x: np.average(x, weights=x[0]), mg.ShapeError, "axis="),
        (lambda x: np.average(x, 1, np.zeros(9)), ZeroDivisionError, "add up to 0"),
        (lambda x: np.nonzero(x[0, 0]), mg.ShapeError, "0 dimensions"),
    ],
)
def test_bad_calls(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(cpu.asarray(sample()))
