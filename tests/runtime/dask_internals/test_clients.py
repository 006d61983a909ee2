"""What `dask_internals.clients` and `dask_internals.graphs` assume."""

import asyncio
import ssl
import threading
from collections import UserDict
from operator import neg
from typing import ClassVar

import dask
import dask.array as da
import numpy as np
import pytest
from dask.task_spec import Task
from distributed import Client, LocalCluster

from mgdense.runtime.dask_internals import clients, graphs, servers
from tests.helpers import eventually
from tests.runtime.dask_internals.waiting import wait


def test_a_reconnection_passes_through_connecting_and_starts_a_new_session(client, on_loop):
    async def cut_and_watch():
        other.scheduler_comm.comm.abort()
        seen = set()
        async with asyncio.timeout(30):
            while clients.session(other) == first or not clients.is_running(other):
                seen.add(clients.status(other))
                await asyncio.sleep(0)
        return seen

    with Client(client.cluster, set_as_default=False) as other:
        first = clients.session(other)
        assert clients.is_running(other) and clients.session(other) == first
        assert "connecting" in on_loop(cut_and_watch)
    assert clients.status(other) == "closed"


def test_a_second_future_of_a_key_keeps_it_when_the_first_is_released(client):
    wait(first := client.submit(neg, 1, pure=False))
    second = clients.new_future(first.key, client)
    first.release()
    assert second.result(30) == -1
    second.release()
    assert eventually(second.cancelled)


def test_metadata_can_be_cleared_without_waiting(client, key):
    client.set_metadata([key, 0], "value")
    clients.clear_metadata(client, key)
    assert eventually(lambda: client.get_metadata(key) == {})


def test_a_client_and_a_worker_have_the_tls_contexts_that_they_connect_with():
    pytest.importorskip("cryptography")
    with (
        LocalCluster(
            n_workers=1, processes=False, security=True, dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        assert isinstance(clients.tls_context(client), ssl.SSLContext)
        assert servers.listening_tls(cluster.workers[0]).verify_mode == ssl.CERT_REQUIRED


def test_the_pool_shows_the_socket_of_an_rpc_that_is_under_way(
    client, worker, on_loop, monkeypatch
):
    def ports():
        return [sock.getpeername()[1] for sock in clients.busy_sockets(client)]

    monkeypatch.setitem(servers.handlers(worker), "ports", ports)
    assert worker.port in on_loop(servers.rpc(client, worker.address).ports)
    assert worker.port not in on_loop(ports)


def test_the_log_of_messages_to_the_scheduler_can_be_shortened(client):
    servers.shorten_logs(client)
    for number in range(12):
        client.submit(neg, number).result()
    assert len(client.scheduler_comm.recent_message_log) == 10


def test_graphs_with_our_annotation_share_one_span(client, scheduler, key):
    for number in range(2):
        with graphs.in_our_span():
            wait(future := client.get({key: Task(key, neg, number)}, key, sync=False))
        assert scheduler.tasks[key].group.span_id == graphs.SPAN
        future.release()
        assert eventually(lambda: not scheduler.tasks)


def test_the_default_scheduler_leads_back_to_its_client(client):
    with dask.config.set(scheduler=client):
        assert graphs.default_scheduler() is client
    with dask.config.set(scheduler="sync"):
        assert graphs.default_scheduler() is dask.get


def test_a_collections_meta_has_the_type_of_its_chunks():
    masked = da.ma.masked_equal(da.ones(4), 0)
    assert np.ma.isMaskedArray(graphs.meta_of(masked)) and graphs.meta_of(np.ones(4)) is None


class Graph(UserDict):
    threads: ClassVar = []

    def copy(self):
        self.threads.append(threading.current_thread())
        return {"k": Task("k", neg, 1)}


class Collection:
    __dask_optimize__ = None
    __dask_scheduler__ = staticmethod(dask.get)

    def __dask_graph__(self):
        return Graph({"k": Task("k", neg, 0)})

    dask = property(__dask_graph__)

    def __dask_keys__(self):
        return ["k"]

    def __dask_postcompute__(self):
        return sum, ()


def test_dask_copies_a_collections_graph_in_the_calling_thread_before_it_sends_it(client):
    """`interop.collection` evaluates an array there."""

    assert dask.compute(Collection(), scheduler=client) == (-1,)
    assert {*Graph.threads} == {threading.current_thread()}
