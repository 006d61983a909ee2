"""The direct route, its fall back to the graph, and loops that stay flat."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, Worker

import mgdense as mg
from mgdense.evaluation.lineage import LINEAGE_DEPTH
from mgdense.expr import work
from mgdense.plan import costs
from mgdense.plan.programs.stages import direct_stages
from mgdense.runtime.client.endpoints import Endpoints
from mgdense.runtime.execution.executor import Executor
from tests.helpers import (
    before_each_step,
    check,
    eventually,
    futures_of,
    on_workers,
    passes_of,
    plan_of,
    round_trips,
    sample,
    steps_of,
)


@contextmanager
def small_cluster(n_workers, processes=False, **options):
    """A user's own, by default with workers in this process."""
    where = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=n_workers, threads_per_worker=1, processes=processes, **where, **options
    ) as cluster:
        yield cluster


def tasks_made(ctx):
    """How many the scheduler has sent to workers."""
    ctx._runtime._lineage.flush()
    return ctx.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)


def endpoints_of(ctx):
    return ctx._runtime._direct._endpoints._endpoints.values()


def read_only(x):
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    return (
        mg.nrm2(x),
        mg.vdot(x, x),
        mg.all_finite(x),
        x.T @ x[:, 0],
        mg.gram(z),
        x.T @ (x @ np.ones(37)),
    )


def bits(arrays):
    return [value.tobytes() for value in mg.compute(*arrays)]


def test_reductions_make_no_task_and_give_the_graphs_bits(cluster, monkeypatch):
    x = cluster.random((5003, 37), seed=3, parts=11).persist()
    assert round_trips(mg.nrm2(x), x.T @ x) == 1
    assert round_trips(*read_only(x)) == 2
    before = tasks_made(cluster)
    direct = bits(read_only(x))
    assert mg.validate(x).ok and tasks_made(cluster) == before
    monkeypatch.setattr(cluster._runtime._direct._endpoints.dask_ports, "are_open", False)
    assert round_trips(*read_only(x)) is None
    assert bits(read_only(x)) == direct and tasks_made(cluster) > before


MAKERS = {
    "update": lambda x: (2 * x - x.mean(axis=0)).persist(),
    "compaction": lambda x: x[x[:, 0] > 0],
    "repartition": lambda x: x.repartition("cols", 3).persist(),
    "panels": lambda x: (x @ x[:300]).persist(),
    "partial sums": lambda x: (x.T @ (x + 1)).persist(),
    "shuffle": lambda x: mg.shuffle(x, seed=0).persist(),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_blocks_are_made_with_no_task_and_the_graphs_bits(cluster, maker, monkeypatch, tune):
    tune(cluster, panel_bytes=200_000, large_bytes=100_000, small_bytes=10_000)
    futures_of(x := cluster.random((1200, 300), seed=0, parts=4).persist())
    before = tasks_made(cluster)
    direct = MAKERS[maker](x)
    assert all(future.exception(30) is None for future in futures_of(direct))
    assert tasks_made(cluster) == before
    monkeypatch.setattr(cluster._runtime._direct._endpoints.dask_ports, "are_open", False)
    check(MAKERS[maker](x), direct.compute(), exact=True)


def test_workers_merge_large_or_many_partial_results_to_the_same_bits(cluster, tune):
    x = cluster.random((5003, 37), seed=3, parts=40).persist()
    expected, before = bits(read_only(x)), tasks_made(cluster)
    tune(cluster, merged_bytes=1 << 20)
    assert sum(len(x.returned) for x in direct_stages(plan_of(x.sum()))[0].remote) == 5
    assert bits(read_only(x)) == expected and tasks_made(cluster) == before


def test_more_than_32_workers_are_called_directly():
    with mg.Context.local(34, device="cpu", processes=False, memory_limit=0) as ctx:
        x = ctx.random((340, 5), seed=0).persist()
        assert len(x.parts) == 34 and round_trips(x.var(axis=0)) == 1
        check(x.var(axis=0), x.compute().var(axis=0))
        assert tasks_made(ctx) == 0


def test_a_large_replicated_operand_leaves_the_client_once(cpu):
    w = sample((600, 600))
    plan = on_workers(8, cpu.ones((80, 600), parts=8).persist() @ w, goal="persist").plan
    assert costs.traffic(plan) == (7 * w.nbytes, w.nbytes)
    senders = Counter(step.slot for step in plan.steps if step.label == "cut")
    assert senders == {0: 3, 1: 2, 2: 1, 3: 1}


def test_the_event_loop_stays_free(context_for):
    ctx = context_for("cpu-cluster")
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(float, ctx.random(100_000_000, seed=0).sum())
        answers = 0
        while not busy.done():
            answers += bool(ctx.client.run(os.getpid))
    assert answers > 10 and np.isfinite(busy.result())


def test_spilled_blocks_go_by_the_graph():
    with mg.Context.local(1, device="cpu") as ctx:
        x = ctx.asarray(sample((500, 500)), parts=2)
        before = tasks_made(ctx)
        ctx.client.run(lambda dask_worker: [dask_worker.data.evict() for _ in range(2)])
        check(x.sum(), sample((500, 500)).sum(), scale=500)
        assert tasks_made(ctx) > before


@contextmanager
def failing_once(error):
    """The next step on a worker's second slot raises. Gives the steps that began on that slot."""

    def fail(step):
        if step.slot == 1:
            begun.append(step)
            if len(begun) == 1:
                raise error

    begun = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "run", before_each_step(fail))
        yield begun


@pytest.fixture(scope="module")
def in_this_process():
    with (
        small_cluster(2) as cluster,
        mg.Context.connect(cluster.scheduler_address, device="cpu") as ctx,
    ):
        yield ctx, [worker.extensions["mgdense"].exchange for worker in cluster.workers.values()]


CALLS = {"alone": lambda x: (x + 1).persist(), "exchanging": lambda x: (x + x[::-1]).persist()}


@pytest.mark.parametrize("over_dask", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("kind", [KeyError, OSError, mg.InvalidDataError])
def test_an_error_on_a_worker_is_raised_as_it_is_and_not_run_again(
    in_this_process, kind, call, over_dask, monkeypatch, caplog
):
    ctx, exchanges = in_this_process
    x, before = ctx.ones((400, 400), parts=2).persist(), tasks_made(ctx)
    monkeypatch.setattr(ctx._runtime._direct._endpoints.direct_ports, "are_open", not over_dask)
    with (
        caplog.at_level("INFO", "mgdense"),
        failing_once(kind("a bug")) as begun,
        pytest.raises(kind, match="a bug") as caught,
    ):
        call(x)
    assert caught.type is kind and "fail" in [entry.name for entry in caught.traceback]
    assert len(begun) == 1 and "as a graph" not in caplog.text and tasks_made(ctx) == before
    assert eventually(lambda: not any(exchange.tokens() for exchange in exchanges))
    assert float(call(x).min()) == 2


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_lack_of_memory_sends_a_call_to_the_graph(in_this_process, call, caplog):
    ctx, _ = in_this_process
    x = ctx.ones((400, 400), parts=2).persist()
    with caplog.at_level("INFO", "mgdense"), failing_once(mg.OutOfMemoryError("no room")):
        assert float(call(x).min()) == 2
    assert "running as a graph" in caplog.text and "no room" in caplog.text


def test_it_works_again_after_a_restart():
    with mg.Context.local(1, device="cpu") as ctx:
        x = ctx.random((500, 37), seed=0, parts=2).persist()
        expected = bits(read_only(x))
        os.kill(*ctx.client.run(os.getpid).values(), signal.SIGKILL)
        assert bits(read_only(x)) == expected
        before = tasks_made(ctx)
        assert bits(read_only(x)) == expected and tasks_made(ctx) == before


def test_a_stall_does_not_close_the_route():
    with mg.Context.local(1, device="cpu") as ctx:
        x, (pid,) = ctx.ones(10).persist(), ctx.client.run(os.getpid).values()
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(4.5, os.kill, (pid, signal.SIGCONT)).start()
        assert float(x.sum()) == 10 and round_trips(x.sum()) == 1


def test_threads_that_dial_during_a_stall_all_get_their_answers_and_later_lines():
    with mg.Context.local(1, device="cpu") as ctx, ThreadPoolExecutor(4) as pool:
        x, (pid,) = ctx.ones(10).persist(), ctx.client.run(os.getpid).values()
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(4, os.kill, (pid, signal.SIGCONT)).start()
        assert [*pool.map(lambda _: float(x.sum()), range(4))] == [10] * 4
        assert eventually(lambda: ctx._runtime._direct._endpoints.direct_ports.are_open)
        assert eventually(
            lambda: float(x.sum()) == 10 and any(endpoint.idle for endpoint in endpoints_of(ctx))
        )


@pytest.mark.parametrize("exchanges", [False, True])
def test_calls_from_many_threads_do_not_overfill_a_worker(exchanges):
    def work(seed):
        x = ctx.random((20_000, 1000), seed=seed)
        return (x.repartition("cols") if exchanges else x).persist().shape

    with (
        mg.Context.local(1 + exchanges, device="cpu", memory_limit="900MB") as ctx,
        ThreadPoolExecutor(6) as pool,
    ):
        before = ctx.client.run(os.getpid)
        assert {*pool.map(work, range(6))} == {(20_000, 1000)}
        assert ctx.client.run(os.getpid) == before


def test_it_works_over_tls():
    pytest.importorskip("cryptography")
    with mg.Context.local(2, device="cpu", security=True) as ctx:
        x = ctx.ones(10).persist()
        before = tasks_made(ctx)
        assert ctx.client.scheduler.address.startswith("tls://")
        assert float(x.sum()) == 10 and tasks_made(ctx) == before


def test_a_client_that_reaches_only_the_scheduler_of_56_workers_waits_once(monkeypatch):
    """From 50 workers on, Dask's heartbeats are too rare to tell a firewall from a stall."""

    class Firewalled(Worker):
        """Does not answer the first thing that a client asks it, as if its packets were dropped."""

        async def identity(self):
            while not is_open.is_set():
                await asyncio.sleep(0.5)

    def handshake(endpoints, addresses, plain=Endpoints._handshake):
        callers.append(threading.current_thread())
        return plain(endpoints, addresses)

    callers, is_open = [], threading.Event()
    monkeypatch.setattr(Endpoints, "_handshake", handshake)
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        small_cluster(56, memory_limit=0, worker_class=Firewalled) as cluster,
        Client(cluster, set_as_default=False, direct_to_workers=False) as client,
        mg.Context(client, device="cpu") as ctx,
    ):
        x = ctx.ones(560).persist()
        assert len(x.parts) == 56 and [float(x.sum()) for _ in range(3)] == [560] * 3
        assert callers.count(threading.current_thread()) == 1 and round_trips(x.sum()) is None
        is_open.set()
        assert eventually(lambda: round_trips(x.sum()) == 1)
        before = tasks_made(ctx)
        assert float(x.sum()) == 560 and tasks_made(ctx) == before


def descend(x, y, w, steps):
    for step in range(steps):
        w = w - (1e-3 + step * 1e-9) * (x.T @ (mg.sigmoid(x @ w) - y)).compute()
    return w


def our_memory():
    """Schedulers share this process and log their heartbeats, so only our own lines count."""
    gc.collect()
    # CPython's cache of attribute lookups keeps the names that extension modules make.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    ours = tracemalloc.Filter(True, os.path.join(mg.__path__[0], "*"))
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([ours]).traces)


def test_a_loop_plans_compiles_and_sends_once(ctx):
    a, b = sample((200, 5)), sample(200, seed=1) > 0
    x, y = ctx.asarray(a), ctx.asarray(b)
    w = descend(x, y, np.zeros(5), 2)
    planned = ctx._runtime.plans._cell.cache_info().misses
    tracemalloc.start()
    w = descend(x, y, w, 20)
    sizes, before = [our_memory()], ctx.client and tasks_made(ctx)
    for _ in range(2):
        descend(x, y, w, 100)
        sizes.append(our_memory())
    tracemalloc.stop()
    assert ctx._runtime.plans._cell.cache_info().misses == planned
    assert before == (ctx.client and tasks_made(ctx))
    assert np.diff(sizes).min() < 2000  # a leak grows in both stretches; a cache may fill in one


@pytest.mark.parametrize("vectors", ["replicated", "rows"])
@pytest.mark.parametrize("matrix", ["tall", "rows", "cols"])
def test_a_lazy_conjugate_gradient_makes_no_task(cluster, matrix, vectors):
    a = sample((300, 12))
    x = cluster.asarray(a) if matrix == "tall" else cluster.asarray(a.T @ a, partition=matrix)
    b = cluster.asarray(np.ones(12), partition=vectors)
    before = tasks_made(cluster)
    solution, r, p = 0 * b, b, b
    for _ in range(60):
        q = x.T @ (x @ p) if matrix == "tall" else x @ p
        alpha = mg.dot(r, r) / (mg.dot(p, q) + 1e-300)
        solution, residual = solution + alpha * p, r - alpha * q
        r, p = residual, residual + mg.dot(residual, residual) / (mg.dot(r, r) + 1e-300) * p
    check(solution, np.linalg.solve(a.T @ a, np.ones(12)))
    assert tasks_made(cluster) == before


@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_a_descent_from_default_zeros_makes_no_task(cluster, partition):
    a, b = sample((200, 5)), sample(200, seed=1) > 0
    x, y, w = cluster.asarray(a, partition=partition), cluster.asarray(b), cluster.zeros(5)
    before, expected = tasks_made(cluster), np.zeros(5)
    for _ in range(60):
        w -= 1e-3 * (x.T @ (mg.sigmoid(x @ w) - y))
        expected -= 1e-3 * a.T @ (1 / (1 + np.exp(-a @ expected)) - b)
    check(w, expected)
    assert w.partition == "rows" and tasks_made(cluster) == before
    assert (passes_of(x.T @ (x @ w)) == 1) == (partition == "rows")


def test_a_loop_over_long_vectors_does_not_redo_its_history(cpu, tune):
    tune(cpu, panel_bytes=1 << 20, large_bytes=1 << 20, small_bytes=64)
    a = np.eye(40) + sample((40, 40)) @ sample((40, 40)).T / 40
    s, r = cpu.asarray(a, parts=2), cpu.ones(40, parts=2)
    x, p, size = 0 * r, r, float(r @ r)
    for _ in range(40):
        q = s @ p
        alpha = size / float(p @ q)
        x, r = x + alpha * p, r - alpha * q
        size, before = float(r @ r), size
        p = r + size / before * p
        assert len(steps_of(s @ p, kind=work.Multiply)) <= 8
    check(x, np.linalg.solve(a, np.ones(40)))


def test_graph_after_graph_leaves_no_record_that_grows(context_for):
    def records():
        spans = ctx.client.cluster.scheduler.extensions["spans"].spans
        return len(spans) + sum(len(span.groups) for span in spans.values())

    ctx = context_for("cpu-cluster")
    before = records()
    for _ in range(30):
        futures_of(ctx.ones(4).persist()), ctx.ones(4).map_blocks(abs).persist()
        time.sleep(0.03)  # so that the cluster falls idle
    assert records() < before + 10


def test_a_users_cluster_keeps_few_arguments_of_finished_tasks():
    def held_after(calls):
        for seed in range(calls):
            float((x * sample(50_000, seed=seed)).map_blocks(abs).sum())
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with (
        small_cluster(1) as cluster,
        Client(cluster, set_as_default=False) as client,
        mg.Context(client, device="cpu") as ctx,
    ):
        x = ctx.ones((2, 50_000)).persist()
        tracemalloc.start()
        try:
            before = held_after(12)
            assert held_after(30) - before < 15 * 400_000  # Dask's own logs would keep 60
        finally:
            tracemalloc.stop()


def test_lineage_is_cut_and_a_loss_past_the_cut_is_an_error():
    with mg.Context.local(1, device="cpu") as ctx:
        scheduler, x = ctx.client.cluster.scheduler, ctx.zeros(10, parts=2)
        for _ in range(3 * LINEAGE_DEPTH + 5):
            x = (x + 1).persist()
        futures_of(x)
        assert eventually(lambda: len(scheduler.tasks) <= 2 * 6)
        assert float(x.sum()) == 10 * (3 * LINEAGE_DEPTH + 5)
        os.kill(*ctx.client.run(os.getpid).values(), signal.SIGKILL)
        with pytest.raises(mg.DataLostError, match="lineage"):
            float(x.sum())


def test_received_blocks_give_the_bits_of_local_ones(cpu, context_for):
    def gram(ctx):
        return mg.gram(ctx.random((3000, 24), seed=0, parts=1).persist().repartition(parts=4))

    check(gram(context_for("cpu-cluster")), gram(cpu).compute(), exact=True)
