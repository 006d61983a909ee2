"""`backup=True`: blocks that cannot be recomputed outlive any one worker."""

import gc
import os
import signal
import subprocess
import sys
from functools import partial

import dask.array as da
import numpy as np
import pytest

import mgdense as mg
from tests.helpers import POOL, check, eventually, futures_of, sample
from tests.runtime.test_faults import ROOT, die_at_next, homes

LARGE = (3000, 200)


@pytest.fixture(scope="module")
def clusters():
    opened = {}
    yield opened
    for context in opened.values():
        context.close()


@pytest.fixture
def ctx(clusters, device):
    """Three workers, which each test must leave empty."""
    if device not in clusters:
        clusters[device] = mg.Context.local(3, device=device, backup=True, **POOL)
    (context := clusters[device]).client.wait_for_workers(3, 60)
    yield context
    gc.collect()
    tasks, held = scheduler(context).tasks, lambda dask_worker: len(dask_worker.data)
    assert eventually(lambda: not tasks and not any(context.client.run(held).values())), tasks


def scheduler(ctx):
    return ctx.client.cluster.scheduler


def backups(ctx):
    return [x for key, x in list(scheduler(ctx).tasks.items()) if "backup" in str(key)[:14]]


def is_safe(ctx):
    return not ctx._runtime._rpc.ask("unprotected")


def kill(ctx, *addresses):
    for pid in ctx.client.run(os.getpid, workers=list(addresses)).values():
        os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: scheduler(ctx).workers.keys().isdisjoint(addresses))


def test_sent_arrays_outlive_every_worker_in_turn(ctx):
    a = sample(LARGE)
    arrays = [ctx.asarray(a), ctx.asarray(a, partition="cols", order="F", parts=(70, 0, 130))]
    expected = [mg.nrm2(x).compute() for x in arrays]
    for address in list(scheduler(ctx).workers):
        assert eventually(lambda: is_safe(ctx))
        kill(ctx, address)
        assert [mg.nrm2(x).compute() for x in arrays] == expected
    for x in arrays:
        mg.testing.assert_allclose(x, a)
        check(x, a, exact=True)


def test_a_block_has_one_backup_on_another_worker_and_gets_a_new_one_unasked(ctx):
    x = ctx.asarray(sample(LARGE), parts=1)
    ((backup,), (home,)) = backups(ctx), homes(x)
    (holder,) = (worker.address for worker in backup.who_has)
    kinds = ctx.client.run(lambda dask_worker: [*map(type, dask_worker.data.values())])
    assert holder != home and kinds[holder] == [np.ndarray] and backup.nbytes >= x.nbytes
    kill(ctx, holder)
    assert eventually(lambda: is_safe(ctx) and len(backups(ctx)) == 1)
    kill(ctx, home)
    check(x, sample(LARGE), exact=True)
    assert eventually(lambda: is_safe(ctx) and len(backups(ctx)) == 1)


def test_a_dropped_source_stays_as_lineage_in_host_memory(ctx):
    x = ctx.asarray(sample(LARGE))
    keys, mixed = [future.key for future in futures_of(x)], (x + x[::-1]).persist()
    del x
    tasks = scheduler(ctx).tasks
    assert eventually(lambda: all(tasks[key].state == "released" for key in keys))
    assert len(backups(ctx)) == 2 * len(keys)
    kill(ctx, min(homes(mixed)))
    check(mixed, sample(LARGE) + sample(LARGE)[::-1], exact=True)


def test_a_factorization_goes_on_past_cuts_of_lineage(ctx):
    def factorized(context, on_step):
        x = context.asarray(abs(sample(LARGE)), parts=3)
        w, h = context.random((3000, 4), seed=0, dist="uniform", parts=3), np.ones((4, 200))
        for step in range(110):
            w = (w * (x @ h.T) / (w @ (h @ h.T))).persist()
            h = (h * (w.T @ x) / (w.T @ w @ h)).compute()
            on_step(step, w)
        return w.compute().tobytes(), h.tobytes()

    def strike(step, w):
        if step in (32, 100):
            assert eventually(lambda: is_safe(ctx))
            kill(ctx, min(homes(w)))
        if step == 109:  # three blocks of x, and at most two copies of the last cut's three
            assert eventually(lambda: len(backups(ctx)) <= 9)

    with mg.Context(device=ctx.device, threads=1) as calm:
        assert factorized(ctx, strike) == factorized(calm, lambda *_: None)


def scattered(ctx, a):
    return ctx.asarray(da.from_delayed(ctx.client.scatter(a, hash=False), a.shape, a.dtype))


def with_replica(ctx, a):
    w, x = ctx.asarray(np.eye(400), partition="replicated"), ctx.ones((3000, 400)).persist()
    (x @ w).sum().compute()  # which leaves a copy of w on each worker
    return (x @ w).persist()[:, :200] * a


NEEDING_BACKUP = {
    "operand": lambda ctx, a: (ctx.ones(LARGE) * a).persist(),
    "graph": lambda ctx, a: (ctx.ones(LARGE).map_blocks(abs) * a).persist(),
    "compaction": lambda ctx, a: (ctx.ones(LARGE) * a)[np.ones(3000, bool)],
    "scattered": scattered,
    "replica": with_replica,
}


@pytest.mark.parametrize("kind", NEEDING_BACKUP)
def test_whatever_the_client_supplied_is_backed_up(ctx, kind):
    x = NEEDING_BACKUP[kind](ctx, sample(LARGE))
    kill(ctx, ctx._runtime._rpc.homes(1)[0])
    check(x, sample(LARGE), exact=True)


def test_what_can_be_recomputed_takes_no_backup(ctx, tmp_path):
    np.save(tmp_path / "x.npy", sample(LARGE))
    arrays = [
        ctx.read(tmp_path / "x.npy").persist(),
        ctx.random(LARGE, seed=0).persist(),
        ctx.asarray(da.ones(LARGE, chunks=1000)),
        ctx.asarray(sample()),
    ]
    assert all(map(futures_of, arrays)) and not backups(ctx)


def test_a_death_before_the_backup_is_made_costs_a_retry(ctx):
    def die_on_sending(dask_worker):
        dask_worker.handlers["mgdense_send_values"] = lambda key: os.kill(
            os.getpid(), signal.SIGKILL
        )

    first, second = ctx._runtime._rpc.homes(2)
    ctx.client.run(die_on_sending, workers=[first])
    check(ctx.asarray(sample(LARGE)), sample(LARGE), exact=True)
    ctx.client.run(die_at_next, "Upload", workers=[second])
    check(ctx.asarray(sample(LARGE), parts=2), sample(LARGE), exact=True)
    assert scheduler(ctx).workers.keys().isdisjoint([first, second])


def test_a_worker_with_no_room_for_a_backup_is_out_of_memory(ctx):
    def fill(dask_worker, full):
        async def refuse(*_):
            raise MemoryError("full")

        store = dask_worker.extensions["mgdense-backup-store"]
        store._on_host = refuse if full else partial(type(store)._on_host, store)

    ctx.client.run(fill, full=True)
    try:
        with pytest.raises(mg.OutOfMemoryError, match="no host memory left for a backup"):
            ctx.asarray(sample(LARGE))
    finally:
        ctx.client.run(fill, full=False)
    check(ctx.asarray(sample(LARGE)), sample(LARGE), exact=True)


def test_one_worker_is_warned_of_and_a_loss_is_named():
    with pytest.warns(RuntimeWarning, match="needs a second worker") as warned:
        ctx = mg.Context.local(1, device="cpu", backup=True)
    with ctx:
        assert warned[-1].filename == __file__
        x = ctx.asarray(sample(LARGE))
        kill(ctx, *homes(x))
        with pytest.raises(mg.DataLostError, match="need two workers"):
            x.sum().compute()
        (first,), y = scheduler(ctx).workers, ctx.asarray(sample(LARGE))
        ctx.client.cluster.scale(2)
        assert eventually(lambda: is_safe(ctx))
        kill(ctx, first)
        check(y, sample(LARGE), exact=True)


def test_the_option_is_checked_and_an_embedded_context_takes_it():
    with pytest.raises(TypeError, match="backup must be 'auto', True or False, got 'no'"):
        mg.Context.local(2, backup="no")
    with mg.Context(device="cpu", backup=True) as ctx:
        check(ctx.asarray(sample(LARGE)), sample(LARGE), exact=True)


def test_a_short_run_of_chaos_with_backups():
    line = [sys.executable, "-m", "scripts.stress", "--kills", "3", "--device", "cpu", "--backup"]
    assert " 0 wrong" in subprocess.check_output(line, cwd=ROOT, text=True, timeout=240)
