"""What `SchedulerView` assumes of workers."""

import time
from operator import neg
from types import SimpleNamespace

from distributed import KilledWorker, Status, Worker

from mgdense.runtime.dask_internals import clients, servers
from tests.helpers import eventually
from tests.runtime.dask_internals.waiting import wait


def test_a_paused_worker_stays_but_is_not_running(view, worker, peer, on_loop, monkeypatch):
    assert view.running() == {worker.address, peer.address} and not view.paused()
    monkeypatch.setattr(worker.memory_manager, "memory_pause_fraction", False)  # or it resumes
    on_loop(setattr, worker, "status", Status.paused)
    try:
        assert eventually(lambda: view.paused() == {worker.address})
        assert view.running() == {peer.address} and view.count_staying() == 2
    finally:
        on_loop(setattr, worker, "status", Status.running)
    assert eventually(lambda: not view.paused())


def test_the_scheduler_counts_the_bytes_that_workers_store(client, view):
    wait(future := client.submit(bytes, 10_000))
    assert view.stored_bytes() == client.nbytes(summary=False)[future.key] >= 10_000


def test_heartbeats_are_dated_by_the_wall_clock(view, worker, peer):
    start = time.time()
    assert eventually(lambda: all(start < at < start + 60 for _, _, at in view.heartbeats()))
    assert {x[:2] for x in view.heartbeats()} == {(worker.address, None), (peer.address, None)}
    assert 0 < view.heartbeat_seconds() <= 1


def test_a_removed_worker_leaves_the_addresses_and_its_events_give_the_reason(
    client, scheduler, view, on_loop
):
    async def add_and_remove():
        async with Worker(scheduler.address, host="127.0.0.1", nthreads=1) as worker:
            assert worker.address in view.workers
            await view.remove_worker(worker.address, close=True, reason="silent-test")
            return worker.address

    address = on_loop(add_and_remove)
    assert address not in view.workers
    killed = KilledWorker("key", SimpleNamespace(address=address), 0)
    assert "silent-test" in on_loop(clients.death_record, client, killed)[2]


def test_the_log_of_messages_to_a_worker_can_be_shortened(client, scheduler, worker):
    servers.shorten_logs(scheduler)
    for number in range(12):
        client.submit(neg, number, workers=[worker.address]).result()
    assert len(scheduler.stream_comms[worker.address].recent_message_log) == 10


def test_the_idle_timeout_counts_from_a_time_that_can_be_reset(scheduler, view, on_loop):
    def idle_since():
        return scheduler.check_idle() or scheduler.check_idle()

    first = on_loop(idle_since)
    assert first and on_loop(idle_since) == first
    on_loop(view.postpone_idle_timeout)
    assert on_loop(idle_since) > first


def test_an_adaptive_cluster_takes_its_target_from_the_scheduler(
    client, scheduler, view, on_loop, monkeypatch
):
    for table in (vars(scheduler), servers.handlers(scheduler)):
        monkeypatch.setitem(table, "adaptive_target", scheduler.adaptive_target)
    view.raise_adaptive_target(lambda: 7)
    adaptive = client.cluster.adapt(minimum=2, maximum=9, interval="1h")
    try:
        assert on_loop(adaptive.target) == scheduler.adaptive_target() == 7
    finally:
        on_loop(adaptive.stop)
