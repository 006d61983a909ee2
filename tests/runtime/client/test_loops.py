"""`mg.loop` on a cluster: the workers take the steps, and a failure costs only some of them."""

import logging
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import mgdense as mg
from mgdense.runtime.client.direct import DirectRoute
from mgdense.runtime.execution.executor import Executor
from tests.helpers import POOL, check, eventually, sample
from tests.methods import METHODS, check_same, plain_loop
from tests.runtime.client.test_direct import tasks_made
from tests.runtime.scheduler.test_backups import is_safe, kill
from tests.runtime.test_faults import homes


@pytest.fixture
def calls(monkeypatch):
    """For each direct call, whether it is a segment of a loop."""
    seen, plain = [], DirectRoute.run

    def run(route, programs, values, token, homes, segment=None):
        seen.append(segment is not None)
        plain(route, programs, values, token, homes, segment)

    monkeypatch.setattr(DirectRoute, "run", run)
    return seen


@pytest.fixture(scope="module")
def opened():
    contexts = {}
    yield contexts
    for context in contexts.values():
        context.close()


@pytest.fixture
def three(opened, device):
    if device not in opened:
        opened[device] = mg.Context.local(3, device=device, **POOL)
    opened[device].client.wait_for_workers(3, 60)
    return opened[device]


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_the_client_makes_no_call_for_each_step(cluster, calls, tune, method):
    tune(cluster, segment_seconds=1000)
    step, state = method(cluster, np.float64, {"parts": 3})
    before, made = len(calls), tasks_made(cluster)
    mg.loop(step, state, steps=60)
    assert sum(calls) == 1 and len(calls) - before < 15 and tasks_made(cluster) == made


@pytest.mark.parametrize("name", ["conjugate_gradients", "nmf", "stencil"])
def test_segments_change_no_bit(cluster, calls, tune, name):
    tune(cluster, segment_seconds=0)
    step, state = METHODS[name](cluster, np.float64, {"parts": 3})
    check_same(mg.loop(step, state, steps=20)[0], plain_loop(step, state, 20)[0])
    assert sum(calls) > 15


def test_the_bits_do_not_depend_on_the_number_of_workers(three, context_for):
    for method in METHODS.values():
        loops = (method(x, np.float32, {"parts": 4}) for x in (three, context_for(three.device)))
        check_same(*(mg.loop(step, state, steps=20)[0] for step, state in loops))


def test_messages_larger_than_a_socket_holds_pass_both_ways(cluster, calls, tune):
    tune(cluster, exchanged_bytes=1 << 30)
    x = cluster.asarray(values := sample((2, 2_000_000)), parts=2)
    check(mg.loop(lambda x: x + x[::-1], x, steps=3)[0], 4 * (values + values[::-1]))
    assert sum(calls) >= 1


def test_a_step_that_moves_much_is_a_call_of_its_own(cluster, calls, tune, caplog):
    tune(cluster, exchanged_bytes=100)
    step, state = METHODS["stencil"](cluster, np.float64, {"parts": 2})
    with caplog.at_level(logging.INFO, "mgdense"):
        check_same(mg.loop(step, state, steps=9)[0], plain_loop(step, state, 9)[0])
    assert not any(calls) and "step by step, since a worker receives" in caplog.text


def test_workers_exchange_over_the_clusters_tls(calls):
    pytest.importorskip("cryptography")
    with mg.Context.local(2, device="cpu", security=True) as ctx:
        step, state = METHODS["power"](ctx, np.float64, {})
        check_same(mg.loop(step, state, steps=20)[0], plain_loop(step, state, 20)[0])

        def kinds(dask_worker):
            connections = dask_worker.extensions["mgdense"]._listener._connections
            return [type(connection.socket).__name__ for connection in connections]

        assert [*ctx.client.run(kinds).values()] == [["SSLSocket"] * 2] * 2 and sum(calls) == 1


def after_programs(count, number):
    """On a worker: it gets a signal once it has run so many more programs."""
    plain, left = Executor.run, [count]

    def run(*args):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), number)
        return plain(*args)

    Executor.run = run


@pytest.mark.parametrize("name", ["power", "nmf"])
def test_a_death_costs_some_steps_and_no_bit(three, calls, tune, name):
    tune(three, segment_seconds=0.02 if three.device == "cpu" else 0.2)
    step, state = METHODS[name](three, np.float64, {"parts": 3})
    expected = mg.loop(step, state, steps=200)[0]
    victim = min(homes(three.zeros(3, parts=3).persist()))  # a restarted worker may have no slot
    three.client.run(after_programs, 200, signal.SIGKILL, workers=[victim])
    calls.clear()
    check_same(mg.loop(step, state, steps=200)[0], expected)
    assert victim not in three.client.nthreads() and len(calls) < 200


@pytest.mark.parametrize("steps", [5, 40])
def test_the_result_outlives_a_worker(three, tune, steps):
    """A short loop has lineage, and a long one a backup."""
    tune(three, segment_seconds=1000, recomputed_tasks=200)
    x = three.random((30, 4), seed=0, parts=3)
    found, _ = mg.loop(lambda x: np.cos(x - x.mean(axis=0)) + x[::-1] / 2, x, steps=steps)
    expected, later = found.compute(), (found + 1).persist()
    assert eventually(lambda: is_safe(three))
    kill(three, min(homes(found)))
    check(later, expected + 1, exact=True)
    check(found, expected, exact=True)


def test_a_frozen_worker_is_given_up_after_the_timeout():
    with mg.Context.local(3, device="cpu", timeout=3) as ctx:
        step, state = METHODS["power"](ctx, np.float64, {})
        expected, victim = mg.loop(step, state, steps=200)[0], min(ctx.client.nthreads())
        ctx.client.run(after_programs, 100, signal.SIGSTOP, workers=[victim])
        check_same(mg.loop(step, state, steps=200)[0], expected)
        assert victim not in ctx.client.nthreads()


def test_ctrl_c_ends_a_loop_and_leaves_the_state_whole(ctx, tune):
    tune(ctx, segment_seconds=1000)
    x = ctx.asarray(sample(), parts=2)

    def step(x):
        return x / mg.nrm2(x) + 1

    expected = mg.loop(step, x, steps=3)[0]
    threading.Timer(0.5, os.kill, (psutil.Process().pid, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        mg.loop(step, x, steps=10**12)
    if ctx.client is not None:
        running = lambda dask_worker: dask_worker.extensions["mgdense"]._looping  # noqa: E731
        assert eventually(lambda: not any(ctx.client.run(running).values()))
    check_same(mg.loop(step, x, steps=3)[0], expected)


def test_threads_run_loops_at_once(ctx):
    step, state = METHODS["conjugate_gradients"](ctx, np.float64, {})
    expected, found = mg.loop(step, state, steps=40)[0], []

    def run():
        for _ in range(3):
            found.append(mg.loop(step, state, steps=40)[0])
            time.sleep(0.01)

    threads = [threading.Thread(target=run) for _ in range(4)]
    for start_or_join in (threading.Thread.start, threading.Thread.join):
        [*map(start_or_join, threads)]
    assert len(found) == 12
    for each in found:
        check_same(each, expected)
