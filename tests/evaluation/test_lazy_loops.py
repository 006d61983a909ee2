"""Loops with no `persist()`: they do about the work of the persisted form, in flat memory."""

import tracemalloc

import numpy as np
import pytest

import mgdense as mg
from mgdense.evaluation import evaluator
from mgdense.expr.nodes import walk
from mgdense.primitives.blocks import Materialize
from tests.helpers import check, on_workers, plan_of, sample

X = abs(sample((60, 40), seed=1))


def stencil(u, h):
    u = u.copy()
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u, h


def periodic(u, h):
    around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
    return u + 0.1 * (around - 4 * u), h


def balancing(u, h):
    u = u / u.sum(axis=0)
    return u / u.sum(axis=1, keepdims=True), h


def factoring(w, h):
    h = h * (w.T @ X) / (w.T @ w @ h + 1e-9)
    return w * (X @ h.T) / (w @ (h @ h.T) + 1e-9), h


STEPS = [stencil, periodic, balancing, factoring]


def start(ctx=None, partition="rows"):
    u, h = abs(sample((60, 36), seed=2)), abs(sample((36, 40), seed=3))
    if ctx is None:
        return u, h
    return ctx.asarray(u, partition=partition, parts=2), ctx.asarray(h, partition="replicated")


def repeated(step, state, count, after=lambda *state: state):
    for _ in range(count):
        state = after(*step(*state))
    return state[0]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_a_lazy_loop_gives_numpys_values(ctx, step, partition):
    check(repeated(step, start(ctx, partition), 9), repeated(step, start(), 9), scale=1e3)


def work_of(ctx, monkeypatch, call):
    """The elements that the workers' steps read."""
    run, read = ctx._runtime.run, []

    def counted(plan, values):
        read.extend(
            np.prod(x.shape) for step in plan.steps if not step.on_host for x in step.inputs
        )
        run(plan, values)

    with monkeypatch.context() as patch:
        patch.setattr(ctx._runtime, "run", counted)
        call().persist()
    return sum(read)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("count", [4, 30])
def test_a_lazy_loop_reads_at_most_twice_as_much_as_a_persisted_one(cpu, monkeypatch, step, count):
    state = start(cpu)
    lazy = work_of(cpu, monkeypatch, lambda: repeated(step, state, count))
    assert lazy <= 2 * work_of(cpu, monkeypatch, lambda: repeated(step, state, count, mg.persist))


def stored_by(*arrays):
    runtime, nodes = arrays[0]._runtime, [x._node for x in arrays]
    placed = evaluator.preview(runtime, nodes, "fetch")[0].placed
    return sum(type(node.op) is Materialize for node in placed.nodes)


def costly(x):
    for _ in range(20):
        x = np.tanh(x) * 1.5
    return x


def test_readers_that_share_a_pass_store_nothing(cpu):
    x, w = costly(start(cpu)[0]), np.ones(36)
    assert not stored_by(x.sum(), x.max(), x.var(), x.mean(axis=0))
    assert not stored_by(x.T @ mg.sigmoid(x @ w), (x @ w).sum())
    assert not stored_by(*(x[n : n + 10].sum() for n in range(0, 60, 10)))
    assert not stored_by(*(x[[n, n + 7]].sum() for n in range(5)))


def test_only_what_is_costly_and_fits_is_stored(cpu, tune):
    def passes(x):
        return abs(x - abs(x - x.mean()).mean()).mean()

    x = start(cpu)[0]
    assert stored_by(passes(costly(x))) == 1 and not stored_by(passes(x + 1))
    tune(cpu, worker_bytes=4 * x.nbytes)
    assert not stored_by(passes(costly(x)))


def test_cached_readers_do_not_change_what_a_product_reads(cpu):
    x = costly(start(cpu)[0])
    scale = abs(x - abs(x - x.mean()).mean()).mean()
    product = (x @ X[:36, :36]) / scale
    before = stored_by(product)
    first = product.compute()
    assert stored_by(product) == before and product.compute().tobytes() == first.tobytes()


@pytest.mark.parametrize("step", [stencil, periodic])
def test_a_part_of_a_loop_whose_checkpoints_are_stored_in_parts(cpu, tune, step):
    tune(cpu, panel_bytes=1 << 8)
    check(
        repeated(step, start(cpu), 12)[20:22, 18], repeated(step, start(), 12)[20:22, 18], scale=99
    )


@pytest.mark.parametrize("shape", [(300, 500), (100, 300)])
@pytest.mark.parametrize("partition", ["rows", "replicated"])
def test_a_running_total_lets_go_of_its_batches(cpu, shape, partition):
    total = cpu.zeros(shape, partition=partition)
    tracemalloc.start()
    try:
        for count in range(300):
            total += np.full(shape, float(count))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Eight batches, each with a copy on the worker, or a chain of 48 on the client.
    assert peak < (24 if total.nbytes > 1 << 20 else 70) * total.nbytes
    check(total, np.full(shape, 299 * 150.0))


def test_an_update_leaves_an_error_to_the_call_that_needs_the_value(cpu):
    total = cpu.ones((300, 500)).map_blocks(lambda block: block[:1])
    for _ in range(20):
        total += np.ones(total.shape)
    with pytest.raises(ValueError, match="shape"):
        total.compute()


@pytest.mark.parametrize("rows", [3, 40_000])
def test_appending_makes_one_join_of_few_blocks(cpu, rows):
    batches = [sample((rows, 4), seed=seed) for seed in range(60)]
    joined = cpu.asarray(batches[0])
    for batch in batches[1:]:
        joined = np.vstack([joined, cpu.asarray(batch)])
    assert len(on_workers(1, joined).placed.nodes) == 61
    assert len(joined.parts) == 60 if rows > 3 else len(joined.parts) <= 17
    check(joined, np.vstack(batches))


def test_persist_shares_a_pass_and_passes_other_values_on(ctx):
    x = ctx.asarray(a := sample((50, 3)), parts=2).with_columns(list("abc"))
    doubled, number, same, sums, again = mg.persist(y := 2 * x, 5, x, y.sum(axis=0), y)
    assert number == 5 and doubled.columns == same.columns == ("a", "b", "c")
    assert mg.persist() == () and "Passes: 0" in doubled.explain()
    for found, wanted in (doubled, 2 * a), (same, a), (sums, 2 * a.sum(0)), (again, 2 * a):
        check(found, wanted)
    again += 1
    check(mg.persist(again)[0], 2 * a + 1)
    check(doubled, 2 * a)


def test_persist_refuses_arrays_of_two_contexts(cpu):
    with mg.Context(device="cpu") as other, pytest.raises(mg.ContextError):
        mg.persist(cpu.ones(3), other.ones(3))


def test_what_lies_under_a_small_slice_is_never_stored_whole(ctx):
    def looped(x):
        part, u = (x * x + x / 2 - np.tanh(x) * x)[100:200], x[:100]
        for _ in range(100):
            u = np.vstack([u * 0.5 + part, (x[:0] * 2)])
        return u

    def deviations(x):
        part, mean = costly(x)[550:950], 0
        for _ in range(4):
            mean = abs(part - mean).mean()
        return mean

    x = ctx.asarray(a := sample((1000, 8)), parts=2)
    check(looped(x), looped(a), scale=99)
    check(deviations(x), deviations(a), scale=99)


def test_a_call_with_no_room_stores_nothing_for_speed(cpu, tune):
    x, a = costly(cpu.ones((600, 500), parts=2)), costly(np.ones((600, 500)))
    total = abs(x - abs(x - x.mean() / 2).mean() / 2).mean()
    assert stored_by(total) == 1
    tune(cpu, free_bytes=x.nbytes // 2, unchecked_bytes=0)
    assert not stored_by(total)
    check(total, abs(a - abs(a - a.mean() / 2).mean() / 2).mean(), scale=99)


@pytest.mark.parametrize("term", [lambda x: x, costly], ids=["cheap", "costly"])
def test_two_sweeps_over_lazy_arrays_hold_few_of_them(cpu, tune, term):
    x = cpu.ones((300, 500)).persist()
    tune(cpu, worker_bytes=30 * x.nbytes)
    terms = [term(x * count) for count in range(60)]
    mean = sum(terms) / 60
    spread = sum((each - mean) ** 2 for each in terms)
    tracemalloc.start()
    try:
        found = float(spread[0, 0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == pytest.approx(60 * np.var(term(np.arange(60.0))))
    assert peak < 30 * x.nbytes


def test_an_update_that_runs_its_chain_keeps_no_borrowed_memory(cpu):
    for count in range(6, 20):
        x = cpu.asarray(lent := np.ones((400, 400)), parts=2, copy=False)
        for _ in range(count):
            x[:200] = np.zeros((200, 400))
        own = x.copy().persist()
        lent[:] = 7
        assert float(own.sum()) == 200 * 400


def test_adding_arrays_that_the_user_holds_runs_nothing(cpu, monkeypatch):
    total, terms = cpu.zeros((300, 500)), [cpu.ones((300, 500)).persist() for _ in range(20)]
    runs = []
    monkeypatch.setattr(cpu._runtime, "run", lambda *args: runs.append(args))
    for term in terms:
        total += term
    assert not runs


def test_a_checkpoint_that_fails_unasked_is_tried_once(cpu):
    calls = []

    def fail(block):
        calls.append(None)
        assert len(calls) < 50
        raise RuntimeError("no")

    w = cpu.ones((50, 4)).map_blocks(fail).sum(axis=0)
    for _ in range(300):
        w += np.ones(4)
    assert float(cpu.ones(3).sum()) == 3 and len(calls) < 10
    with pytest.raises(RuntimeError, match="no"):
        w.compute()


def test_a_loop_that_fetches_at_each_step_makes_each_step_twice_at_most(embedded):
    x, a, functions = embedded.asarray(X, parts=2), X, []
    for _ in range(30):
        x, a = np.tanh(x) + 0.5 * x, np.tanh(a) + 0.5 * a
        formulas = (f for step in plan_of(x.max()).steps for f in step.work.formulas)
        functions.append(
            max([y.name for y in f.formula.instructions].count("tanh") for f in formulas)
        )
        check(x.max(), a.max())
    assert functions[10:] == [1] * 20


def test_a_long_expression_that_many_calls_read_stays_lazy(cpu):
    z = cpu.asarray(X)
    z = np.tanh((z - z.mean(axis=0)) / z.std(axis=0)) * 2 + np.sin(z) - 1
    for power in range(1, 9):
        float((z**power + 1).sum())
    assert "checkpoint" not in z.explain() and "tanh" in (z + 1).explain()


def test_the_slices_of_a_stencil_share_what_they_store(cpu):
    u = start(cpu)[0]
    for _ in range(4):
        u = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] + u[1:-1, 1:-1]
    assert sum(type(node.op) is Materialize for node in walk([u._node])) == 1
