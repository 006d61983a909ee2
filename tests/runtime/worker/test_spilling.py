"""CPU workers with too little memory for an exchange spill it or refuse it, and stay alive."""

import gc
import os
import time
from functools import partial

import dask
import numpy as np
import pytest
from distributed import Client

import mgdense as mg
from mgdense.plan.programs.spilling import for_spilling
from tests.helpers import eventually, sample
from tests.runtime.client.test_direct import small_cluster

ROWS, COLUMNS = 1_000_000, 80


@pytest.fixture(scope="module")
def small_workers():
    with mg.Context.local(2, device="cpu", memory_limit="500MB") as ctx:
        yield ctx


@pytest.fixture
def tight(small_workers):
    """A context whose workers start empty, and must outlive the test."""
    gc.collect()
    sizes = partial(small_workers.client.run, lambda dask_worker: len(dask_worker.data))
    assert eventually(lambda: not any(sizes().values()))
    pids = small_workers.client.run(os.getpid)
    yield small_workers
    assert small_workers.client.run(os.getpid) == pids


def numbered(ctx, **layout):
    """640 MB, in which each entry is its own position."""
    rows = ctx.arange(ROWS, dtype=np.float64, parts=ctx.zeros((ROWS, COLUMNS), **layout).parts)
    return (COLUMNS * rows[:, None] + np.arange(COLUMNS, dtype=np.float64)).persist()


def test_a_repartition_spills(tight):
    x = numbered(tight).repartition("cols").persist()
    assert sum(worker.on_disk for worker in tight.workers()) > 0
    wanted = np.arange(COLUMNS) + COLUMNS * np.arange(0, ROWS, 9973)[:, None]
    np.testing.assert_array_equal(x[::9973].compute(), wanted)


def test_a_shuffle_spills(tight, cpu):
    x = mg.shuffle(numbered(tight), seed=0).persist()
    order = mg.shuffle(cpu.arange(ROWS), seed=0).compute()
    np.testing.assert_array_equal(x[:, 7].compute(), COLUMNS * order + 7)


def test_an_operand_in_another_order_spills(tight):
    x = numbered(tight)
    y = (x[::-1] + x).persist()
    np.testing.assert_array_equal(y[:, 0].compute(), COLUMNS * (ROWS - 1))


def test_a_sort_spills(tight):
    x = np.sort((-numbered(tight)).persist(), axis=0).persist()
    np.testing.assert_array_equal(x[:, 7].compute(), -(COLUMNS * np.arange(ROWS)[::-1] + 7))


@pytest.mark.parametrize(
    "exchange",
    [lambda x: x.repartition("cols", 2), lambda x: mg.shuffle(x, seed=0), lambda x: x[::-1] + x],
    ids=["repartition", "shuffle", "reversal"],
)
@pytest.mark.parametrize("parts", [2, 4])
def test_blocks_too_large_to_exchange_are_refused_with_the_bytes_and_fix(tight, exchange, parts):
    x = numbered(tight, parts=parts)
    with pytest.raises(mg.OutOfMemoryError, match=r"needs [\d,]{11,} bytes.*use more parts"):
        exchange(x).persist()
    assert float(tight.ones(1 << 20).persist().sum()) == 1 << 20


def test_memory_that_a_worker_has_lost_since_the_context_opened_counts(tight):
    tight.client.run(lambda dask_worker: setattr(dask_worker, "ballast", np.ones(25_000_000)))
    try:
        with pytest.raises(mg.OutOfMemoryError, match="one step of this needs 250,000,"):
            tight.ones(62_500_000, parts=2).persist()
    finally:
        tight.client.run(lambda dask_worker: delattr(dask_worker, "ballast"))


def test_memory_that_other_work_held_when_the_context_opened_is_used_again(caplog):
    with (
        small_cluster(1, processes=True, memory_limit="600MB") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.run(lambda dask_worker: setattr(dask_worker, "ballast", np.ones(40_000_000)))
        with mg.Context(client, device="cpu") as ctx, caplog.at_level("INFO", "mgdense"):
            client.run(lambda dask_worker: delattr(dask_worker, "ballast"))
            assert float(ctx.ones(20_000_000).persist().sum()) == 20_000_000
            assert "as a graph" not in caplog.text and not ctx.workers()[0].on_disk


@pytest.mark.parametrize(("threads", "parts"), [(1, 10), (4, 40)])
def test_the_threads_of_a_worker_share_its_memory_for_default_blocks(threads, parts):
    """Each runs a step on blocks of its own, so larger ones would get the worker killed."""
    options = {"memory_limit": "1GB", "threads_per_worker": threads}
    with mg.Context.local(2, device="cpu", **options) as ctx:
        assert len(ctx.zeros((ROWS, COLUMNS)).parts) == parts


def test_workers_with_many_threads_run_fewer_tasks_at_once_while_they_spill():
    def threads():
        return {*ctx.client.run(lambda dask_worker: dask_worker.state.nthreads).values()}

    with mg.Context.local(2, device="cpu", memory_limit="500MB", threads_per_worker=8) as ctx:
        pids = ctx.client.run(os.getpid)
        x = mg.shuffle(numbered(ctx), seed=0).persist()
        assert min(threads()) < 8
        assert float(x[:, 0].sum()) == COLUMNS * ROWS * (ROWS - 1) // 2
        assert eventually(lambda: threads() == {8}) and ctx.client.run(os.getpid) == pids


def test_work_that_fits_goes_directly_and_leaves_the_disk_alone(tight, caplog):
    with caplog.at_level("INFO", "mgdense"):
        x = tight.ones((100_000, COLUMNS)).persist().repartition("cols").persist()
    assert "as a graph" not in caplog.text and float(x.sum()) == 100_000 * COLUMNS
    assert not any(worker.on_disk for worker in tight.workers())


@pytest.mark.parametrize(
    "work",
    [
        lambda x: (2 * x + 1).repartition("cols", 5),
        lambda x: mg.shuffle(x, seed=1),
        lambda x: x.T.reshape(-1, 30),
        lambda x: np.sort(x, axis=0),
        lambda x: (x.repartition("cols", 4) @ x[:60, :9]).repartition("cols", 3),
    ],
    ids=["repartition", "shuffle", "reshape", "sort", "product"],
)
def test_a_plan_that_is_rewritten_to_spill_gives_the_same_bits(
    context_for, monkeypatch, work, tune
):
    ctx, rewritten = context_for("cpu-cluster"), []
    x = ctx.asarray(sample((4000, 60)), parts=12).persist()
    tune(ctx, panel_bytes=200_000)
    wanted = work(x).persist().compute()

    def watched(plan):
        rewritten.append((result := for_spilling(plan)).steps != plan.steps)
        return result

    monkeypatch.setattr("mgdense.plan.programs.tasks.for_spilling", watched)
    monkeypatch.setattr(ctx._runtime, "room_bytes", 2_000_000)
    monkeypatch.setattr(ctx._runtime, "plans", type(ctx._runtime.plans)(8))
    monkeypatch.setattr(ctx._runtime, "_stages", lambda plan: "the test says so")
    np.testing.assert_array_equal(work(x).persist().compute(), wanted)
    assert any(rewritten)


def test_a_death_by_memory_is_named_as_one():
    def greedy(block):
        taken = np.ones(50_000_000)
        time.sleep(30)
        return block + taken[0]

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        mg.Context.local(1, device="cpu", memory_limit="400MB") as ctx,
        pytest.raises(mg.OutOfMemoryError, match=r"Dask killed it.*memory_limit") as caught,
    ):
        ctx.ones(1 << 18).map_blocks(greedy).persist()
    assert "GIL" not in str(caught.value)
