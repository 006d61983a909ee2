"""A scheduler that restarts, a client that reconnects, and `client.restart()`."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from distributed import Client

import mgdense as mg
from tests.helpers import check, eventually, sample
from tests.runtime.client.test_direct import small_cluster, tasks_made

A = sample((2000, 200))
USES = (
    lambda x: x.compute(),
    lambda x: float(x.sum()),
    lambda x: x.persist(),
    lambda x: (x + 1).persist(),
    lambda x: x.map_blocks(abs).compute(),
    lambda x: x.repartition("cols").persist(),
    lambda x: x.to_dask(),
)


def old_arrays(ctx, monkeypatch):
    """Sent, made by a graph, made directly, and so new that the scheduler has not heard of it."""
    sent = ctx.asarray(A)
    arrays = [sent, sent.map_blocks(abs).persist(), ctx.random(A.shape, seed=0).persist()]
    tasks_made(ctx)
    with monkeypatch.context() as patch:
        patch.setattr(ctx._runtime._lineage, "_is_due", True)
        return [*arrays, ctx.random(A.shape, seed=1).persist()]


def check_after_restart(ctx, old, lazy):
    x = ctx.asarray(A)
    check(x.T @ x, A.T @ A, scale=2000)
    check(x.map_blocks(abs).repartition("cols").persist(), np.abs(A), exact=True)
    assert float(lazy.sum()) == lazy.size
    for array in old:
        for use in USES:
            with pytest.raises(mg.DataLostError):
                use(array)
    before = tasks_made(ctx)
    check(x.sum(), A.sum(), scale=2000)
    assert tasks_made(ctx) == before


def test_after_a_new_scheduler_starts_new_arrays_work_and_old_ones_are_lost(monkeypatch, tmp_path):
    def start(program, *flags):
        line = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--host=127.0.0.1"]
        process = running.enter_context(subprocess.Popen([*line, *flags]))
        running.callback(process.kill)
        return process

    def start_both():
        return (
            start("scheduler", f"--port={port}", "--dashboard-address=127.0.0.1:0"),
            start("worker", address, "--no-nanny", "--no-dashboard", "--nthreads=1"),
        )

    def waiting(block, flag=tmp_path / "started"):
        flag.touch()
        threading.Event().wait(120)

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{(port := free.getsockname()[1])}"
    with ThreadPoolExecutor(1) as pool, ExitStack() as running:
        first = start_both()
        with Client(address, timeout=60, set_as_default=False) as client:
            ctx = mg.Context(client, device="cpu")
            old, lazy = old_arrays(ctx, monkeypatch), ctx.ones(A.shape)
            interrupted = pool.submit(old[0].map_blocks(waiting).persist)
            assert eventually((tmp_path / "started").exists)
            for process in first:
                process.kill()
                process.wait()
            start_both()
            check_after_restart(ctx, old, lazy)
            assert isinstance(interrupted.exception(60), mg.DataLostError)


def test_after_client_restart_new_arrays_work_and_old_ones_are_lost(monkeypatch):
    with mg.Context.local(2, device="cpu", backup=True) as ctx:
        old, lazy = old_arrays(ctx, monkeypatch), ctx.ones(A.shape)
        ctx.client.restart()
        check_after_restart(ctx, old, lazy)


def test_after_a_reconnection_to_the_same_scheduler_the_old_blocks_are_freed(monkeypatch):
    with (
        small_cluster(2) as cluster,
        Client(cluster, set_as_default=False) as client,
        mg.Context(client, device="cpu") as ctx,
    ):
        old, lazy = old_arrays(ctx, monkeypatch), ctx.ones(A.shape)
        client.loop.add_callback((stream := client.scheduler_comm).comm.abort)
        assert eventually(lambda: client.scheduler_comm is not stream)
        assert float(ctx.ones(4).persist().sum()) == 4
        assert eventually(lambda: not any(worker.data for worker in cluster.workers.values()))
        check_after_restart(ctx, old, lazy)


@pytest.mark.parametrize("arrives", [False, True])
def test_a_report_of_new_blocks_whose_connection_is_cut_loses_none(arrives):
    async def cut_once(comm, **message):
        handlers["mgdense_record_lineage"] = plain
        if arrives:
            await plain(**message)
        comm.abort()

    with (
        small_cluster(1) as cluster,
        Client(cluster, set_as_default=False) as client,
        mg.Context(client, device="cpu") as ctx,
    ):
        plain = (handlers := cluster.scheduler.handlers)["mgdense_record_lineage"]
        handlers["mgdense_record_lineage"] = cut_once
        check(ctx.asarray(A).map_blocks(abs), np.abs(A), exact=True)
        assert handlers["mgdense_record_lineage"] is plain
