"""Stored values never change when a worker dies: they come back equal, or are lost."""

import gc
import os
import signal

import dask.array as da
import numpy as np
import pytest

import mgdense as mg
from mgdense.tuning import DEFAULT
from tests.evaluation.test_random_functions import Noise, uniform
from tests.helpers import POOL, check, eventually, futures_of
from tests.runtime.scheduler.test_backups import backups, is_safe, kill, scheduler

SHAPE = (400, 4)


@pytest.fixture(scope="module")
def clusters():
    opened = {}

    def get(device, backup):
        if (device, backup) not in opened:
            opened[device, backup] = mg.Context.local(2, device=device, backup=backup, **POOL)
        (ctx := opened[device, backup]).client.wait_for_workers(2, 60)
        return ctx

    yield get
    for context in opened.values():
        context.close()


def stored_from(ctx, function):
    """Each way in which a function's values come to be stored."""
    x = ctx.random(SHAPE, seed=0, parts=4).persist()
    arrays = {
        "persisted": x.map_blocks(function).persist(),
        "derived": (x.map_rows(function, width=4) + 1).persist(),
        "by the direct route": (2 * x.map_blocks(function).persist()).persist(),
        "moved": x.map_blocks(function).repartition("cols", 2).persist(),
        "filtered": x[x[:, 0].map_blocks(function) > 0.5],
        "replicated": (x * ctx.ones(4, partition="replicated").map_blocks(function)).persist(),
        "kept unasked": x.map_blocks(function),
        "Dask": ctx.asarray(da.ones(SHAPE, chunks=(100, 4)).map_blocks(function, dtype=float)),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ctx._runtime, "tuning", DEFAULT._replace(worker_bytes=1000))
        arrays["streamed"] = x.map_blocks(function).sum(axis=1).persist()
    return arrays, {name: array.compute() for name, array in arrays.items()}


def kill_first(ctx):
    futures_of(ctx.ones(2).persist())  # the scheduler has then heard of every direct call
    kill(ctx, ctx._runtime._rpc.homes(1)[0])


def test_only_values_that_repeat_are_recomputed(clusters, device):
    ctx = clusters(device, backup=False)
    (random, _), (steady, before) = stored_from(ctx, uniform), stored_from(ctx, abs)
    drawn = (noise := ctx.zeros(40, parts=4).map_blocks(Noise().of).persist()).compute()
    kill_first(ctx)
    for name, array in random.items():
        with pytest.raises(mg.DataLostError, match=r"gave other values .*backup=True"):
            pytest.fail(f"{name} came back as {array.compute()}")
    for name, array in steady.items():
        check(array, before[name], exact=True)
    check(noise, drawn, exact=True)


def test_random_values_come_back_from_backups(clusters, device):
    ctx = clusters(device, backup=True)
    arrays, before = stored_from(ctx, uniform)
    for address in list(scheduler(ctx).workers):
        ctx.client.wait_for_workers(2, 60)
        assert eventually(lambda: is_safe(ctx))
        kill(ctx, address)
        for name, array in arrays.items():
            check(array, before[name], exact=True)


def test_what_comes_from_a_backed_up_result_takes_no_backup(clusters, device):
    ctx = clusters(device, backup=True)
    gc.collect()
    assert eventually(lambda: is_safe(ctx) and not backups(ctx))
    u = ctx.zeros(SHAPE, parts=2).map_blocks(uniform)
    derived = [(u + 1).persist(), (u + 2).persist(), ctx.asarray(da.random.random(SHAPE) + 1)]
    assert all(map(futures_of, derived)) and len(backups(ctx)) == 2


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_death_during_the_first_evaluation_costs_a_retry(
    clusters, device, tmp_path, monkeypatch, is_kept
):
    def die_once(block, flag=tmp_path / "died"):
        if len(block) == 1 and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    monkeypatch.setattr("mgdense.evaluation.user_functions.has_room", lambda *_: is_kept)
    u = clusters(device, backup=False).zeros(101, parts=(1, 100)).map_blocks(uniform)
    seen_twice = mg.compute(u.map_blocks(die_once), u + 0)
    assert (tmp_path / "died").exists()
    check(*seen_twice, exact=True)


def test_a_dask_array_of_unknown_sizes_is_computed_once(ctx):
    def some(chunk):
        return chunk[np.random.default_rng().random(len(chunk)) < 0.5]

    picked = da.arange(4000, chunks=1000).map_blocks(some, chunks=((np.nan,) * 4,), dtype=int)
    assert (np.diff(ctx.asarray(picked).compute()) > 0).all()
