"""What `dask_internals.servers` assumes."""

import asyncio
import socket
import threading
import traceback

import numpy as np
import pytest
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


def test_dasks_pickle_of_an_error_keeps_its_type_and_traceback():
    def troubled():
        raise LookupError("no such thing")

    with pytest.raises(LookupError) as caught:
        troubled()
    error = servers.unpickle_error(servers.pickle_error(caught.value))
    assert type(error) is LookupError and error.args == ("no such thing",)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "troubled"


def test_a_worker_that_closes_shuts_down_its_executors(scheduler, on_loop):
    async def run_a_worker():
        async with Worker(scheduler.address, host="127.0.0.1", nthreads=1) as worker:
            return servers.new_threads(worker, "test", 1)

    threads = on_loop(run_a_worker)
    with pytest.raises(RuntimeError, match="shutdown"):
        threads.submit(int)


def test_a_handler_can_write_its_own_reply_and_count_it_as_a_transfer(
    worker, peer, on_loop, monkeypatch
):
    async def send(comm, rank):
        return await servers.reply_with_blocks(worker, comm, [rank], [np.full(1000, rank)])

    monkeypatch.setitem(servers.handlers(worker), "send", send)
    before = worker.transfer_outgoing_bytes_total
    for rank in (1, 2):  # a stray second reply to the first would be taken for the second's
        reply = on_loop(servers.rpc(peer, worker.address).send, rank=rank)
        assert [*reply["ranks"]] == [rank] and reply["blocks"][0].sum() == 1000 * rank
    assert eventually(lambda: worker.transfer_outgoing_bytes_total == before + 16_000)


def test_the_pool_keeps_a_connection_that_is_handed_back(client, peer, on_loop):
    on_loop(client.rpc.remove, peer.address)
    on_loop(servers.connect, client, peer.address)
    assert len(client.rpc.available[peer.address]) == 1


def test_the_pool_lists_the_addresses_that_it_is_trying_to_connect_to(worker, on_loop):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        attempt = asyncio.run_coroutine_threadsafe(
            servers.connect(worker, address), servers.event_loop(worker)
        )
        assert eventually(lambda: on_loop(servers.unconnected_peers, worker) == [address])
        attempt.cancel()
        assert eventually(lambda: not on_loop(servers.unconnected_peers, worker))
