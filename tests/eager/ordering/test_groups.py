"""Counts, histograms and reductions by label."""

import numpy as np
import pandas as pd
import pytest

import mgdense as mg
from tests.helpers import (
    check,
    check_all,
    each_dtype,
    each_layout,
    on_workers,
    sample,
    special_values,
)

OPS = ["sum", "mean", "var", "min", "max", "count"]
LABELS = np.random.default_rng(0).choice([0, 1, 1, 1, 3, 6], 23)


def by_pandas(a, labels, op, n_groups):
    groups = pd.DataFrame(a.astype(np.float64)).groupby(labels)
    table = groups.size() if op == "count" else groups.var(0) if op == "var" else groups.agg(op)
    table = table.reindex(range(n_groups), fill_value=0 if op in ("sum", "count") else np.nan)
    if op == "count":
        return table.to_numpy()
    dtype = a.dtype if a.dtype.kind == "f" else np.int64 if op == "sum" else np.float64
    return table.to_numpy().astype(dtype).reshape(n_groups, *a.shape[1:])


def check_groups(x, ours, a, labels, count):
    check_all(
        [
            (mg.group_reduce(x, ours, op, n_groups=count), by_pandas(a, labels, op, count))
            for op in OPS
        ],
        scale=10,
    )


@each_layout
def test_groups_match_pandas(ctx, layout):
    x = ctx.asarray(a := sample(), **layout)
    check_groups(x, ctx.asarray(LABELS, parts=2), a, LABELS, 8)
    check_groups(x[:, 1], LABELS, a[:, 1], LABELS, 7)


@each_dtype
def test_groups_of_every_type(embedded, dtype):
    check_groups(embedded.asarray(a := sample(dtype=dtype), parts=2), LABELS, a, LABELS, 7)


@pytest.mark.parametrize("share", [0, 0.9, 1])
def test_more_groups_than_a_block_has_rows(ctx, share, tune):
    tune(ctx, sorted_bytes=1, small_bytes=64)
    random = np.random.default_rng(0)
    labels = np.where(random.random(200) < share, 77, random.integers(3, 150, 200))
    x = ctx.asarray(a := sample((200, 3)), parts=(70, 0, 1, 100, 29))
    check_groups(x, ctx.asarray(labels), a, labels, 160)


@pytest.mark.parametrize("op", OPS)
def test_no_block_holds_all_of_many_groups(cpu, op):
    x = cpu.zeros(400_000, parts=8)
    plan = on_workers(8, mg.group_reduce(x, cpu.arange(400_000, parts=8), op), goal="persist").plan
    assert max(step.output.nbytes for step in plan.steps) < x.nbytes / 2


def test_means_of_large_integers_do_not_wrap(embedded):
    times = 1_700_000_000 * 10**9 + np.arange(12) * 2**20
    x, labels = embedded.asarray(times, parts=2), np.zeros(12, int)
    check(mg.group_reduce(x, labels, "mean"), [times.mean()])
    check(mg.group_reduce(x, labels, "var"), [times.var()])


def test_a_count_may_be_an_array(cpu):
    labels = cpu.asarray(LABELS)
    assert len(mg.group_reduce(labels, labels, n_groups=labels.max() + 2)) == 8
    assert len(np.bincount(labels, minlength=labels.max() + 3)) == 9
    assert len(mg.topk(labels, labels.max())[0]) == 6
    check(np.roll(labels, labels.max() > 0), np.roll(LABELS, 1))


@pytest.mark.parametrize("width", [1, 9])
def test_a_huge_group_far_from_the_origin(embedded, width):
    labels = np.minimum(np.random.default_rng(0).geometric(0.9, 100_000), 5)
    a = sample((100_000, width), np.float32) + 10_000
    check_groups(embedded.asarray(a), labels, a, labels, 6)


def test_the_bits_do_not_depend_on_the_runtime(cluster, context_for):
    a, labels = sample((5000, 3)), np.random.default_rng(0).integers(0, 9, 5000)
    found = [
        mg.group_reduce(ctx.asarray(a, parts=5), labels, "var").compute()
        for ctx in (cluster, cluster, context_for(cluster.device))
    ]
    assert len({x.tobytes() for x in found}) == 1


def test_nan_spoils_its_own_group_alone(embedded):
    x = embedded.asarray([1, np.nan, 3, np.inf, 5], parts=2)
    for op, last in [("sum", np.inf), ("mean", np.inf), ("min", 5), ("max", np.inf)]:
        check(mg.group_reduce(x, [0, 0, 1, 2, 2], op), [np.nan, 3, last])


def test_groups_of_nothing_and_names(cpu):
    x = cpu.asarray(sample((4, 2))).with_columns(["a", "b"])
    assert mg.group_reduce(x, x[:, 0] > 0).columns == ("a", "b")
    check(mg.group_reduce(x[:0], []), np.zeros((0, 2)))
    check(mg.group_reduce(x[:0], [], "max", n_groups=3), np.full((3, 2), np.nan))


@pytest.mark.parametrize("most", [2, 300, 200_000])
def test_bincount(ctx, most):
    a, weights = np.random.default_rng(0).integers(0, most, 5000), sample(5000, np.float32)
    a[::2] = 1
    x, w = ctx.asarray(a, parts=(0, 4000, 1000)), ctx.asarray(weights)
    calls = [
        lambda v, w: np.bincount(v),
        lambda v, w: np.bincount(v > 1, minlength=4),
        lambda v, w: np.bincount(v, w, 7),
        lambda v, w: np.bincount(v[:0], minlength=2),
    ]
    check_all([(f(x, w), f(a, weights)) for f in calls], scale=100)


def check_histogram(x, a, *args, **options):
    found, expected = np.histogram(x, *args, **options), np.histogram(a, *args, **options)
    check_all(zip(found, expected, strict=True))


@each_layout
def test_histogram(ctx, layout):
    x = ctx.asarray(a := sample(), **layout)
    check_histogram(x, a)
    check_histogram(x, a, [-np.inf, -1, 0, 0, 0.1, np.inf])
    check_histogram(x, a, 7, (-1, 1), density=True)
    check_histogram(x, a, 1)
    check_histogram(x, a, 5, (0, 1), weights=sample(seed=1))
    check_histogram(x, a, 5, weights=sample(seed=1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bins", [10, 256, 20_000])
def test_values_on_and_beside_edges_fall_as_in_numpy(embedded, dtype, bins):
    edges = np.histogram_bin_edges(np.zeros(0, dtype), bins, (-0.3, 0.7))
    a = np.concatenate([edges, *(np.nextafter(edges, end) for end in (-1, 1))])
    x = embedded.asarray(a := np.concatenate([a, special_values(dtype)]), parts=2)
    check_histogram(x, a, bins, (-0.3, 0.7))
    check_histogram(x, a, np.linspace(-0.3, 0.7, bins))


def test_histograms_of_integers_constants_and_nothing(embedded):
    x = embedded.asarray(a := special_values(np.int64), parts=2)
    check_histogram(x, a, np.array([a.min(), 0, a.max() - 1, a.max()]))
    check_histogram(x, a, [0, 1, 7], weights=np.arange(len(a)))
    for part in (slice(8), slice(1), slice(0)):
        check_histogram(x[part], a[part], 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: mg.group_reduce(x, LABELS - 1), mg.InvalidDataError, "from 0, got -1"),
        (lambda x: mg.group_reduce(x, LABELS, n_groups=6), ValueError, "label 6 .* n_groups=6"),
        (lambda x: mg.group_reduce(x, LABELS, n_groups=7.0), TypeError, "got 7.0"),
        (lambda x: mg.group_reduce(x, LABELS[1:]), mg.ShapeError, r"\(22,\) .* \(23, 9\)"),
        (lambda x: mg.group_reduce(x, x[:, 0]), TypeError, "integer labels, got float64"),
        (lambda x: mg.group_reduce(x, LABELS, "median"), ValueError, "count, got 'median'"),
        (lambda x: np.bincount(x > 0), mg.ShapeError, "vector"),
        (lambda x: np.bincount(x[0] > 0, minlength=-1), ValueError, "got -1"),
        (lambda x: np.bincount(x[0] > 0, x[:, 0]), mg.ShapeError, r"\(23,\)"),
        (lambda x: np.histogram(x / 0), mg.InvalidDataError, "-inf to inf.*range="),
        (lambda x: np.histogram(x, "auto"), TypeError, "number of bins"),
        (lambda x: np.histogram(x, 0), ValueError, "bins=0"),
        (lambda x: np.histogram(x, [1, 0]), ValueError, "bins"),
    ],
)
def test_bad_calls(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(cpu.asarray(sample()))
