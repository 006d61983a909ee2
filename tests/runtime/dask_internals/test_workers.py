"""What `dask_internals.workers` assumes."""

import logging
import threading
from operator import neg

import numpy as np
import pytest
from dask.task_spec import Task
from distributed import Worker

from mgdense.runtime.dask_internals import scheduler_state, stores, workers
from tests.helpers import eventually
from tests.runtime.dask_internals.waiting import wait

RELEASED = threading.Event()


@pytest.fixture
def own_handlers(worker, monkeypatch):
    """Undoes what the test does to the worker's stream handlers."""
    for name in ("compute-task", "remove-worker"):
        monkeypatch.setitem(worker.stream_handlers, name, worker.stream_handlers[name])


@pytest.fixture
def disk(worker, monkeypatch):
    monkeypatch.setattr(worker.data, "slow_to_fast", worker.data.slow_to_fast)
    target = (disk := workers.DiskSpilling(worker)).target
    yield disk
    disk.target = target


def test_a_worker_knows_its_limit_its_nanny_and_its_recent_memory(client, worker):
    listed = client.scheduler_info()["workers"][worker.address]
    assert workers.memory_limit(worker) == listed["memory_limit"] > 0
    assert not workers.has_nanny(worker)
    assert min(workers.recent_resident_bytes(worker)) > 1 << 20


def test_a_worker_can_list_all_workers(worker, peer, on_loop):
    assert {*on_loop(workers.all_addresses, worker)} == {worker.address, peer.address}


def hold(_):
    RELEASED.wait(30)


def test_the_number_of_tasks_at_once_can_change_while_a_worker_runs(client, worker, on_loop):
    assert workers.task_threads(worker) == 1
    on_loop(workers.set_task_threads, worker, 2)
    try:
        futures = client.map(hold, range(3), workers=[worker.address], pure=False)
        assert eventually(lambda: (len(worker.state.executing), len(worker.state.ready)) == (2, 1))
    finally:
        on_loop(workers.set_task_threads, worker, 1)
        RELEASED.set()
    wait(futures)


def test_metadata_under_a_tasks_key_goes_with_the_task(client, scheduler, worker, on_loop):
    wait(future := client.submit(neg, 1, pure=False))
    keys = [future.key, "name", 0]
    assert [on_loop(workers.set_default_metadata, worker, keys, x) for x in "ab"] == ["a", "a"]
    future.release()
    assert eventually(lambda: client.get_metadata(keys, None) is None)


def test_a_worker_is_told_of_each_peer_that_is_removed(scheduler, worker, own_handlers, on_loop):
    async def add_and_close():
        async with Worker(scheduler.address, host="127.0.0.1", nthreads=1) as other:
            return other.address

    workers.on_peer_removed(worker, (removed := []).append)
    address = on_loop(add_and_close)
    assert eventually(lambda: address in removed)


def test_a_worker_runs_a_new_task_under_a_known_key_without_the_old_dependencies(
    client, view, worker, own_handlers, on_loop
):
    def replace_and_lose():
        spec = Task(middle.key, neg, 7)
        view.free_if_unneeded(scheduler_state.replace_spec(view.tasks[middle.key], spec))
        view.move([middle.key], "released")

    workers.allow_replaced_tasks(worker)
    here = {"workers": [worker.address], "pure": False}
    middle = client.submit(neg, client.submit(neg, 1, **here), **here)
    wait(last := client.submit(neg, middle, **here))  # so that the worker remembers `middle`
    on_loop(replace_and_lose)
    assert eventually(lambda: middle.result(30) == -7) and last.done()
    assert not worker.state.tasks[middle.key].dependencies


def test_a_worker_spills_what_is_stored_beyond_its_target(client, worker, disk):
    assert 0 < disk.target < workers.memory_limit(worker)
    disk.target = 12_000
    futures = client.map(np.ones, [1000] * 2, workers=[worker.address], pure=False)
    wait(futures)
    assert disk.stored_bytes() == 8000 and stores.room_before_spilling(worker, "cpu") <= 4000
    (spilled,) = stores.keys_on_disk(worker)
    assert stores.bytes_on_disk(worker) == 8000
    for future in futures:
        assert stores.is_readable_in_place(worker, future.key, "cpu") == (future.key != spilled)


def test_a_spilled_value_is_announced_with_its_size_before_it_is_read(
    client, worker, disk, on_loop
):
    wait(future := client.submit(np.ones, 1000, workers=[worker.address], pure=False))
    disk.before_reading_back(lambda nbytes: seen.append((nbytes, disk.stored_bytes())))
    seen = []
    assert on_loop(disk.spill_one) and not on_loop(disk.spill_one)
    assert future.result().sum() == 1000 and seen == [(8000, 0)]


def test_a_worker_with_no_limit_has_no_spill_buffer(scheduler, on_loop):
    async def describe():
        async with Worker(scheduler.address, host="127.0.0.1", memory_limit=0) as worker:
            disk, room = workers.DiskSpilling(worker), stores.room_before_spilling(worker, "cpu")
            return workers.memory_limit(worker), disk.target, disk.spill_one(), room

    assert on_loop(describe) == (None, 0, False, np.inf)


def test_a_failed_heartbeat_is_logged_by_a_function_of_that_name(scheduler, on_loop, monkeypatch):
    async def fail(**_):
        raise OSError("cut off")

    async def beat():
        async with Worker(scheduler.address, host="127.0.0.1", nthreads=1) as worker:
            worker.scheduler.heartbeat_worker = fail
            await worker.heartbeat()

    records = []
    monkeypatch.setattr(logging.getLogger("distributed.worker"), "filters", [records.append])
    on_loop(beat)
    assert "heartbeat" in [record.funcName for record in records if record.exc_info]
