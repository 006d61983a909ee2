"""`backup="auto"`: backups wherever a second worker has room."""

import gc
import logging

import numpy as np
import pytest

import mgdense as mg
from mgdense.evaluation.lineage import LINEAGE_DEPTH
from mgdense.runtime.client.backups import BackupRequests
from tests.helpers import POOL, check, eventually, sample
from tests.runtime.scheduler.test_backups import LARGE, backups, is_safe, kill, scheduler
from tests.runtime.test_faults import homes


@pytest.fixture(scope="module")
def opened():
    with mg.Context.local(3, device="cpu", **POOL) as context:
        yield context


@pytest.fixture
def own(opened):
    opened.client.wait_for_workers(3, 60)
    yield opened
    gc.collect()
    assert eventually(lambda: not scheduler(opened).tasks), [*scheduler(opened).tasks.values()][:9]


def test_data_from_the_client_outlives_a_worker_as_soon_as_its_call_returns(own):
    a, weights = sample(LARGE), sample((200, 900), seed=1)
    x = own.asarray(a)
    added, product = (x + a).persist(), (own.ones((9000, 200)) @ weights).persist()
    assert sum(task.nbytes for task in backups(own)) < product.nbytes  # only its operand is
    expected = product.compute()
    kill(own, min(homes(x)))
    check(x, a, exact=True)
    check(added, a + a, exact=True)
    check(product, expected, exact=True)


def test_a_long_loop_loses_nothing_and_waits_for_no_backup(own, monkeypatch):
    def wait_for(requests, handles, **_):
        assert not handles
        return True

    monkeypatch.setattr(BackupRequests, "wait_for", wait_for)
    x, y = own.zeros((30, 4)).persist(), own.ones((30, 4)).persist()
    for count in range(1, 5 * LINEAGE_DEPTH + 1):
        x, y = mg.persist(x + y[::-1], y + 0 * x)
        if count == 3 * LINEAGE_DEPTH:
            assert eventually(lambda: backups(own) and is_safe(own))
            kill(own, min(homes(x)))
    check(x, np.full((30, 4), 5.0 * LINEAGE_DEPTH))


def test_backups_are_spaced_and_still_bound_the_lineage(own, monkeypatch, tune):
    tune(own, backup_time_share=1e-9, most_generations=4 * LINEAGE_DEPTH)
    requests, started = own._runtime._backups, set()
    monkeypatch.setattr(requests, "_next_start", 0.0)
    x = own.zeros((30, 4)).persist()
    for _ in range(10 * LINEAGE_DEPTH):
        x = (x + 1).persist()
        if running := requests._running:
            started.add(running)
            running.result()
    own._runtime._lineage.flush()
    assert 3 <= len(started) <= 4
    assert eventually(lambda: len(scheduler(own).tasks) < 3 * 4 * LINEAGE_DEPTH)


def test_with_no_room_the_log_says_so_and_the_work_goes_on(caplog):
    with mg.Context.local(2, device="cpu", memory_limit="300MB") as ctx:
        with caplog.at_level(logging.WARNING, "mgdense"):
            x = ctx.asarray(a := sample((20_000, 200)), parts=8)
        assert "no other worker with room" in caplog.text
        check(x.sum(axis=0), a.sum(axis=0), scale=1000)


def test_with_one_worker_left_no_call_waits_for_a_second(caplog, monkeypatch):
    monkeypatch.setattr("mgdense.runtime.scheduler.backups._RESTART_SECONDS", 1e9)
    with mg.Context.local(2, device="cpu") as ctx, caplog.at_level(logging.WARNING, "mgdense"):
        ctx.client.retire_workers([min(ctx.client.nthreads())])
        check(ctx.asarray(sample(LARGE), parts=2), sample(LARGE), exact=True)
    assert "no other worker" in caplog.text


@pytest.mark.parametrize("backup", ["always", 1, None])
def test_other_values_are_refused(backup):
    with pytest.raises(TypeError, match="'auto', True or False"):
        mg.Context(device="cpu", backup=backup)
