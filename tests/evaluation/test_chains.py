"""Long chains of lazy calls: built with no work, cut when evaluated, and flat in a loop."""

import gc
import weakref

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr.nodes import Node
from tests.helpers import check, sample


def added(y, count):
    for _ in range(count):
        y = y + 1
    return y


def test_building_runs_nothing_and_a_call_makes_only_its_part(ctx, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ctx._runtime, "run", None)
        y = added(ctx.zeros((1 << 24, 1 << 20), parts=2), 300)
        y[5, 1:3] = -1
        y = added(y.T, 60).T
        assert "checkpoint(s) of a long chain" in y[4:6, :3].explain()
    check(y[4:6, :3], [[360.0, 360, 360], [360, 59, 59]])
    check(y[:: -(1 << 22), -1].sum(), 4 * 360.0)
    assert str(y).count("360.") == 36


def test_a_chain_that_does_not_fit_fuses_on(cpu, tune):
    tune(cpu, panel_bytes=1 << 10, large_bytes=1 << 20, free_bytes=0)
    total = added(cpu.zeros((100, 100)), 600).sum()
    assert "Before" not in total.explain() and float(total) == 6e6


@pytest.mark.parametrize(
    "step",
    [
        lambda y, a: y + 1,
        lambda y, a: y - y.mean(axis=0) + 1,
        lambda y, a: y[::-1] * 0.5 + y * 0.5,
        lambda y, a: y @ a,
        lambda y, a: np.concatenate([y[1:], y[:1]]),
    ],
)
@pytest.mark.parametrize("partition", ["rows", "replicated"])
def test_a_long_history_evaluated_at_once(cpu, step, partition):
    a, expected = np.linalg.qr(sample((4, 4)))[0], sample((50, 4))
    y = cpu.asarray(expected, partition=partition)
    for _ in range(700):
        y, expected = step(y, a), step(expected, a)
    check(y, expected, scale=1e3)


def growth(ctx, step, warm, more):
    """Of the nodes alive and the bytes in blocks, over more steps of a loop."""
    sizes = []
    for count in (warm, more):
        for _ in range(count):
            step()
        gc.collect()
        alive = sum(type(item) is Node for item in gc.get_objects())
        sizes.append((alive, sum(held.block.nbytes for held in ctx._runtime._held.all())))
    return np.subtract(*sizes[::-1])


def test_a_solver_whose_solution_is_never_read_stays_flat(cpu, tune):
    tune(cpu, panel_bytes=1 << 20, large_bytes=1 << 20, small_bytes=64)
    s = cpu.asarray(np.diag(np.geomspace(1, 1e9, 1100)), parts=2)
    r = cpu.ones(1100, parts=2)
    state = [0 * r, r, r, float(r @ r)]

    def step():
        x, r, p, size = state
        alpha = size / float(p @ (q := s @ p))
        x, r = x + alpha * p, r - alpha * q
        state[:] = x, r, r + float(r @ r) / size * p, float(r @ r)

    nodes, nbytes = growth(cpu, step, 60, 200)
    assert nodes < 400 and nbytes < 30 * r.nbytes
    np.testing.assert_allclose((1 - s @ state[0]).compute(), state[1].compute(), atol=1e-3)


@pytest.mark.parametrize("reads", ["sum", "element"])
def test_an_update_loop_stays_flat(cpu, reads):
    y, total = cpu.zeros((300, 500)), cpu.zeros(())

    def step():
        y.__iadd__(1)
        total.__iadd__(seen := y.sum() if reads == "sum" else y[3, 4])
        float(seen)

    nodes, nbytes = growth(cpu, step, 150, 300)
    assert nodes < 400 and nbytes < 2 * y.nbytes
    assert float(y[0, 0]) == 450 and float(total) == 450 * 451 / 2 * (
        y.size if reads == "sum" else 1
    )


def test_a_loop_on_part_of_a_huge_array_takes_few_steps_each_time(cpu, monkeypatch):
    y, run, runs = cpu.zeros((1 << 24, 1 << 20)), cpu._runtime.run, []
    monkeypatch.setattr(cpu._runtime, "run", lambda *args: (runs.append(1), run(*args)))
    for count in range(1, 501):
        y = y + 1
        assert float(y[7, 9]) == count
    assert len(runs) < 520


def test_a_sum_over_arrays_that_come_and_go_holds_few(cpu):
    total, blocks = 0, []
    for seed in range(200):
        chunk = cpu.asarray(np.full((9, 9), seed), parts=2)
        blocks.append(weakref.ref(chunk._node.op.blocks[0]))
        total = total + chunk.sum()
    assert sum(block() is not None for block in blocks) < 40 and int(total) == 81 * 199 * 100


def test_a_computed_result_lets_go_of_its_source(cpu):
    x = cpu.asarray(sample(), parts=2)
    block, means = weakref.ref(x._node.op.blocks[0]), x.mean(axis=0)
    means.compute()
    del x
    assert block() is None
    check(means, sample().mean(axis=0))


def test_what_lies_behind_a_cut_is_still_known(cpu, tmp_path):
    np.save(tmp_path / "x.npy", a := sample())
    assert added(cpu.read(tmp_path / "x.npy"), 200).reads_files
    assert np.may_share_memory(added(cpu.asarray(a, copy=False), 200), a)


def test_a_cut_that_a_stage_and_the_call_both_read(cpu, tune):
    tune(cpu, free_bytes=0)
    w = added(cpu.zeros((100, 100)), 48)
    u = added(w, 60)
    y = added(w.sum(axis=1), 60)
    check(u.sum() + y.sum(), 108e4 + 486e3)


def test_a_gram_matrix_of_small_batches_holds_few(cpu):
    total, blocks = cpu.zeros((60, 60)), []
    for _ in range(300):
        batch = cpu.asarray(np.ones((10, 60)))
        blocks.append(weakref.ref(batch._node.op.blocks[0]))
        total = total + batch.T @ batch
    assert sum(block() is not None for block in blocks) < 100 and float(total[0, 0]) == 3000


def test_the_terms_of_a_sum_do_not_each_compute_their_shared_history(cpu, monkeypatch):
    y, run, runs = added(cpu.zeros((50, 4)), 46), cpu._runtime.run, []
    total = sum(y * count for count in range(40))
    monkeypatch.setattr(cpu._runtime, "run", lambda *args: (runs.append(1), run(*args)))
    assert float(total.sum()) == 200 * 46 * 780 and len(runs) < 10


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (x.T @ np.tanh(x @ np.ones(8))).compute(),
        lambda x: mg.linalg.aslinearoperator(x) @ np.ones(8),
        lambda x: added(x, 300).sum().compute(),
    ],
)
def test_a_dropped_array_is_freed_with_no_collection(cpu, use):
    x = cpu.random((4000, 8), seed=0).persist()
    block = weakref.ref(x._node.op.blocks[0])
    gc.disable()
    try:
        use(x)
        del x
        assert block() is None
    finally:
        gc.enable()
