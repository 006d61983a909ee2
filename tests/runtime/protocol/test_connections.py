"""The connection from a calling thread to a worker: whom it refuses, and where it works."""

import asyncio
import os
import pickle
import signal
import socket
import ssl
import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
from distributed import Security

import mgdense as mg
from mgdense.runtime.protocol.connections import Connection, Listener, connect
from tests.helpers import check, eventually, sample
from tests.runtime.client.test_direct import endpoints_of, tasks_made


class Touch:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def endpoint_of(ctx):
    assert float(ctx.ones(10).persist().sum()) == 10
    endpoint = next(iter(endpoints_of(ctx)))
    return endpoint.port, endpoint.secret


def test_a_peer_without_the_secret_is_refused_before_anything_is_unpickled(context_for, tmp_path):
    port, secret = endpoint_of(ctx := context_for("cpu-cluster"))
    with pytest.raises(ConnectionError, match="did not prove"):
        connect("127.0.0.1", port, bytes(len(secret)), None)
    for message in (Touch(tmp_path / "seen"), [Touch(tmp_path / "seen"), "long" * 999]):
        with closing(Connection(socket.create_connection(("127.0.0.1", port), 10))) as connection:
            connection.recv_bytes(256)
            connection.send(message)
            with pytest.raises(ConnectionError):
                while True:
                    connection.recv_bytes(256)
    assert not (tmp_path / "seen").exists()
    connect("127.0.0.1", port, secret, None).close()
    assert endpoint_of(ctx) == (port, secret)


def test_a_listener_without_the_secret_is_refused_too(tmp_path):
    def pretend():
        with closing(Connection(server.accept()[0])) as connection:
            connection.send_bytes(b"#CHALLENGE#" + bytes(20))
            connection.recv_bytes(256)
            connection.send_bytes(b"#WELCOME#")
            connection.recv_bytes(256)
            connection.send_bytes(pickle.dumps(Touch(tmp_path / "seen")))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=pretend)).start()
        with pytest.raises(ConnectionError, match="did not prove"):
            connect(*server.getsockname(), b"secret", None)
        thread.join()
    assert not (tmp_path / "seen").exists()


def test_on_a_tls_cluster_the_secret_is_not_enough():
    pytest.importorskip("cryptography")
    with mg.Context.local(2, device="cpu", security=True) as ctx:
        port, secret = endpoint_of(ctx)
        anonymous, stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), Security.temporary()
        stranger = stranger.get_connection_args("client")["ssl_context"]
        for context in (anonymous, stranger):  # they trust the worker, so the refusal is its own
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        for tls in (None, anonymous, stranger):
            with pytest.raises(OSError):
                connect("127.0.0.1", port, secret, tls)
        a = sample((900, 300))
        check(ctx.asarray(a).repartition("cols").persist(), a, exact=True)
        connections = [connection for endpoint in endpoints_of(ctx) for connection in endpoint.idle]
        assert len(connections) == 2 and all(
            connection.socket.getpeercert() for connection in connections
        )
        assert tasks_made(ctx) == 0


def test_it_listens_on_the_workers_own_interface_alone(context_for):
    port, _ = endpoint_of(ctx := context_for("cpu-cluster"))
    processes = map(psutil.Process, ctx.client.run(os.getpid).values())
    bound = [x.laddr for p in processes for x in p.net_connections() if x.status == "LISTEN"]
    assert [address.ip for address in bound if address.port == port] == ["127.0.0.1"]


def test_arrays_of_any_size_and_order_arrive_whole():
    with closing(Listener("127.0.0.1", None, lambda x: x)) as listener:
        connection = connect("127.0.0.1", listener.port, listener.secret, None)
        a = sample((2000, 700))
        connection.send(sent := [a, a.T, a[::2, 1], a[:0], a[:3] > 0, np.array(3)])
        for found, expected in zip(connection.receive(), sent, strict=True):
            check(found, expected, exact=True)


def test_with_the_direct_port_closed_a_dask_handler_serves(caplog):
    def close_port(dask_worker):
        with socket.create_server(("127.0.0.1", 0)) as closed:
            endpoint = closed.getsockname()[1], b"secret"
        dask_worker.handlers["mgdense_endpoint"] = lambda: endpoint

    with mg.Context.local(2, device="cpu") as ctx, caplog.at_level("INFO", "mgdense"):
        ctx.client.run(close_port)
        x = ctx.asarray(a := sample((900, 300)))
        check(mg.shuffle(x, seed=0).repartition("cols").persist().max(), a.max())
        check(x[-1], a[-1], exact=True)  # on the other worker alone
        assert tasks_made(ctx) == 0 and caplog.text.count("its direct port is closed") == 1


def test_both_ends_of_a_connection_probe_an_idle_peer_and_give_a_silent_one_up():
    def options(connection):
        tcp = partial(connection.socket.getsockopt, socket.IPPROTO_TCP)
        is_on = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        return is_on, tcp(socket.TCP_KEEPIDLE), tcp(socket.TCP_USER_TIMEOUT)

    with closing(Listener("127.0.0.1", None, lambda x: x)) as listener:
        connections = [
            connect("127.0.0.1", listener.port, listener.secret, None, x) for x in (0.5, 20, 60)
        ]
        assert [*map(options, connections)] == [(1, 1, 500), (1, 5, 20_000), (1, 7, 30_000)]
        assert eventually(lambda: len(listener._connections) == 3)
        assert {*map(options, listener._connections)} == {(1, 7, 30_000)}


def test_it_works_under_a_running_event_loop(cluster):
    async def cell():
        x = cluster.arange(10, parts=2).persist()
        return int(x[::-1].persist()[0]), int(x.to_dask().sum().compute(scheduler=cluster.client))

    assert asyncio.run(cell()) == (9, 45)


@pytest.mark.parametrize("exchanges", [False, True])
def test_ctrl_c_ends_a_call_and_frees_what_it_made(context_for, exchanges):
    ctx = context_for("cpu-cluster")
    ctx._runtime._lineage.flush()
    before = ctx.client.run(lambda dask_worker: set(dask_worker.data))
    sums = ctx.random((100_000, 20_000), seed=0, parts=400).sum(axis=1)

    def interrupt():
        running = partial(
            ctx.client.run, lambda dask_worker: len(exchange_of(dask_worker).mailboxes)
        )
        if eventually(lambda: all(running().values())):
            os.kill(os.getpid(), signal.SIGINT)

    def exchange_of(dask_worker):
        return dask_worker.extensions["mgdense"].exchange

    (thread := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        (sums[::-1] + sums if exchanges else sums).persist()
    thread.join()

    def is_quiet(dask_worker):
        busy = exchange_of(dask_worker).tokens()
        return not busy and set(dask_worker.data) <= before[dask_worker.address]

    start = time.monotonic()
    assert eventually(lambda: all(ctx.client.run(is_quiet).values()))
    assert time.monotonic() - start < 10 and float(ctx.ones(4).persist().sum()) == 4
