"""How the scheduler learns of the blocks of direct calls, frees them and makes them again."""

import gc
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from distributed import SchedulerPlugin

import mgdense as mg
from tests.helpers import check, eventually, futures_of, sample
from tests.runtime.client.test_direct import MAKERS, tasks_made


@pytest.fixture(scope="module")
def own():
    with mg.Context.local(2, device="cpu") as ctx:
        yield ctx


@pytest.fixture
def ctx(own):
    """A cluster that each test must leave empty."""
    own.client.wait_for_workers(2, 60)
    yield own
    gc.collect()
    tasks = own.client.cluster.scheduler.tasks
    assert eventually(lambda: not tasks and not held(own)), (tasks, held(own))


@pytest.fixture
def unreported(own, monkeypatch):
    """The scheduler hears of no block until a call needs it to, or the test is over."""
    monkeypatch.setattr("mgdense.runtime.client.lineage.LineageLog._schedule", lambda *_: None)
    yield
    own._runtime._lineage.flush()


def held(ctx):
    return sum(ctx.client.run(lambda dask_worker: len(dask_worker.data)).values())


def kill_one(ctx):
    address, pid = min(ctx.client.run(os.getpid).items())
    return lambda: os.kill(pid, signal.SIGKILL), address


def test_the_scheduler_and_its_plugins_learn_of_blocks_unasked(ctx):
    class Watcher(SchedulerPlugin):
        name, seen = "watcher", ()

        def update_graph(self, scheduler, *, tasks, **kwargs):
            self.seen = [*self.seen, *tasks]

    scheduler = ctx.client.cluster.scheduler
    scheduler.add_plugin(watcher := Watcher())
    before = tasks_made(ctx)
    x = ctx.ones((100, 10), parts=4).persist()
    assert eventually(lambda: sum(map(len, ctx.client.has_what().values())) == 4)
    scheduler.remove_plugin("watcher")
    assert sum(ctx.client.nbytes().values()) == x.nbytes
    assert len(watcher.seen) == 4 and tasks_made(ctx) == before


def test_dropped_blocks_go_with_the_next_call_and_never_reach_the_scheduler(ctx, unreported):
    x = ctx.zeros(10, parts=2).persist()
    for _ in range(10):
        (x + 1).persist()
        assert held(ctx) == 4
    ctx._runtime._lineage.flush()
    assert len(ctx.client.cluster.scheduler.tasks) == held(ctx) == 2


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("reported", [False, True])
def test_a_death_right_after_the_call_changes_no_bit(ctx, cpu, unreported, maker, reported, tune):
    def made(where):
        tune(where, panel_bytes=200_000, large_bytes=100_000, small_bytes=10_000)
        x = where.random((1200, 300), seed=0, parts=4).persist()
        return (MAKERS[maker](x[::-1].persist()) + 1).persist()

    (kill, victim), x = kill_one(ctx), made(ctx)
    if reported:
        futures_of(x)
    kill()
    check(x, made(cpu).compute(), exact=True)
    assert victim not in ctx.client.nthreads()
    ctx.client.cluster.scheduler.validate_state()


def test_dask_makes_a_lost_block_again_with_no_call_of_ours(ctx):
    kill, _ = kill_one(ctx)
    theirs = mg.shuffle(ctx.arange(1000, parts=4).persist(), seed=0).persist().to_dask()
    kill()
    found = theirs.compute(scheduler=ctx.client)
    check(found, ctx.permutation(1000, seed=0), exact=True)


def test_a_block_keeps_the_values_that_the_call_was_given(ctx, unreported):
    (kill, _), a = kill_one(ctx), sample()
    x = ctx.asarray(a, parts=2)
    a[:] = 0
    kill()
    check(x, sample(), exact=True)


def test_retiring_a_worker_loses_no_block_that_is_still_unreported(unreported):
    with mg.Context.local(2, device="cpu") as ctx:
        x = ctx.asarray(a := sample((2000, 200)))
        for _ in range(40):
            x = (x + 1).persist()
            a = a + 1
        ctx.client.retire_workers([min(ctx.client.nthreads())])
        check(x, a, exact=True)


@pytest.mark.parametrize("ending", ["ctx.close()", "os._exit(0)"])
def test_the_blocks_of_a_client_that_goes_are_freed(ctx, ending):
    script = f"""
import os, mgdense as mg, mgdense.runtime.client.lineage as lineage
lineage._DELAY_SECONDS = 999
ctx = mg.Context.connect({ctx.client.scheduler.address!r}, device="cpu")
x = ctx.ones(100, parts=2).persist()
print(sum(ctx.client.run(lambda dask_worker: len(dask_worker.data)).values()), flush=True)
{ending}
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2\n"


def test_closing_a_context_frees_its_unreported_blocks_on_a_shared_client(ctx):
    with mg.Context(ctx.client, device="cpu") as other:
        x = other.ones(100, parts=2).persist()
    assert eventually(lambda: not held(ctx)) and x.shape == (100,)


def test_waiting_blocks_count_as_memory_and_what_would_spill_is_left_to_tasks(unreported, caplog):
    def weight(dask_worker):
        return dask_worker.data.fast.total_weight

    with mg.Context.local(1, device="cpu") as ctx, caplog.at_level("INFO", "mgdense"):
        ctx.client.run(lambda dask_worker: setattr(dask_worker.data, "n", 1_000_000))
        x = ctx.ones(100_000, parts=4).persist()
        assert [*ctx.client.run(weight).values()] == [800_000] and tasks_made(ctx) == 0
        check((x + 1).persist(), np.full(100_000, 2.0))
        assert "would have to spill" in caplog.text


def test_closing_a_context_frees_the_blocks_of_a_batch_that_is_on_its_way(ctx):
    pid = min(ctx.client.run(os.getpid).values())
    with mg.Context(ctx.client, device="cpu") as other:
        x = other.ones(100, parts=3).persist()
        os.kill(pid, signal.SIGSTOP)
        eventually(other._runtime._lineage._reporting.locked)
    time.sleep(0.2)
    os.kill(pid, signal.SIGCONT)
    assert eventually(lambda: not held(ctx)) and x.shape == (100,)
