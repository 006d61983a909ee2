"""Clusters that size themselves, or close when idle, and see no task of a direct call."""

import signal
import threading
import time

import pytest
from distributed import Client

import mgdense as mg
from mgdense.runtime.execution.executor import Executor
from tests.helpers import before_each_step, eventually
from tests.runtime.client.test_direct import small_cluster, tasks_made


def call_for(seconds, x):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert float(x.sum()) == x.size


def test_a_busy_context_keeps_its_workers_and_gets_them_back_after_a_pause():
    with (
        small_cluster(3) as cluster,
        Client(cluster, set_as_default=False) as client,
        mg.Context(client, device="cpu") as ctx,
    ):
        x, workers = ctx.ones(30).persist(), client.nthreads()
        call_for(1, x)
        cluster.adapt(minimum=1, maximum=3, interval="100ms")
        call_for(6, x)  # which outlasts a lease
        assert client.nthreads() == workers and tasks_made(ctx) == 0
        assert eventually(lambda: len(client.nthreads()) == 1)
        assert eventually(lambda: float(x.sum()) == 30 and len(client.nthreads()) == 3)


def test_a_new_context_asks_for_workers_within_the_maximum():
    with small_cluster(0) as cluster:
        cluster.adapt(minimum=0, maximum=2, interval="100ms")
        with Client(cluster, set_as_default=False) as client:
            assert float(mg.Context(client, device="cpu").ones(4).persist().sum()) == 4
        with mg.Context.connect(cluster.scheduler_address, device="cpu", n_workers=2) as ctx:
            assert len((x := ctx.ones(4).persist()).parts) == 2
            cluster.adapt(minimum=0, maximum=1, interval="100ms")
            assert eventually(lambda: float(x.sum()) == 4 and len(ctx.client.nthreads()) == 1)


def test_a_scheduler_with_an_idle_timeout_stays_open_under_direct_calls():
    with (
        small_cluster(1, scheduler_kwargs={"idle_timeout": 1}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.scheduler.idle_timeout = None  # a slow start must not end it
        x = mg.Context(client, device="cpu").ones(4).persist()
        call_for(1, x)
        cluster.scheduler.idle_timeout = 3
        call_for(4, x)
        assert cluster.scheduler.status.name == "running"


def test_one_brief_call_starts_no_worker():
    with small_cluster(1) as cluster:
        scheduler, handlers = cluster.scheduler, cluster.scheduler.handlers
        with mg.Context.connect(cluster.scheduler_address, device="cpu"):
            handlers["mgdense_demand"](workers=3)
            assert scheduler.adaptive_target() == 1
            assert eventually(
                lambda: handlers["mgdense_demand"](workers=3) or scheduler.adaptive_target() == 3
            )


def test_a_long_call_keeps_asking_for_workers_and_an_interrupted_one_stops(monkeypatch):
    def stall(step):
        if threading.current_thread() is not threading.main_thread():
            is_released.wait(60)

    def interrupt(workers):
        reports.append(workers)
        if len(reports) == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    reports, is_released = [], threading.Event()
    with (
        small_cluster(2) as cluster,
        mg.Context.connect(cluster.scheduler_address, device="cpu") as ctx,
    ):
        x = ctx.ones(4).persist()
        monkeypatch.setattr(Executor, "run", before_each_step(stall))
        with pytest.raises(KeyboardInterrupt):
            cluster.scheduler.handlers["mgdense_demand"] = interrupt
            float(x.sum())
        is_released.set()
        time.sleep(2)
        assert reports[-1] == 2 and len(reports) <= 5
