"""A slice's offsets and a list's entries are inputs of a plan, so a loop over them plans once."""

import sys

import numpy as np
import pytest

import mgdense as mg
from mgdense.evaluation import running
from tests.helpers import check, check_all, each_layout, sample

ROWS, COLUMNS, BATCH = 600, 12, 32


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made during a test."""
    made, planned = [], running.planned

    def record(*args):
        made.append(planned(*args))
        return made[-1]

    monkeypatch.setattr(running, "planned", record)
    return made


def count_calls(function, *args):
    """The calls of mgdense's own Python functions."""
    calls = []

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(mg.__path__[0]):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(record)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_cached_norm_takes_at_most_120_calls():
    with mg.Context(device="cpu") as ctx:
        x, y = (ctx.asarray(sample((1000, 100), seed=seed), parts=2) for seed in (0, 1))
        counts = [count_calls(lambda: float(mg.nrm2(2 * x + y))) for _ in range(3)]
    assert 0 < counts[-1] <= 120


def squares(x, y, w, rows):
    batch = x[rows]
    return (batch.T @ (batch @ w - y[rows]) / BATCH).compute()


def logistic(x, y, w, rows):
    batch = x[rows]
    return np.asarray(batch.T @ (mg.sigmoid(batch @ w) - y[rows]) / BATCH)


def sliced_twice(x, y, w, rows):
    return np.asarray(x[rows].T @ (mg.sigmoid(x[rows] @ w) - y[rows]) / BATCH)


@pytest.mark.parametrize("gradient", [squares, logistic, sliced_twice])
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("vectors", [np.asarray, mg.Array], ids=["numpy", "arrays"])
def test_a_gradient_at_a_new_offset_takes_at_most_300_calls(gradient, parts, vectors):
    with mg.Context(device="cpu") as ctx:
        x, y, w = ctx.asarray(sample((ROWS, COLUMNS)), parts=parts), sample(ROWS), sample(COLUMNS)
        if vectors is mg.Array:
            y, w = ctx.asarray(y, parts=parts), ctx.asarray(w)
        counts = [count_calls(gradient, x, y, w, slice(i, i + BATCH)) for i in (0, 32, 71)]
    assert 0 < counts[-1] <= 300


MEANS, WEIGHTS = sample(COLUMNS, seed=1), sample((ROWS, 1), seed=2)
SELECTIONS = {
    "rows": lambda x, i: x[i : i + BATCH],
    "row": lambda x, i: x[i],
    "element": lambda x, i: x[i, i % COLUMNS],
    "column": lambda x, i: x[:, i % COLUMNS],
    "columns": lambda x, i: x[:, i % 9 : i % 9 + 3],
    "backwards": lambda x, i: x[i + 20 : i : -3],
    "of a reversal": lambda x, i: x[::-1][i : i + BATCH],
    "of a transpose": lambda x, i: x.T[:, i : i + BATCH],
    "of a slice": lambda x, i: x[i : i + BATCH][:, i % COLUMNS],
    "of a cast": lambda x, i: x.astype(np.float32)[i : i + BATCH],
    "centred": lambda x, i: (x - MEANS)[i : i + BATCH],
    "weighted": lambda x, i: ((x - MEANS) * WEIGHTS)[i : i + BATCH, i % COLUMNS],
    "listed rows": lambda x, i: x[[i, i + 2, 2 * i + 5]],
    "shuffled rows": lambda x, i: x[[i + 300, 7, 2 * i + 250]],
    "listed columns": lambda x, i: (x - MEANS)[:, [i % COLUMNS, 3]],
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("parts", [1, 3])
def test_a_loop_plans_once(ctx, plans, select, parts):
    values = sample((ROWS, COLUMNS))
    x = ctx.asarray(values, parts=parts)
    for i in (0, 1, 17, 64, 95):
        check(select(x, i), select(values, i), exact=True)
        if not i:
            plans.clear()
    assert not plans


def test_a_loop_over_an_array_on_the_client_plans_once(cpu, plans):
    values = sample((ROWS, COLUMNS))
    x = cpu.asarray(values, partition="replicated")
    for i in (0, 1, 17, 595):
        check(x[i : i + 5] + x[i], values[i : i + 5] + values[i], exact=True)
    assert len(plans) == 1


def test_a_loop_plans_once_for_each_block(plans):
    with mg.Context(device="cpu") as ctx:
        values = sample((4000, 3))
        x = ctx.asarray(values, parts=100)
        plans.clear()
        for i in range(0, 4000, 10):
            check(x[i : i + 10].sum(axis=0), values[i : i + 10].sum(axis=0))
    assert len(plans) == 100


def random_key(rng, shape):
    key = []
    for size in shape:
        start, step = int(rng.integers(size)), int(rng.choice([1, 1, 1, 2, -1, -3]))
        stop = start + step * int(rng.integers(1, 6))
        span = slice(start, stop if stop >= 0 else None, step)
        key.append([start, span, span, slice(None)][rng.integers(4)])
    return tuple(key)


@each_layout
def test_random_slices_agree_with_numpy(ctx, layout):
    rng, a, b, row = np.random.default_rng(0), sample(), sample(seed=1), sample(9, seed=2)
    x, y = ctx.asarray(a, **layout), ctx.asarray(b, parts=(10, 13))
    sources = [(x, a), (x.T, a.T), (x[::-1], a[::-1]), (x * y - row, a * b - row)]
    sources += [(x[1:] - x[:-1], a[1:] - a[:-1]), (x - x[0], a - a[0])]
    for _ in range(4):
        pairs = []
        for array, values in sources:
            first = random_key(rng, values.shape)
            second = random_key(rng, values[first].shape)
            pairs += [(array[first], values[first]), (array[first][second], values[first][second])]
        check_all(pairs, exact=True)


def test_equal_slices_are_one_and_unequal_ones_are_two(ctx):
    values = sample((ROWS, COLUMNS))
    x = ctx.asarray(values, parts=2)
    for i, j in ((5, 5), (5, 40), (7, 7), (40, 5)):
        check(x[i : i + 9] - x[j : j + 9], values[i : i + 9] - values[j : j + 9], exact=True)
    assert (x[5:50].sum() + x[5:50].max()).explain().count("= view") == 1


def test_a_persisted_slice_is_a_copy_unless_it_is_a_whole_block(cpu):
    x = cpu.asarray(sample((ROWS, COLUMNS)), parts=3)

    def shares_memory(part):
        ours, theirs = (each._node.op.blocks[1].block for each in (x, part.persist()))
        return np.shares_memory(ours, theirs)

    assert not shares_memory(x[210:250])
    assert shares_memory(x[200:400])


def test_a_lost_block_of_a_slice_is_made_again_at_its_own_offset():
    with mg.Context.local(2, device="cpu") as ctx:
        x = ctx.random((ROWS, COLUMNS), seed=0, parts=2).persist()
        values, starts = x.compute(), (3, 50, 310, 400)
        parts = [(2 * x[i : i + BATCH]).persist() for i in starts]
        ctx.client.restart_workers([next(iter(ctx.client.nthreads()))])
        check_all([(p, 2 * values[i : i + BATCH]) for p, i in zip(parts, starts, strict=True)])


def test_tasks_read_a_slice_at_its_offset(cluster):
    values = sample((ROWS, COLUMNS))
    x = cluster.asarray(values, parts=2)
    for i in (1, 7, 4):
        result = (x[:, i : i + 2] - x[:, :2]).map_blocks(abs)
        check(result, abs(values[:, i : i + 2] - values[:, :2]), exact=True)


def test_a_slice_of_a_functions_stored_result_plans_once(cpu, plans):
    values = sample((ROWS, COLUMNS))
    x = cpu.asarray(values, parts=2).map_blocks(abs)
    check(x, abs(values), exact=True)
    plans.clear()
    for i in (0, 9, 50):
        check(x[i : i + BATCH], abs(values[i : i + BATCH]), exact=True)
    assert len(plans) == 1


@pytest.mark.parametrize("depth", [10, 22, 23, 24, 40])
def test_a_long_chain_on_a_slice_of_a_lazy_array_is_right(cpu, depth):
    """Its checkpoints must not store the nodes that are right only where the slice reads them."""
    results, values = [], sample((ROWS, COLUMNS))
    for lazy in (cpu.asarray(values, parts=2), values):
        for _ in range(depth):
            lazy = lazy + 1
        part = total = lazy[40:72]
        for _ in range(60):
            total = total + 2 * part
        results.append(total)
    check(*results, exact=True)


@pytest.mark.gpu
def test_a_filter_that_keeps_all_of_a_slice_does_not_keep_its_parent(context_for):
    x = context_for("cuda").asarray(sample((ROWS, COLUMNS)))
    kept = x[40:72][x[40:72, 0] < 100].persist()
    ours, theirs = (each._node.op.blocks[0].block for each in (x, kept))
    assert ours.data.mem.ptr != theirs.data.mem.ptr


@pytest.mark.parametrize("parts", [1, 3])
def test_an_update_from_a_slice_of_the_same_array_reads_the_old_values(embedded, parts):
    values = sample((3000, 300))
    x = embedded.asarray(values, parts=parts)
    for i in (3, 40, 11):
        for each in (x, values):
            each[i : i + 20] = 2 * each[i + 7 : i + 27]
            each[:, i] = each[:, i + 1] + each[:, i]
            each -= each[i].copy()
        x = x.persist()
    check(x, values, exact=True)
