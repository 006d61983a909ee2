"""What `dask_internals.calls` assumes."""

import asyncio
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Worker

from mgdense.runtime.dask_internals import calls, servers
from tests.helpers import eventually


def test_dasks_pickle_of_an_error_keeps_its_type_and_traceback():
    def troubled():
        raise LookupError("no such thing")

    with pytest.raises(LookupError) as caught:
        troubled()
    error = calls.unpickle_error(calls.pickle_error(caught.value))
    assert type(error) is LookupError and error.args == ("no such thing",)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "troubled"


def test_a_worker_that_closes_shuts_down_its_executors(scheduler, on_loop):
    async def run_a_worker():
        async with Worker(scheduler.address, host="127.0.0.1", nthreads=1) as worker:
            calls.shut_down_with(worker, "test", threads)

    threads = ThreadPoolExecutor(1)
    on_loop(run_a_worker)
    with pytest.raises(RuntimeError, match="shutdown"):
        threads.submit(int)


def test_a_handler_can_write_its_own_reply_and_count_it_as_a_transfer(
    worker, peer, on_loop, monkeypatch
):
    async def send(comm, rank):
        return await calls.reply_with_blocks(worker, comm, [rank], [np.full(1000, rank)])

    monkeypatch.setitem(servers.handlers(worker), "send", send)
    before = worker.transfer_outgoing_bytes_total
    for rank in (1, 2):  # a stray second reply to the first would be taken for the second's
        reply = on_loop(servers.rpc(peer, worker.address).send, rank=rank)
        assert [*reply["ranks"]] == [rank] and reply["blocks"][0].sum() == 1000 * rank
    assert eventually(lambda: worker.transfer_outgoing_bytes_total == before + 16_000)


def test_the_pool_keeps_a_connection_that_is_handed_back(client, peer, on_loop):
    on_loop(client.rpc.remove, peer.address)
    on_loop(calls.connect, client, peer.address)
    assert len(client.rpc.available[peer.address]) == 1


def test_the_pool_lists_the_addresses_that_it_is_trying_to_connect_to(worker, on_loop):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        attempt = asyncio.run_coroutine_threadsafe(
            calls.connect(worker, address), servers.event_loop(worker)
        )
        assert eventually(lambda: on_loop(calls.unconnected_peers, worker) == [address])
        attempt.cancel()
        assert eventually(lambda: not on_loop(calls.unconnected_peers, worker))
