"""Gathers, scatters and shuffles by an index that is a list or an Array."""

import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.model_selection import KFold, cross_val_score, train_test_split

import mgdense as mg
from mgdense.estimators import Ridge
from mgdense.expr import work
from mgdense.plan import costs
from tests.helpers import (
    SHAPE,
    check,
    check_all,
    each_dtype,
    each_layout,
    examples,
    layouts,
    plan_of,
    sample,
    shapes,
)


def picks_for(length, count, seed=0):
    return np.random.default_rng(seed).integers(-length, length, count)


def bytes_sent(ctx):
    return sum(
        ctx.client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
    )


@each_layout
def test_an_array_picks_rows_or_columns(ctx, layout):
    a = sample()
    x, rows, cols = ctx.asarray(a, **layout), picks_for(23, 40), picks_for(9, 5)
    i, j = ctx.asarray(rows, parts=(25, 0, 15)), ctx.asarray(cols, dtype=np.int32)
    pairs = [(x[i], a[rows]), (x[:, j], a[:, cols]), (x[i, 2], a[rows, 2]), (x.T[j], a.T[cols])]
    pairs += [
        ((x * 2)[::-1][i], (a * 2)[::-1][rows]),
        (x[i[:0]], a[:0]),
        (x[:, :0][i], a[rows, :0]),
    ]
    check_all(pairs, exact=True)


@each_dtype
def test_every_type_is_moved(ctx, dtype):
    a, rows = sample(dtype=dtype), picks_for(23, 30)
    check(ctx.asarray(a, parts=3)[ctx.asarray(rows)], a[rows], exact=True)


@each_layout
def test_an_array_names_the_rows_to_assign_and_the_last_wins(ctx, layout):
    a, rows, cols = sample(), picks_for(23, 30), picks_for(9, 6)
    i, j = ctx.asarray(rows, parts=4), ctx.asarray(cols)
    new_rows, new_cols, flags = sample((30, 9), seed=1), sample((23, 6), seed=2), a[:, 0] > 0
    pairs = []
    for ours, theirs, value, partition in [
        (i, rows, new_rows, "rows"),
        (i, rows, new_rows, "cols"),
        (i, rows, new_rows, None),
        (i, rows, new_rows[0], None),
        ((..., j), (..., cols), new_cols, "cols"),
        ((i, 3), (rows, 3), new_rows[:, 0], "rows"),
        (ctx.asarray(flags), flags, new_rows[: flags.sum()], "rows"),
    ]:
        x, expected = ctx.asarray(a, **layout), a.copy()
        x[ours] = ctx.asarray(value, partition=partition, parts=3) if partition else value
        expected[theirs] = value
        assert x.parts == ctx.zeros(SHAPE, **layout).parts
        pairs.append((x, expected))
    check_all(pairs, exact=True)


def test_any_shapes_layouts_and_batches(ctx, tune):
    @settings(max_examples=examples(ctx, 150))
    @given(st.data(), shapes.filter(all), st.integers(1, 50), st.sampled_from([0, 1]))
    def run(data, shape, count, axis):
        panel, small = (data.draw(st.sampled_from(x)) for x in ([300, 1 << 20], [64, 1 << 20]))
        tune(ctx, panel_bytes=panel, large_bytes=1 << 20, small_bytes=small)
        a, picks = sample(shape), picks_for(shape[axis], count, count)
        x, index = ctx.asarray(a, **data.draw(layouts(shape))), picks
        if data.draw(st.booleans()):
            index = ctx.asarray(picks, **data.draw(layouts(picks.shape)))
        before, taken = (slice(None),) * axis, np.take(a, picks, axis)
        check_all([(x[(*before, index)], taken), ((-x)[(*before, index)].max(0), (-taken).max(0))])
        keys = [(*before, data.draw(st.slices(count))), (*before, -1), (..., slice(1, None))]
        gathered = x[(*before, index)]
        check_all((gathered[key], taken[key]) for key in keys)
        assert gathered[keys[0]].parts == gathered.copy()[keys[0]].parts
        new = sample(taken.shape, seed=1)
        x[(*before, index)] = ctx.asarray(new, **data.draw(layouts(new.shape)))
        a[(*before, picks)] = new
        check(x, a, exact=True)

    run()


@pytest.mark.parametrize("bad", [23, -24, 1 << 40])
def test_out_of_range_is_an_error_at_the_call(ctx, bad):
    x, index = ctx.asarray(sample(), parts=2), ctx.asarray([0, bad, 1])
    for call in (x.__getitem__, lambda i: x.take(i, axis=0), lambda i: x.__setitem__(i, 0)):
        with pytest.raises(IndexError, match=rf"index {bad} is out of range for axis 0"):
            call(index)
    check(x, sample(), exact=True)
    with pytest.raises(IndexError, match="must hold integers"):
        x[index * 0.5]
    with pytest.raises(IndexError, match="out of range"):
        x[:0][ctx.asarray([0])]


def test_a_long_list_is_checked_and_may_then_change(ctx):
    a, picks = sample((1000, 3)), picks_for(1000, 200_000)
    for parts in (1, 3):
        x, mine = ctx.asarray(a, parts=parts), picks.copy()
        taken = x[mine]
        mine[5] = 1000
        with pytest.raises(IndexError, match="index 1000 is out of range"):
            x[mine]
        check(taken, a[picks], exact=True)


def test_an_index_never_visits_the_client(cluster, monkeypatch):
    x, index = cluster.random((4000, 50), seed=0).persist(), cluster.permutation(4000, seed=1)
    seen, run = [], cluster._runtime.run
    monkeypatch.setattr(cluster._runtime, "run", lambda *args: (seen.append(args[0]), run(*args)))
    x[index] = x[index[::-1]].persist()
    x.persist()
    assert len(seen) == 4 and max(costs.traffic(plan).with_client for plan in seen) < 500


@pytest.mark.parametrize("parts", [2, 7])
def test_a_row_crosses_at_most_once(cluster, parts):
    x = cluster.random((2000, 500), seed=0, parts=parts).persist()
    order = np.random.default_rng(0).permutation(2000)
    patched, repeated = x.copy(), order[:40].repeat(50)[order]
    patched[order] = x
    share = 1 - 1 / len(cluster.workers())
    for array, rows in [(mg.shuffle(x, seed=0), 2000), (x[order], 2000), (patched, 2000)]:
        before = bytes_sent(cluster)
        array.persist()
        assert bytes_sent(cluster) - before == pytest.approx(rows * share * 4000, rel=0.15)
    before = bytes_sent(cluster)
    x[repeated].persist()
    assert bytes_sent(cluster) - before < 40 * 4000 * len(cluster.workers())


def test_many_small_blocks_make_few_pieces(cpu):
    x = cpu.arange(5000, parts=1000).persist()
    shuffled = mg.shuffle(x, seed=3)
    assert sum(isinstance(step.work, work.Collect) for step in plan_of(shuffled).steps) == 1
    check(shuffled, cpu.permutation(5000, seed=3), exact=True)


def test_a_batch_of_a_lazy_shuffle_gathers_only_its_rows(ctx):
    x = ctx.random((10**9, 4), seed=0, parts=3)
    batch, order = mg.shuffle(x, seed=1)[-5:], ctx.permutation(10**9, seed=1)
    assert costs.peak_bytes(plan_of(batch)) < 10_000
    check(batch, x[order[-5:].compute()].compute(), exact=True)


def test_the_plan_counts_the_scratch_of_sorting_an_index(cpu):
    shuffled = mg.shuffle(
        cpu.random(2_000_000, seed=0, dtype=np.float32, parts=2).persist(), seed=0
    )
    predicted = costs.peak_bytes(plan_of(shuffled, goal="persist"))
    tracemalloc.start()
    shuffled.persist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= predicted <= 1.5 * peak


def test_a_few_rows_of_a_huge_array_make_only_those(ctx):
    index = ctx.asarray([7, 10**9, 3])
    x = ctx.arange(10**11, parts=4)
    check_all([(x[index], [7, 10**9, 3]), (x[[9, 2]], [9, 2])], exact=True)
    tall = ctx.arange(10**6, dtype=np.float64).reshape(-1, 1) * np.ones(2)
    check((tall @ tall.T)[index // 10**6][:, 2], [0.0, 4000, 0])


@each_layout
def test_a_shuffle_is_the_permutation_on_every_layout(ctx, layout):
    a, order = sample(), mg.Context(device="cpu").permutation(23, seed=5).compute()
    x = ctx.asarray(a, **layout).with_columns([*"abcdefghi"])
    mixed, labels, plain = mg.shuffle(x, ctx.arange(23, parts=2), a[:, 0], seed=5)
    pairs = [(mixed, a[order]), (labels, order), (plain, a[order, 0])]
    pairs += [(mg.shuffle(x, seed=5), a[order]), (x[ctx.permutation(23, seed=5)], a[order])]
    check_all(pairs, exact=True)
    assert mixed.columns == x.columns


@pytest.mark.parametrize("n", [0, 1, 2, 15, 16, 17, 1000, 70_001])
def test_a_permutation_holds_each_once_and_follows_its_seed_alone(ctx, cpu, n):
    found = ctx.permutation(n, seed=2, parts=3).compute()
    check(np.sort(found), np.arange(n), exact=True)
    check(cpu.permutation(n, seed=2, partition="replicated"), found, exact=True)
    assert n < 15 or not np.array_equal(found, ctx.permutation(n, seed=3).compute())


def test_a_permutation_past_32_bits(ctx, cpu):
    tail = ctx.permutation(1 << 40, seed=0)[-1000:].compute()
    assert len(set(tail)) == 1000 and tail.min() >= 0 and 1 << 39 < tail.max() < 1 << 40
    check(cpu.permutation(1 << 40, seed=0)[-1000:], tail, exact=True)


def test_permutations_look_random(cpu):
    counts = Counter(tuple(cpu.permutation(4, seed=seed).compute()) for seed in range(720))
    assert stats.chisquare([counts[x] for x in itertools.permutations(range(4))]).pvalue > 1e-3
    order = cpu.permutation(n := 100_000, seed=0).compute()
    for pair in ((np.arange(n), order), (order[1:], order[:-1]), (order[512:], order[:-512])):
        cells = np.histogram2d(*pair, bins=30)[0]
        assert stats.chisquare(cells.ravel()).pvalue > 1e-3
    assert abs((np.diff(order) > 0).mean() - 0.5) < 4 / math.sqrt(12 * n)


def test_bad_shuffles_are_refused(cpu):
    x = cpu.ones((4, 2))
    with pytest.raises(mg.ShapeError, match=r"same number of rows, got shapes \(4, 2\), \(3,\)"):
        mg.shuffle(x, np.ones(3), seed=0)
    with pytest.raises(ValueError, match="seed must be an integer"):
        mg.shuffle(x, seed=None)
    with pytest.raises(TypeError, match=r"takes a count.*mg\.shuffle"):
        cpu.permutation(x, seed=0)


@each_layout
def test_take(ctx, layout):
    a, picks = sample(), np.array([3, -1, 8, 3])
    x, far = ctx.asarray(a, **layout), picks * 40
    pairs = [
        (np.take(x, ctx.asarray(picks), axis), np.take(a, picks, axis)) for axis in (None, 0, -1)
    ]
    for mode in ("wrap", "clip"):
        pairs += [
            (x.take(i, 0, mode=mode), a.take(far, 0, mode=mode)) for i in (far, ctx.asarray(far))
        ]
    for indices, axis in [
        (2, 1),
        (17, None),
        ([[1, 2], [5, 0]], None),
        ([True, False], 0),
        ([], 0),
    ]:
        pairs.append((np.take(x, indices, axis), np.take(a, indices, axis)))
    check_all(pairs, exact=True)


def test_take_keeps_names_and_refuses_what_it_cannot_do(cpu):
    x = cpu.asarray(sample((4, 3))).with_columns([*"abc"])
    assert x.take([2, 0], 1).columns == x[:, cpu.asarray([2, 0])].columns == ("c", "a")
    assert x.take([2, 0], 0).columns == x[cpu.asarray([2, 0])].columns == x.columns
    with pytest.raises(mg.ShapeError, match="at most 2 dimensions"):
        x.take([[0, 1]], 0)
    with pytest.raises(ValueError, match="mode must be"):
        x.take([0], mode="nearest")


def test_scikit_learn_splits_on_the_workers(cluster, monkeypatch):
    a, b = sample((3000, 40)), sample(3000, seed=1)
    x, y = cluster.asarray(a), cluster.asarray(b)
    before = bytes_sent(cluster)
    ours, theirs = (train_test_split(*pair, random_state=0) for pair in ((x, y), (a, b)))
    parts = [part.persist() for part in ours]
    assert 0 < bytes_sent(cluster) - before < x.nbytes
    assert all("Route: direct" in part.explain() for part in ours)
    check_all(zip(parts, theirs, strict=True), exact=True)
    monkeypatch.setattr(cluster._runtime, "_run_as_graph", None)
    folds = KFold(3, shuffle=True, random_state=0)
    scores = cross_val_score(Ridge(), x, y, cv=folds, error_score="raise")
    np.testing.assert_allclose(scores, cross_val_score(Ridge(), a, b, cv=folds), atol=1e-9)
