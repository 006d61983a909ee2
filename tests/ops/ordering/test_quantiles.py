import numpy as np
import pytest

import mgdense as mg
from mgdense.ops.creation import local
from mgdense.ops.ordering.ranks import at_ranks
from tests.helpers import (
    check,
    check_all,
    each_dtype,
    each_layout,
    on_workers,
    passes_of,
    sample,
)

Q = [0.9, 0, 0.25, 1, 0.26]
METHODS = ["linear", "lower", "higher", "nearest", "midpoint"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["sorted", "counted"])
def way(own_context, request, tune):
    if request.param == "counted":
        tune(own_context, values_per_counter=0)


@each_layout
def test_every_axis(ctx, layout, way):
    x = ctx.asarray(a := sample(dtype=np.float32), **layout)
    calls = [np.median, lambda v, axis: np.quantile(v, Q, axis)]
    check_all([(f(x, axis), f(a, axis)) for f in calls for axis in (None, 0, -1)])


@each_dtype
def test_every_method_and_type(embedded, dtype, way):
    x = embedded.asarray(a := sample((24, 3), dtype), parts=3)
    numbers = a.astype(np.int32) if dtype is np.bool_ else a
    for method in METHODS:
        picks = method in ("lower", "higher", "nearest")
        for q in (Q, 0.4):
            expected = np.quantile(a if picks else numbers, q, 0, method=method)
            check(np.quantile(x, q, 0, method=method), expected)
    check(np.median(x, axis=0), np.median(a, axis=0), exact=True)


@each_layout
def test_nan_is_the_answer_or_is_skipped(ctx, layout, way):
    a = sample()
    a[a > 1], a[:, 2], a[4] = np.nan, np.nan, np.nan
    a[:, 3] = 1
    x = ctx.asarray(a, **layout)
    calls = [np.median, np.nanmedian, lambda v, axis: np.nanpercentile(v, [30, 75], axis)]
    check_all([(f(x, axis), f(a, axis)) for f in calls for axis in (None, 0, 1)])


N = 40_000
HARD = {
    "constant": np.full(N, -3.5),
    "sorted": np.arange(N) - 100.0,
    "periodic": np.arange(N) % 256 * 1.0,
    "nearly all ties": np.where(np.arange(N) % 997, 1.0, sample(N)),
    "600 orders": sample(N) * np.logspace(-300, 300, N),
    "neighbours": 1 + np.arange(N) % 300 * 2.0**-52,
    "denormals and zeros": np.round(sample(N)) * 5e-324,
    "extreme integers": np.resize([-(2**63), 2**63 - 1, 2**63 - 2, -1, 0], N),
}


@pytest.mark.parametrize("name", HARD)
def test_any_data_takes_the_same_passes_and_is_exact(embedded, name):
    x = embedded.asarray(a := HARD[name], parts=2)
    found = np.quantile(x, Q, method="lower")
    assert passes_of(found) == 8
    check(found, np.quantile(a, Q, method="lower"), exact=True)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_nan_is_told_from_the_largest_values(embedded, parts, dtype, way):
    a = np.tile([[2.0**127, np.inf, 1, -1]], (50, 1))
    a[7, :2], a[9, 2] = np.nan, np.inf
    x = embedded.asarray(a, dtype=dtype, parts=parts)
    for q in ([0, 1], np.linspace(0, 1, 11)):
        found = np.quantile(x, q, 0, method="lower").astype(np.float64)
        check(found, np.quantile(a, q, 0, method="lower"), exact=True)


def test_many_quantiles_of_many_columns_share_their_passes(embedded, tune):
    tune(embedded, values_per_counter=0)
    x, q = embedded.asarray(a := sample((900, 37), np.float32), parts=2), np.linspace(0, 1, 30)
    found = np.quantile(x, q, axis=0)
    assert passes_of(found) == 4
    check(found, np.quantile(a, q, axis=0))


def test_every_pass_sees_the_same_bits_of_a_product(embedded):
    a = np.random.default_rng(0).random((5003, 300), np.float32)
    product = embedded.asarray(a / a.sum(1, keepdims=True)) @ np.full((300, 2001), 2, np.float32)
    check(np.quantile(product, 1.0, axis=0), np.full(2001, 2, np.float32))


@pytest.mark.parametrize("parts", [1, 2])
def test_counts_that_miss_a_rank_are_an_error(embedded, parts):
    x = embedded.asarray(sample(9000), parts=parts)
    with pytest.raises(mg.InvalidDataError, match="changed between the passes"):
        x._like(at_ranks(x._node, 0, local(np.array([[9000]])))).compute()


def test_the_ends_of_large_integers_are_exact(cpu):
    a = np.array([2**53 + 1, 2**53 + 3, 2**62 + 1])
    check(np.quantile(cpu.asarray(a), [0, 1]), a[::2])


def test_long_columns_stay_where_they_are(cpu):
    x = cpu.zeros((10_000_000, 16), dtype=np.float32, parts=4)
    plan = on_workers(4, np.median(x, axis=0)).plan
    assert max(step.output.nbytes for step in plan.steps) < 1 << 20


@pytest.mark.parametrize(("half", "passes"), [("float16", 3), ("bfloat16", 2)])
def test_half_precision_takes_fewer_passes(embedded, half, passes):
    x = embedded.asarray(sample((9000, 2)) * [1, 1e-6], dtype=half, parts=2)
    found = np.median(x, axis=0)
    assert passes_of(found) == passes
    check(found, np.median(x.compute().astype(np.float32), axis=0), exact=True)


def test_infinite_and_huge_neighbours(embedded):
    most = np.finfo(np.float64).max
    x = embedded.asarray([[1, np.inf], [np.inf, np.inf], [-most, most], [most, most]])
    for found in (np.median(x, axis=1), np.quantile(x, 0.5, axis=1)):
        check(found, [np.inf, np.inf, 0, most], exact=True)


def test_shapes_of_results(cpu):
    x = cpu.asarray(a := sample(), parts=2)
    calls = [
        lambda v: np.median(v, 0, keepdims=True),
        lambda v: np.median(v, (0, 1), keepdims=True),
        lambda v: np.percentile(v[0], [5, 50], keepdims=True),
        lambda v: np.quantile(v, v[0, :2] * 0 + 0.5, 1),
        lambda v: np.quantile(v, [], 1),
        lambda v: np.quantile(v, [[0.1, 0.2]], weights=None),
        lambda v: np.median(v, [0]),
        lambda v: np.median(v[:0], 0),
        lambda v: np.median(v[:0], 1),
        lambda v: np.median(v[1, 1]),
    ]
    check_all([(f(x), f(a)) for f in calls])


def test_columns_keep_their_names(cpu):
    x = cpu.asarray(sample((5, 2))).with_columns(["a", "b"])
    assert np.quantile(x, Q, 0).columns == (x - np.median(x, 0)).columns == ("a", "b")
    assert np.quantile(x, Q[:2], 1).columns is None


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: np.quantile(x, 50), ValueError, "between 0 and 1, got 50; np.percentile"),
        (lambda x: np.percentile(x, [1, -1]), ValueError, "between 0 and 100, got -1"),
        (lambda x: np.quantile(x, np.nan), ValueError, "got nan"),
        (lambda x: np.quantile(x, "half"), TypeError, "'half'"),
        (lambda x: np.quantile(x, 0.5, method="hazen"), ValueError, "midpoint, got 'hazen'"),
        (lambda x: np.quantile(x, Q, 0, keepdims=True), mg.ShapeError, r"\(5, 1, 9\)"),
        (lambda x: np.median(x, 2), mg.ShapeError, "axis 2"),
        (lambda x: np.median(x, out=np.empty(())), TypeError, "out="),
    ],
)
def test_bad_calls(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(cpu.asarray(sample()))
