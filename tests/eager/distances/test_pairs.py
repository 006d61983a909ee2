import numpy as np
import pytest

import mgdense as mg
from tests.eager.distances.reference import HARD, METRICS, brute_force, hard, normal
from tests.helpers import check, each_layout


def check_pairs(x, a, radius, metric="euclidean"):
    everything = brute_force(a, a, metric)
    inside = np.triu(everything <= radius, 1)
    i, j, distances = mg.compute(*mg.pairs_within(x, radius, metric=metric))
    assert i.dtype == j.dtype == np.int64
    np.testing.assert_array_equal([i, j], np.nonzero(inside))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(distances, everything[i, j].astype(distances.dtype), 2e-7, 1e-14)
    check(mg.duplicated(x, radius, metric=metric), inside.any(axis=0))


@each_layout
def test_every_layout(ctx, layout):
    x = ctx.asarray(a := normal((23, 9)), **layout)
    for radius in (3.5, 0):
        check_pairs(x, a, radius)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", HARD)
def test_hard_data_is_exact(embedded, kind, metric):
    a = hard(kind, 400)
    values = np.unique(brute_force(a, a, metric))
    # Clear of float64's own rounding.
    clear = np.flatnonzero(np.diff(values) > 1e-13 * (abs(values[1:]) + (metric == "cosine")))
    radius = values[clear[len(clear) // 50] + np.arange(2)].mean() if len(clear) else np.inf
    check_pairs(embedded.asarray(a, parts=2), a, radius, metric)


def test_a_pair_on_the_radius_counts(embedded):
    x = embedded.asarray(a := hard("a grid with ties", 300))
    for radius in (0, 1, np.sqrt(2), np.nextafter(np.sqrt(2), 0), np.inf):
        check_pairs(x, a, radius)


def test_copies_are_no_angle_apart(embedded):
    a = normal((200, 40))
    a[150:] = a[:50]
    check(mg.duplicated(embedded.asarray(a), metric="cosine"), np.arange(200) >= 150)


def test_rows_travel_in_panels(ctx, tune):
    tune(ctx, panel_bytes=4 << 10, large_bytes=1 << 10, small_bytes=1 << 10, diagonal_queries=70)
    check_pairs(ctx.asarray(a := normal((330, 9)), parts=(100, 0, 2, 228)), a, 2.0)


def test_other_queries(embedded):
    a, b = normal((500, 9)), normal((90, 9), seed=1)
    i, j, _ = mg.compute(*mg.pairs_within(embedded.asarray(a, parts=3), 2.5, Q=b))
    np.testing.assert_array_equal([i, j], np.nonzero(brute_force(b, a, "euclidean") <= 2.5))


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_rows_for_a_pair(cpu, count):
    x = cpu.zeros((count, 3))
    assert [column.compute().shape for column in mg.pairs_within(x, 1)] == [(0,)] * 3
    check(mg.duplicated(x), np.zeros(count, bool))


def test_too_many_pairs_are_counted(embedded, monkeypatch):
    monkeypatch.setattr(embedded._runtime, "memory", lambda: 1 << 20)
    with pytest.raises(mg.OutOfMemoryError, match=r"^499,500 pairs .* 10,922; use a smaller"):
        mg.pairs_within(embedded.asarray(normal((1000, 9))), 100)


def test_far_too_many_are_estimated(embedded, monkeypatch, tune):
    monkeypatch.setattr(embedded._runtime, "memory", lambda: 1 << 20)
    tune(embedded, gpu_counted_pairs=0, cpu_counted_pairs=0)
    with pytest.raises(mg.OutOfMemoryError, match=r"^about 12,[45]\d\d,\d+ pairs"):
        mg.pairs_within(embedded.asarray(normal((5000, 9))), 100)


def test_masses_of_copies_list_no_pairs(embedded):
    assert mg.duplicated(embedded.ones((6000, 9), dtype=np.float32)).sum() == 5999


@pytest.mark.parametrize("function", [mg.pairs_within, mg.duplicated])
@pytest.mark.parametrize(
    ("values", "radius", "error", "words"),
    [
        ([[0, 1]], -1, ValueError, "0 or more for the euclidean metric, got -1"),
        ([[0, 1]], np.nan, ValueError, "got nan"),
        ([[0, 1]], "1", TypeError, "got '1'"),
        ([[0, np.nan]], 1, mg.InvalidDataError, r"X holds 1 NaN.*\(0, 1\)"),
        ([0, 1], 1, mg.ShapeError, "matrix"),
    ],
)
def test_bad_calls(cpu, function, values, radius, error, words):
    with pytest.raises(error, match=words):
        function(cpu.asarray(values), radius)
