"""Sorting, top-k, and what follows from them."""

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr import work
from tests.helpers import (
    check,
    check_all,
    each_dtype,
    each_layout,
    on_workers,
    passes_of,
    sample,
    special_values,
    steps_of,
)

UNEVEN = (70, 0, 1, 100, 29)


@pytest.fixture
def across_blocks(own_context, tune):
    """Short vectors are then sorted as long ones are."""
    tune(own_context, sorted_bytes=1)


def tied(shape=(23, 9), dtype=np.float32, seed=0):
    a = np.round(2 * sample(shape, dtype, seed))
    a[a == 3] = np.nan
    return a


def shuffled_specials(dtype):
    return np.random.default_rng(0).choice(special_values(dtype), sum(UNEVEN))


def numpy_topk(a, k, axis=-1, largest=True):
    ranks = np.unique(a, return_inverse=True)[1].reshape(a.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(a, order, axis), order


@each_layout
def test_sorts_along_every_axis(ctx, layout):
    x = ctx.asarray(a := tied(), **layout)
    for axis in (None, 0, 1):
        pairs = [(f(x, axis), f(a, axis, kind="stable")) for f in (np.sort, np.argsort)]
        check_all(pairs, exact=True)


@each_dtype
def test_a_vector_is_sorted_stably_across_blocks(ctx, dtype, across_blocks):
    x = ctx.asarray(a := shuffled_specials(dtype), parts=UNEVEN)
    found, expected = np.sort(x), np.sort(a, kind="stable")
    mg.testing.assert_allclose(found, expected, rtol=0)
    check(found, expected, exact=True)
    check(np.signbit(found) & (found == 0), np.signbit(expected) & (expected == 0))
    check(x.argsort(), np.argsort(a, kind="stable"))


@pytest.mark.parametrize("shape", [(1000,), (1000, 3), (530_000, 2)])
def test_a_negative_nan_is_last_too(embedded, shape):
    a = -tied(shape)
    assert np.signbit(a[np.isnan(a)]).all()
    x = embedded.asarray(a)
    check_all([(f(x, 0), f(a, 0, kind="stable")) for f in (np.sort, np.argsort)], exact=True)


@pytest.mark.parametrize("a", [np.zeros(50_000), sample(50_000), np.arange(3.0), np.zeros(0)])
@pytest.mark.parametrize("most_joined", [1, 150_000, 1 << 24])
def test_blocks_come_out_even(embedded, a, most_joined, tune):
    tune(embedded, sorted_bytes=most_joined)
    x = embedded.asarray(a, parts=(len(a) // 9, 0, len(a) - len(a) // 9, 0))
    order = np.argsort(x)
    assert max(order.parts) - min(order.parts) <= 1
    check(order, np.argsort(a, kind="stable"))


def test_a_few_long_columns_are_each_sorted_on_all_workers(ctx, across_blocks):
    x = ctx.asarray(a := tied((200, 2)), parts=UNEVEN)
    found = np.sort(x, axis=0)
    assert found.parts == (40,) * 5
    check(found, np.sort(a, axis=0), exact=True)
    check(np.argsort(x.T), np.argsort(a.T, kind="stable"))


@each_layout
def test_take_along_axis(ctx, layout):
    x, random = ctx.asarray(a := sample(), **layout), np.random.default_rng(0)
    for axis, shape in [(0, (4, 9)), (1, (23, 12)), (1, (1, 2)), (0, (0, 9)), (None, 7)]:
        index = random.integers(-9, 9, shape)
        expected = np.take_along_axis(a, index, axis)
        check(np.take_along_axis(x, index, axis), expected, exact=True)
        check(np.take_along_axis(x, ctx.asarray(index, parts=2), axis), expected, exact=True)


@each_layout
def test_topk_along_either_axis(ctx, layout):
    x, pairs = ctx.asarray(a := tied(), **layout), []
    for axis, k, largest in [(0, 5, True), (0, 23, False), (1, 9, True), (1, 1, False), (0, 0, 1)]:
        found = mg.topk(x, k, axis=axis, largest=largest)
        pairs += zip(found, numpy_topk(a, k, axis, largest), strict=True)
    check_all(pairs, exact=True)


@each_dtype
@pytest.mark.parametrize("largest", [True, False])
def test_topk_merges_many_blocks(embedded, dtype, largest):
    x = embedded.asarray(a := shuffled_specials(dtype), parts=70)
    found = mg.topk(x, 41, largest=largest)
    check_all(zip(found, numpy_topk(a, 41, 0, largest), strict=True), exact=True)


@pytest.mark.parametrize(
    ("shape", "axis", "k"), [((1_100_003,), 0, 1000), ((30_011, 37), 0, 9), ((3, 400_001), 1, 20)]
)
@pytest.mark.parametrize("kind", ["tied", "rising"])
def test_topk_of_long_lines(embedded, shape, axis, k, kind):
    a = np.round(9 * sample(shape, np.float32))
    a = np.sort(a, axis) if kind == "rising" else a
    found = mg.topk(embedded.asarray(a), k, axis=axis)
    check_all(zip(found, numpy_topk(a, k, axis), strict=True), exact=True)


def test_a_large_k_is_sorted_and_stays_spread(ctx, across_blocks):
    x = ctx.asarray(a := tied(200), parts=UNEVEN)
    values, indices = mg.topk(x, 150)
    assert max(indices.parts) <= 40
    check_all(zip((values, indices), numpy_topk(a, 150), strict=True), exact=True)


def test_topk_stores_no_lazy_operand_and_no_product(embedded):
    x = embedded.asarray(a := np.round(3 * sample((1500, 4), np.float32)), parts=2)
    assert passes_of(*mg.topk(abs(x - 1), 3, axis=0)) == 1
    for axis in (0, 1):
        found = mg.topk(abs(x @ x.T), 3, axis=axis)
        assert not steps_of(*found, kind=work.Multiply)
        check_all(zip(found, numpy_topk(abs(a @ a.T), 3, axis), strict=True), exact=True)


def test_only_candidates_move(cpu):
    found = mg.topk(cpu.zeros((10_000_000, 16), parts=16), 10, axis=0)
    assert max(step.output.nbytes for step in on_workers(4, *found).plan.steps) < 1 << 16


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_keeps_its_type(embedded, half):
    x = embedded.asarray(sample(200), dtype=half, parts=UNEVEN)
    a = x.compute().astype(np.float32)
    for ours, theirs in [
        (np.sort(x), np.sort(a)),
        (np.unique(x), np.unique(a)),
        (mg.topk(x, 5)[0], numpy_topk(a, 5)[0]),
    ]:
        assert ours.dtype == x.dtype
        check(ours.astype(np.float32), theirs, exact=True)


@each_dtype
def test_searches(ctx, dtype):
    a = shuffled_specials(dtype)
    few, many, x = np.sort(a[:9]), np.sort(a), ctx.asarray(a, parts=UNEVEN)
    pairs = [(np.isin(x, few), np.isin(a, few)), (np.isin(few, x[:90]), np.isin(few, a[:90]))]
    for side in ("left", "right"):
        pairs += [
            (np.searchsorted(few, x, side), np.searchsorted(few, a, side)),
            (np.searchsorted(np.sort(x), few, side), np.searchsorted(many, few, side)),
        ]
    check_all(pairs)


@each_layout
def test_searches_keep_the_shape(ctx, layout):
    x, edges = ctx.asarray(a := tied(), **layout), np.array([-1, 0, 0, 2.5])
    calls = [
        lambda v: np.isin(v, [0, 1, np.nan], invert=True),
        lambda v: np.isin(v, []),
        lambda v: np.digitize(v[v == v], [0, 1, np.nan]),
        lambda v: np.searchsorted(edges, v),
        lambda v: np.searchsorted(v[:, 0], 0.5, sorter=np.argsort(v[:, 0])),
        lambda v: np.searchsorted(np.arange(300) / 9, v),
        *(
            lambda v, step=step, right=right: np.digitize(v, edges[::step], right)
            for step in (1, -1)
            for right in (False, True)
        ),
    ]
    check_all([(f(x), f(a)) for f in calls])


def test_a_search_for_many_values_keeps_no_count_for_each_block(cpu):
    ascending = cpu.arange(4_000_000, parts=16)
    plan = on_workers(1, np.searchsorted(ascending, ascending[1:]), goal="persist").plan
    assert sum(step.output.nbytes for step in plan.steps) < 4 * ascending.nbytes


def check_unique(x, a, **options):
    found, expected = np.unique(x, **options), np.unique(a, **options)
    check_all(zip(found, expected, strict=True), exact=True)


@each_layout
def test_unique(ctx, layout):
    x = ctx.asarray(a := tied(), **layout)
    check(np.unique(x), np.unique(a), exact=True)
    check_unique(x, a, return_inverse=True, return_counts=True)
    check_unique(x, a, return_index=True, return_inverse=True, return_counts=True)


@each_dtype
def test_unique_of_special_values(embedded, dtype, across_blocks):
    x = embedded.asarray(a := shuffled_specials(dtype), parts=UNEVEN)
    check_unique(x, a, return_inverse=True, return_counts=True)
    check_unique(x, a, return_counts=True, equal_nan=False)
    check_unique(x[:0], a[:0], return_index=True, return_inverse=True, return_counts=True)


def test_only_values_that_the_sample_missed_are_sorted(embedded, monkeypatch):
    a, sizes, sort = np.arange(100_000) % 7 * 0.5, [], mg.eager.ordering.sorting.sort
    a[[1, 2, 99_998]] = 0.25, np.nan, -8
    monkeypatch.setattr(
        "mgdense.eager.ordering.sorting.sort",
        lambda *args: (sizes.append(args[1].size), sort(*args))[1],
    )
    check_unique(embedded.asarray(a, parts=3), a, return_inverse=True, return_counts=True)
    assert max(sizes) <= 7


def test_names_follow_columns_that_stay_whole(cpu):
    x = cpu.asarray(sample((5, 2))).with_columns(["a", "b"])
    assert np.sort(x, 0).columns == mg.topk(x, 2, axis=0)[0].columns == ("a", "b")
    assert np.sort(x).columns is mg.topk(x, 2)[0].columns is None


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: mg.topk(x, 10), mg.ShapeError, "from 0 to 9.*got 10"),
        (lambda x: mg.topk(x, -1), mg.ShapeError, "got -1"),
        (lambda x: mg.topk(x, 2.0), TypeError, "k must be an integer, got 2.0"),
        (lambda x: mg.topk(x, 1, axis=2), mg.ShapeError, "axis 2"),
        (lambda x: mg.topk(x, 1, axis=None), TypeError, "axis must be an integer"),
        (lambda x: np.sort(x, -3), mg.ShapeError, "axis -3"),
        (lambda x: np.sort(x, kind="fast"), ValueError, "'fast'"),
        (lambda x: np.take_along_axis(x, np.array([[9]]), 1), IndexError, "index 9"),
        (lambda x: np.take_along_axis(x, np.array([0]), 1), mg.ShapeError, r"\(1,\)"),
        (lambda x: np.take_along_axis(x, x, 1), IndexError, "float64"),
        (lambda x: np.searchsorted(x, 1), mg.ShapeError, r"\(23, 9\)"),
        (lambda x: np.searchsorted(x[0], 1, "middle"), ValueError, "'middle'"),
        (lambda x: np.digitize(x, [0, 2, 1]), ValueError, r"\[0 2 1\]"),
        (lambda x: np.unique(x, axis=0), TypeError, "axis=0"),
    ],
)
def test_bad_calls(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(cpu.asarray(sample()))
