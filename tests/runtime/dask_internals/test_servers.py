"""What `dask_internals.servers` assumes."""

import asyncio
import threading

from dask.utils import key_split
from distributed import Worker

from mgdense.runtime.dask_internals import servers, workers
from tests.helpers import eventually


def test_a_handler_that_is_added_to_a_running_worker_answers_every_node(
    client, scheduler, worker, peer, on_loop, monkeypatch
):
    monkeypatch.setitem(servers.handlers(worker), "double", lambda x: 2 * x)
    for node in (client, scheduler, peer):
        assert on_loop(servers.rpc(node, worker.address).double, x=4) == 8


def test_a_schedulers_async_handler_answers_clients_and_workers(
    client, scheduler, worker, on_loop, monkeypatch
):
    async def double(x):
        return 2 * x

    monkeypatch.setitem(servers.handlers(scheduler), "double", double)
    for node in (client, worker):
        assert on_loop(servers.scheduler_rpc(node).double, x=4) == 8


def test_a_missing_handler_answers_none(client, worker, on_loop):
    assert on_loop(servers.scheduler_rpc(client).missing) is None
    assert on_loop(servers.rpc(client, worker.address).missing) is None


def test_every_worker_has_the_handler_identity(client, worker, on_loop):
    assert on_loop(servers.rpc(client, worker.address).identity)["type"] == "Worker"


def test_each_nodes_event_loop_runs_coroutine_functions_for_other_threads(
    client, scheduler, worker
):
    async def note(owner):
        ran.append(asyncio.get_running_loop() is servers.event_loop(owner))

    ran = []
    for node in (client, scheduler, worker, client.cluster):
        servers.call_soon(node, note, owner=node)
        servers.call_later(node, 0.01, note, node)
    assert eventually(lambda: ran == [True] * 8)


def test_a_worker_that_closes_stops_its_periodic_calls_and_closes_its_extensions(
    scheduler, on_loop
):
    class Extension:
        close = (closed := threading.Event()).set

    async def run_a_worker():
        async with Worker(scheduler.address, host="127.0.0.1", nthreads=1) as worker:
            workers.extensions(worker)["test"] = Extension()
            servers.call_periodically(worker, "test", 0.001, (called := asyncio.Event()).set)
            await asyncio.wait_for(called.wait(), 30)
        called.clear()
        await asyncio.sleep(0.02)
        return called.is_set()

    assert not on_loop(run_a_worker) and Extension.closed.is_set()


def test_key_split_has_a_cache_that_can_be_cleared():
    for number in range(2001):
        key_split(("name", number))
    assert key_split.cache_info().currsize > 2000
    servers.trim_key_cache()
    assert key_split.cache_info().currsize < 100
