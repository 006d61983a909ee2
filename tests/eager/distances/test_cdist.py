"""The bound on each distance, against exact rational arithmetic."""

from decimal import Decimal, localcontext

import numpy as np
import pytest

import mgdense as mg
from tests.eager.distances.reference import HARD, brute_force, hard, normal

BOUNDS = {"float32": 1e-5, "float64": 1e-10}
TIMES = 1_750_000_000_000_000_000


def true_distances(a, b, metric):
    def between(u, v):
        if metric == "euclidean":
            return sum((x - y) ** 2 for x, y in zip(u, v, strict=True)).sqrt()
        dot, both = sum(map(Decimal.__mul__, u, v)), sum(x * x for x in u) * sum(y * y for y in v)
        return 1 - dot / both.sqrt() if both else 1

    with localcontext(prec=400):
        a, b = ([[*map(Decimal, row)] for row in x.tolist()] for x in (a, b))
        return np.array([[float(between(u, v)) for v in b] for u in a])


def check_bound(found, expected):
    found = found.compute()
    with np.errstate(over="ignore"):
        expected = expected.astype(found.dtype)
    least = np.finfo(found.dtype).smallest_subnormal
    np.testing.assert_allclose(found, expected, BOUNDS[found.dtype.name], least)
    assert not found[expected == 0].any()


def extreme(kind):
    a = normal((24, 5), np.float64)
    near = a[np.arange(24) % 3] * (1 + a * np.logspace(-16, -1, 24)[:, None])
    return {
        "close pairs": near,
        "tiny": near * 1e-200,
        "huge": near * 1e200,
        "huge beside tiny": near * np.array([1e-300, 1, 1e300])[np.arange(24) % 3, None],
        "tiny beside a constant": np.c_[np.ones(24), a * 1e-170],
        "denormal": np.round(a * 9) * 5e-324,
        "multiples": np.round(a[np.arange(24) % 2] * 99) * np.arange(24)[:, None],
    }[kind]


EXTREME = [
    "close pairs",
    "tiny",
    "huge",
    "huge beside tiny",
    "tiny beside a constant",
    "denormal",
    "multiples",
]
each_metric = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


def test_times_beside_zeros_keep_their_gaps(ctx):
    a = np.r_[np.zeros(60), 1.7e9 + 10 * np.arange(40)][:, None]
    distances, expected = mg.cdist(x := ctx.asarray(a, parts=3), x), abs(a - a.T)
    check_bound(distances, expected)
    check_bound(np.exp(-distances / 50) @ np.ones(100), np.exp(-expected / 50).sum(axis=1))
    check_bound((distances < 25).sum(axis=0) * 1.0, (expected < 25).sum(axis=0))


@each_metric
@pytest.mark.parametrize("kind", HARD)
def test_hard_data_meets_the_bound(embedded, kind, metric):
    x = embedded.asarray(a := hard(kind, 20, 9), parts=2)
    check_bound(mg.cdist(x, x, metric=metric), true_distances(a, a, metric))


@each_metric
@pytest.mark.parametrize("kind", EXTREME)
def test_extreme_data_meets_the_bound_in_searches_too(embedded, kind, metric):
    x = embedded.asarray(a := extreme(kind), parts=2)
    expected = true_distances(a, a, metric)
    check_bound(mg.cdist(x, x, metric=metric), expected)
    check_bound(mg.neighbors(x, x, k=4, metric=metric)[0], np.sort(expected)[:, :4])
    copies = np.triu(expected == 0, 1).any(axis=0)
    np.testing.assert_array_equal(mg.duplicated(x, metric=metric), copies)


@pytest.mark.gpu
@each_metric
@pytest.mark.parametrize("kind", ["close pairs", "huge beside tiny"])
def test_close_pairs_have_the_same_bits_on_both_back_ends(context_for, kind, metric):
    a = np.tile(extreme(kind), 15)
    found = (mg.neighbors(context_for(x).asarray(a), k=7, metric=metric) for x in ("cpu", "cuda"))
    np.testing.assert_array_equal(*(distances.compute() for distances, _ in found))


@pytest.mark.parametrize(("m", "n", "width"), [(1, 700, 3), (700, 1, 3), (1300, 1100, 70)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_far_clusters_of_any_size(embedded, m, n, width, order):
    a = hard("tight clusters far apart", m + n, width).astype(np.float64)
    a = np.random.default_rng(0).permutation(a)
    found = mg.cdist(embedded.asarray(a[:m], order=order), embedded.asarray(a[m:], order=order))
    check_bound(found, brute_force(a[:m], a[m:], "euclidean"))


def test_operands_that_travel_in_panels_keep_whole_rows(ctx, tune):
    tune(ctx, panel_bytes=4 << 10, large_bytes=1 << 10, small_bytes=1 << 10)
    x = ctx.asarray(a := hard("tight clusters far apart", 90, 40), parts=(30, 0, 60))
    expected, v = brute_force(a, a, "euclidean"), abs(normal((90, 3)))
    for other in (x, x.repartition("cols", parts=2), np.concatenate([x[:9], x[9:]]), a):
        check_bound(mg.cdist(x, other), expected)
        check_bound(mg.cdist(other, x) @ v, expected @ v)


def test_no_reader_takes_distances_for_a_product(embedded):
    x = embedded.asarray(a := normal((3000, 32)), parts=2)
    expected = brute_force(a, a[:4], "euclidean")
    check_bound(mg.cdist(x, a[:1]).sum(), expected[:, 0].sum())
    check_bound(mg.cdist(a[:1], x)[0], expected[:, 0])
    np.testing.assert_allclose(x.T @ mg.cdist(x, a[:4]), a.T @ expected, 1e-4, 0.01)
    both = mg.cdist(x, a[:4]) + x @ a[:4].T
    np.testing.assert_allclose(both.sum(), (expected + a @ a[:4].T).sum(), 1e-5)
    steps = embedded.arange(50.0)[:, None]
    assert str(mg.cdist(steps, steps)) == str(abs(steps - steps.T))


@each_metric
def test_the_bits_do_not_depend_on_the_workers(context_for, metric):
    a = hard("tight clusters far apart", 200).astype(np.float64)
    found = []
    for name in ("cpu", "cpu-cluster"):
        distances = mg.cdist(x := context_for(name).asarray(a, parts=3), x, metric=metric)
        found.append(distances.compute().tobytes() + (distances @ a[:, 0]).compute().tobytes())
    assert found[0] == found[1]


@pytest.mark.parametrize("start", [TIMES, -(2**63), 2**63 - 81, 2**53])
def test_long_integers_are_exact(embedded, start):
    gaps = np.array([0, 40, 80, 41, 40])
    x = embedded.asarray(np.c_[start + gaps, np.ones(5, int)], parts=2)
    np.testing.assert_array_equal(mg.cdist(x, x), abs(gaps - gaps[:, None]))
    assert mg.neighbors(x, k=1)[1].compute().ravel().tolist() == [1, 4, 3, 1, 1]
    assert np.array(mg.compute(*mg.pairs_within(x, 1))).T.tolist() == [
        [1, 3, 1],
        [1, 4, 0],
        [3, 4, 1],
    ]
    assert mg.duplicated(x).compute().tolist() == [False] * 4 + [True]


def test_long_integers_against_reals(embedded):
    a, b = TIMES + np.array([[0], [40], [300]]), np.array([[TIMES + 256.0], [0.1]])
    check_bound(mg.cdist(embedded.asarray(a), b), true_distances(a, b, "euclidean"))
    assert mg.neighbors(embedded.asarray(a), b[:1], k=3)[0].compute().tolist() == [[44, 216, 256]]


def test_copies_are_found_among_any_integers(ctx):
    a = np.array([[2**63 - 1], [-(2**63)], [2**63 - 2], [0], [-(2**63) + 1], [2**63 - 2], [2**32]])
    x = ctx.asarray(a, parts=2)
    assert np.flatnonzero(mg.duplicated(x).compute()).tolist() == [5]
    assert np.array(mg.compute(*mg.pairs_within(x, 0))).tolist() == [[2], [5], [0]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: mg.cdist(x, x),
        lambda x: mg.neighbors(x, k=1),
        lambda x: mg.pairs_within(x, 1),
        lambda x: mg.duplicated(x, 1),
        lambda x: mg.duplicated(x[1:], metric="cosine"),
        lambda x: mg.cdist(x[1:], x[1:], metric="inner"),
    ],
)
def test_integers_that_no_shift_makes_exact_are_refused(embedded, call):
    with pytest.raises(mg.InvalidDataError, match=f"column 1 holds {TIMES + 40}, .* astype"):
        call(embedded.asarray([[1, 0], [1, TIMES], [1, TIMES + 40]]))
    call(embedded.asarray([[1, 0], [1, TIMES], [1, TIMES + 256]]))  # float64 holds these


def test_too_many_neighbours_are_refused(cpu):
    with pytest.raises(mg.ShapeError, match=r"at most 100,000, got 1,000,000; use mg.pairs_within"):
        mg.neighbors(cpu.zeros((2_000_000, 2)), k=1_000_000)
    with pytest.raises(mg.OutOfMemoryError, match=r"100,000,000 queries .* smaller k"):
        mg.neighbors(cpu.zeros((100_000_000, 2)), k=100_000)
