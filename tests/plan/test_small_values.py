"""The small results of one block stay on its GPU. The CPU makes the same plans if it is told to."""

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr.elementwise import EXACT_FOR_REALS
from tests.helpers import check, plan_of, round_trips, sample, special_values


@pytest.fixture
def near(ctx, tune):
    tune(ctx, resident_devices=("cuda", "cpu"))
    return ctx


def on_host(*arrays, goal="persist"):
    """The labels of the steps that run in NumPy, or bring a value there."""
    return [step.label for step in plan_of(*arrays, goal=goal).steps if step.output.on_host]


def test_nothing_is_fetched_between_two_passes(embedded, tune):
    tune(embedded, resident_devices=("cuda", "cpu"))
    x, v = embedded.asarray(a := sample((40, 40))), embedded.asarray(b := sample(40))
    y = x @ v
    for lazy, expected in [
        (y / mg.nrm2(y), a @ b / np.linalg.norm(a @ b)),
        ((x - x.mean(axis=0)) / np.exp(x.std()), (a - a.mean(axis=0)) / np.exp(a.std())),
        (x @ (x.T @ np.tanh(y)), a @ (a.T @ np.tanh(a @ b))),
    ]:
        assert not on_host(lazy)
        check(lazy.persist(), expected, scale=100)


def test_one_worker_needs_one_round_trip_for_them(cluster, tune):
    tune(cluster, resident_devices=("cuda", "cpu"))
    x = cluster.asarray(a := sample(), parts=1)
    centred = x - x.mean(axis=0)
    assert round_trips(centred, goal="persist") == 1
    check(centred.persist(), a - a.mean(axis=0))


def test_exact_work_for_the_client_takes_no_kernel(near):
    x = near.asarray(sample(), parts=1)
    steps = plan_of(x.sum() / x.max() + 1).steps
    assert [step.label for step in steps if not step.on_host] == ["sum_max"]


def test_the_results_of_several_blocks_are_merged_in_numpy(near):
    assert "merge" in on_host(near.asarray(sample(), parts=2).sum(axis=0))


@pytest.mark.parametrize("order", ["C", "F"])
def test_what_is_cached_changes_no_bit(near, order):
    x = near.asarray(sample((300, 40), np.float32), parts=1, order=order)

    def built():
        scale = np.exp(means := x.mean(axis=0))
        gram = np.tanh((x.T @ x).T / 300)
        return [means, scale, gram], x @ (gram @ gram) * np.log(scale.sum())

    expected = built()[1].compute()
    for number in range(3):
        for keep in (mg.compute, mg.persist):
            small, result = built()
            keep(small[number])
            check(result, expected, exact=True)


@pytest.mark.parametrize(
    "view", [lambda g: g.T, lambda g: g[1:, 3:], lambda g: g[::-1, ::2]], ids=["T", "slice", "step"]
)
def test_a_cached_view_changes_no_bit_of_its_readers(embedded, view):
    x = embedded.asarray(a := sample((300, 60), np.float32), parts=1)

    def built(x):
        small = view(x.T @ np.tanh(x)) / 300
        return small, [small.sum(axis=0), small.sum(), small.T @ small, small @ small[0]]

    for number, expected in enumerate(built(a)[1]):
        check(first := np.asarray(built(x)[1][number].persist()), expected, scale=100)
        small, readers = built(x)
        small.compute()
        check(readers[number].persist(), first, exact=True)


def test_a_small_result_keeps_no_block_alive_and_shares_no_lent_memory(cpu, tune):
    tune(cpu, resident_devices=("cpu",))
    lent = sample(9)
    x = cpu.asarray(lent, copy=False)
    kept = x.repartition("replicated").persist()
    lent[:] = 0
    check(kept, sample(9), exact=True)
    row = cpu.asarray(sample())[3].repartition("replicated").persist()
    block = row._node.op.blocks[0].block
    assert block.base is None or block.base.size == block.size


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exact_functions_have_numpys_bits(context_for, dtype):
    values = np.concatenate([special_values(dtype), sample(200, dtype) * dtype(1e3)])
    a, b = np.meshgrid(values, values)
    x, y = map(context_for("cuda").asarray, (a, b))
    for function in (getattr(np, name) for name in sorted(EXACT_FOR_REALS - {"where"})):
        with np.errstate(all="ignore"):
            found, expected = function(*(x, y)[: function.nin]), function(*(a, b)[: function.nin])
        check(found, expected, exact=True)
        assert (np.signbit(found.compute()) == np.signbit(expected))[expected == expected].all()


def test_a_solvers_vector_in_several_blocks_is_persisted_on_the_client(cluster):
    x, v = cluster.asarray(a := sample((40, 40))), cluster.asarray(b := sample(40))
    kept = (x @ v).persist()
    assert kept.parts == x.parts and round_trips(x @ kept) == 1
    check(kept, a @ b, scale=10)
    check(kept.map_blocks(abs), abs(a @ b), scale=10)
