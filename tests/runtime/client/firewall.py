"""A cluster behind a real firewall. `test_firewalls.py` runs each scenario in a network namespace.

The namespace has only its loopback device, and goes with this process, as do its rules.
"""

import gc
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dask
import pytest

import mgdense as mg
from mgdense.runtime.execution.executor import Executor
from mgdense.runtime.worker.mesh import Mesh
from tests.helpers import before_each_step, eventually
from tests.methods import check_same, plain_loop, power
from tests.runtime.client.test_direct import endpoints_of, tasks_made

FORGETS_AFTER, DASKS_LIMIT = 4, 600


def nft(rules):
    subprocess.run(["nft", rules], check=True)


def drop(match):
    """As packets arrive, so that their sender is told nothing."""
    nft(f"add rule inet firewall arrivals {match} drop")


def drop_connections_of(sockets):
    ports = ", ".join(str(each.getsockname()[1]) for each in sockets)
    drop(f"tcp sport {{ {ports} }}")
    drop(f"tcp dport {{ {ports} }}")


def open_context(protocol, timeout):
    security = {"security": True} if protocol == "tls" else {}
    return mg.Context.local(
        2, device="cpu", processes=False, memory_limit=0, timeout=timeout, **security
    )


def sockets_of(ctx):
    return [each.socket for endpoint in endpoints_of(ctx) for each in endpoint.idle]


@contextmanager
def in_the_next_step(event):
    """The workers are in this process."""
    first = threading.Lock()

    def once(step):
        if threading.current_thread() is not threading.main_thread() and first.acquire(False):
            event()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "run", before_each_step(once))
        yield
    assert first.locked()


def idle_timeout(protocol):
    settings = Path("/proc/sys/net/netfilter")
    drop("ct state invalid")
    (settings / "nf_conntrack_tcp_loose").write_text("0")
    (settings / "nf_conntrack_tcp_timeout_established").write_text(str(FORGETS_AFTER))
    dask.config.set({"distributed.comm.timeouts.tcp": "11s"})  # the least that Dask takes
    with open_context(protocol, 60) as ctx, socket.create_server(("127.0.0.1", 0)) as server:
        x = ctx.ones(10).persist()
        sockets, plain = sockets_of(ctx), socket.create_connection(server.getsockname())
        # One connection waits for its long step, while the other is idle.
        with in_the_next_step(lambda: time.sleep(FORGETS_AFTER + 2)):
            assert float(x[0]) == 1
        assert float(x.sum()) == 10 and sockets_of(ctx) == sockets and tasks_made(ctx) == 0
        plain.send(b"without keepalive")
        (accepted := server.accept()[0]).settimeout(0.3)
        with pytest.raises(TimeoutError):
            accepted.recv(1)


def dropping(protocol):
    """New connections work. Dask's own limit is so long that only `timeout` can end the waits."""
    dask.config.set({"distributed.comm.timeouts.tcp": DASKS_LIMIT})
    with open_context(protocol, 3) as ctx:
        x = ctx.ones(10).persist()

        def is_direct():
            before = tasks_made(ctx)
            return float(x.sum()) == 10 and tasks_made(ctx) == before

        def during_a_call(sockets):
            time.sleep(0.3)  # for the request to be acknowledged
            drop_connections_of(sockets)

        assert eventually(is_direct)
        drop_connections_of(sockets_of(ctx))
        assert not is_direct() and eventually(is_direct)
        with in_the_next_step(lambda sockets=sockets_of(ctx): during_a_call(sockets)):  # noqa: B008
            assert not is_direct()
        assert eventually(is_direct)
        if protocol == "tcp":  # with no direct port, calls go over Dask's connections
            ctx._runtime._direct._endpoints.direct_ports.are_open = False
            pool, workers = ctx.client.rpc, ctx.client.nthreads()
            drop_connections_of([c.stream.socket for at in workers for c in pool.available[at]])
            assert not is_direct() and eventually(is_direct)


def cut_off(protocol):
    dask.config.set({"distributed.comm.timeouts.tcp": DASKS_LIMIT})
    x = open_context(protocol, 3).ones(10).persist()
    with in_the_next_step(lambda: drop("")), pytest.raises(mg.DeviceError, match="scheduler"):
        float(x.sum())
    os._exit(0)  # the cluster's own parts cannot say goodbye to each other


def partitioned(protocol):
    """The client and the scheduler have their connections, and no new one reaches a worker."""
    reusing = {"distributed.scheduler.reuse-broadcast-comm": True}
    dask.config.set({"distributed.comm.timeouts.connect": DASKS_LIMIT, **reusing})
    x = (ctx := open_context(protocol, 3)).ones((1000, 300)).persist()
    tasks_made(ctx)
    ports = ", ".join(address.rpartition(":")[2] for address in ctx.client.nthreads())
    drop(f"tcp dport {{ {ports} }} ct state new")
    for source in (x, x.map_blocks(abs)):  # directly, and as a graph
        with pytest.raises(mg.DeviceError, match="could not connect to the worker"):
            source.repartition("cols").persist()
    nft("flush chain inet firewall arrivals")
    assert float(x.sum()) == x.size
    os._exit(0)  # Dask's attempts to connect are still under way


def closed_between_workers(protocol):
    """The client has its connections to the direct ports, and no new one reaches them."""
    with open_context(protocol, 60) as ctx:
        step, state = power(ctx, "float64", {})
        expected = plain_loop(step, state, 30)[0]
        ports = ", ".join(str(endpoint.port) for endpoint in endpoints_of(ctx))
        drop(f"tcp dport {{ {ports} }} ct state new")
        for _ in range(20):  # were each to wait for the ports, the scenario would time out
            check_same(mg.loop(step, state, steps=30)[0], expected)
        assert not any(x._outgoing for x in gc.get_objects() if type(x) is Mesh)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "needs a namespace of its own"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    nft("add table inet firewall { chain arrivals { type filter hook input priority 0; }; }")
    globals()[sys.argv[1]](sys.argv[2])
