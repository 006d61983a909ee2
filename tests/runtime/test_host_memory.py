"""Matrices larger than the GPU's pool, which is made small for the purpose."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import numpy as np
import pytest
from distributed import Client

import mgdense as mg
from mgdense.cli.selftest import operands
from mgdense.cli.selftest.operations import CHECKS
from mgdense.estimators import PCA, LogisticRegression
from mgdense.plan.lower.pacing import panel_room
from mgdense.plan.programs.program import whole_program
from tests.helpers import check, eventually, passes_of, plan_of, round_trips, sample

POOL = 256 << 20
ROWS, W = 2 * POOL // (4 * 64), np.linspace(-1, 1, 64, dtype=np.float32)
gpu = pytest.mark.gpu


@pytest.fixture(scope="module", params=["embedded", "cluster"])
def tight(request):
    options = {"device": "cuda", "rmm_pool_size": POOL}
    is_embedded = request.param == "embedded"
    with mg.Context(**options) if is_embedded else mg.Context.local(1, **options) as ctx:
        yield ctx


@pytest.fixture
def roomy(context_for, tune):
    """With a small pool's panels, on which a lazy operand's product depends in its last bits."""
    tune(context_for("cuda"), panel_bytes=panel_room(POOL))
    return context_for("cuda")


def matrix(ctx, rows=ROWS, **layout):
    return ctx.random((rows, 64), seed=0, dtype=np.float32, **layout)


def places(x):
    line = re.search("Stored bytes: (.*)", x.explain())[1]
    return {
        where: int(n.replace(",", "")) for n, where in re.findall(r"([\d,]+) ([A-Za-z ]+)", line)
    }


def is_empty(ctx):
    gc.collect()
    (worker,) = ctx.workers()
    return worker.in_host == 0 and worker.in_use <= 32 << 20  # cuBLAS's workspace


def passes(x):
    labels = (x[:, 0] > 0).persist()
    return [
        mg.nrm2(x).compute(),
        (x.T @ (mg.sigmoid(x @ W) - labels)).compute(),
        mg.gram(x).compute(),
        mg.gram(x - x.mean(axis=0)).compute(),
        (x @ np.outer(W, W[:9])).max(axis=0).compute(),
        x[[5, len(x) // 2, -1]].compute(),
        np.median(x, axis=0).compute(),
        mg.topk(x, 3, axis=0)[1].compute(),
        mg.group_reduce(x, labels).compute(),
    ]


def same_bits(found, expected):
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]


def test_where_is_checked_and_changes_no_value(ctx):
    x = ctx.asarray(a := sample((700, 300)), partition="cols", order="F", parts=(100, 0, 200))
    for where in ("auto", "host", "gpu"):
        x = x.persist(where=where)
        mg.testing.assert_allclose(x, a, rtol=0)
        check((2 * x).persist(where=where).sum(axis=0), 2 * a.sum(axis=0), scale=100)
        check(x.sum().persist(where=where), a.sum(), scale=1000)
    for bad in ("disk", "GPU", None, ["gpu"]):
        with pytest.raises(ValueError, match="where must be 'auto', 'gpu' or 'host', got"):
            x.persist(where=bad)


@pytest.mark.parametrize("bad", ["lots", -1, 0, [8]])
def test_a_bad_pool_size(bad):
    with pytest.raises(ValueError, match="rmm_pool_size must be"):
        mg.Context(device="cpu", rmm_pool_size=bad)


def test_the_cpu_ignores_the_pool_size(context_for):
    for client in (None, context_for("cpu-cluster").client):
        with mg.Context(client, device="cpu", rmm_pool_size="1MB") as ctx:
            assert float(ctx.ones(10**6).persist().sum()) == 10**6
            assert {(x.in_host, x.on_disk) for x in ctx.workers()} == {(None, 0)}


def test_only_blocks_that_are_scanned_are_worth_bringing(cpu):
    x = cpu.random((40_000, 16), seed=0, parts=4).persist()

    def scanned(array):
        program = whole_program(plan_of(array, goal="persist"))
        return sum(program.inputs[n].shape[1:] == (16,) for n in program.scanned_inputs)

    assert [*map(scanned, (x.sum(), x.T @ x, x[:25_000] + 1))] == [4, 4, 3]
    assert [*map(scanned, (x[:, 0].sum(), x[cpu.asarray([7, 39_000])], x[::100].max()))] == [0] * 3


def test_a_vector_in_other_parts_adds_no_pass(cpu):
    x, y = matrix(cpu, 300_000, parts=7).persist(), cpu.ones(300_000, dtype=np.float32).persist()
    z = x @ W
    assert passes_of((np.logaddexp(0, z) - y * z).sum(), x.T @ (mg.sigmoid(z) - y)) == 1


@gpu
def test_passes_leave_the_blocks_where_they_are_and_keep_the_bits(tight, roomy):
    assert eventually(lambda: is_empty(tight))
    x = matrix(tight).persist()
    expected = passes(matrix(roomy, parts=x.parts).persist())
    same_bits(passes(x), expected)
    before = places(x)
    assert POOL / 2 <= before["on the GPU"] <= 0.7 * POOL and sum(before.values()) == x.nbytes
    same_bits(passes(x), expected)
    assert places(x) == before
    assert eventually(lambda: tight.workers()[0].in_host == before["in host memory"])
    assert tight.client is None or round_trips(mg.gram(x)) == 1


@gpu
def test_results_that_do_not_fit_either(tight, roomy):
    def results(x):
        wide, kept = (x @ np.outer(W, W)).persist(), x[x[:, 0] > -2]
        mixed = mg.shuffle(x, seed=1).persist()
        again = x.map_blocks(np.negative).persist()
        return mg.compute(*(y[::5003] for y in (wide, kept, mixed, again)), mg.vdot(mixed, x))

    x = matrix(tight).persist()
    for found, expected in zip(results(x), results(matrix(roomy, parts=x.parts)), strict=True):
        check(found, expected, scale=30)


@gpu
def test_fits_recover_what_was_planted(tight):
    x = (matrix(tight) * np.where(np.arange(64) == 7, 3, 1).astype(np.float32)).persist()
    y = tight.random(ROWS, seed=1, dist="uniform") < mg.sigmoid(x @ W / 4)
    np.testing.assert_allclose(LogisticRegression().fit(x, y).coef_[0], W / 4, atol=0.02)
    assert abs(PCA(1).fit(x).components_[0, 7]) > 0.999


@gpu
@pytest.mark.parametrize("order", "CF")
def test_one_block_larger_than_the_pool(tight, roomy, order):
    def results(x):
        thin = (x @ np.outer(W, W[:5])).persist()
        return mg.compute(mg.gram(x), x.T @ x[:, 3], x.T @ thin, thin[::999], mg.nrm2(x))

    x, same = (matrix(ctx, parts=1, order=order).persist() for ctx in (tight, roomy))
    assert places(x) == {"in host memory": x.nbytes}
    for found, expected in zip(results(x), results(same), strict=True):
        check(found, expected, scale=abs(expected).max())


@gpu
def test_blocks_return_once_there_is_room_unless_the_user_insists(tight):
    assert eventually(lambda: is_empty(tight))
    fixed = matrix(tight, ROWS * 27 // 100, parts=9).persist(where="gpu")
    x = (fixed + 1).persist()
    total, held = float(x.sum()), (fixed + 1).persist(where="host")
    assert places(fixed) == {"on the GPU": x.nbytes}
    assert places(x)["in host memory"] > x.nbytes / 2
    del fixed
    whole = {"on the GPU": x.nbytes}
    assert eventually(lambda: float(x.sum()) == total and places(x) == whole)
    moved = x.persist(where="host")
    assert places(x) == {"on the GPU": x.nbytes} and places(moved) == {"in host memory": x.nbytes}
    x = None
    assert float(held.sum()) == total and places(held) == places(moved)
    assert places(held.persist(where="gpu")) == {"on the GPU": held.nbytes}


@gpu
def test_other_arrays_make_room_for_one_that_insists(tight):
    assert eventually(lambda: is_empty(tight))
    x = matrix(tight).persist()
    total, fixed = float(x.sum()), matrix(tight, ROWS // 5, parts=8).persist(where="gpu")
    assert places(fixed) == {"on the GPU": fixed.nbytes} and float(x.sum()) == total


def read_and_store_at_once(dask_worker):
    data = dask_worker.data
    resident, key = set(data.device), next(x for x in data.host if x in data.device_keys)

    def churn(number):
        for _ in range(2000):
            data[f"spare-{number}"] = data[key]
        del data[f"spare-{number}"]

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))
    return bool(resident) and resident == set(data.device)


@gpu
def test_threads_that_share_host_blocks_evict_nothing(tight):
    if tight.client is None:
        pytest.skip("needs a worker's store")
    x = matrix(tight).persist()
    assert places(x)["in host memory"] and all(tight.client.run(read_and_store_at_once).values())


def test_a_program_that_waits_for_a_peer_loads_no_file(context_for, tmp_path, tune):
    ctx = context_for("cpu-cluster")
    np.save(path := tmp_path / "x.npy", a := sample((20_000, 600), np.float32))
    tune(ctx, worker_bytes=24 << 20)
    total = (ctx.read(path) @ ctx.ones((600, 600), dtype=np.float32).persist()).sum()
    assert "workers exchange values meanwhile" in total.explain()
    check(total, np.float32(600 * a.sum(dtype=np.float64)), scale=a.size)


@gpu
def test_what_fits_stays_whole_on_the_gpu():
    with mg.Context(device="cuda", rmm_pool_size=POOL) as ctx:
        x = matrix(ctx, ROWS * 2 // 9).persist()
        y = (x + 1).persist()
        assert x.parts == (len(x),) and places(x * y) == {"on the GPU": 2 * x.nbytes}
        assert ctx.workers()[0].memory == POOL


@gpu
def test_what_fits_nowhere(tight):
    with pytest.raises(mg.OutOfMemoryError, match="where='gpu' needs 536,870,912 bytes"):
        matrix(tight).persist(where="gpu")
    for where in ("auto", "host"):
        with pytest.raises(mg.OutOfMemoryError, match=r"needs 281,474,976,710,656 bytes"):
            matrix(tight, 1 << 40, parts=100).persist(where=where)
    assert float(tight.ones(5).sum()) == 5


@gpu
def test_pinning_stops_at_what_is_free_and_pages_serve_again(monkeypatch):
    with mg.Context(device="cuda", rmm_pool_size=POOL) as ctx:
        pool, pinned = ctx._runtime.backend.host, []
        pin = pool._pinned
        monkeypatch.setattr(pool, "_pinned", lambda nbytes: pinned.append(nbytes) or pin(nbytes))
        monkeypatch.setattr("mgdense.backends.cuda.device.pinned._SPARE_SECONDS", 30)
        for _ in range(3):
            assert float(mg.nrm2(matrix(ctx).persist())) > 0
        assert sum(pinned) <= 1.4 * POOL
        pool.trim()
        monkeypatch.setattr(pool, "_room", lambda: POOL // 2 - ctx.workers()[0].in_host)
        with pytest.raises(mg.OutOfMemoryError, match="GPU and host memory"):
            matrix(ctx).persist()
        with pytest.raises(mg.OutOfMemoryError, match="the host can spare"):
            (x := matrix(ctx))[x[:, 0] > -9]
        assert float(ctx.ones(5).sum()) == 5


@gpu
def test_other_libraries_get_blocks_from_host_memory(tight):
    x = tight.asarray(a := sample((3000, 100)), parts=3).persist(where="host")
    check(x.to_cupy().get(), a, exact=True)
    with dask.config.set(scheduler=tight.client or "sync"):
        check((2 * x.to_dask()).compute().get(), 2 * a, exact=True)
        check(dask.compute(x)[0], a, exact=True)


@gpu
@pytest.mark.parametrize("layout", operands.LAYOUTS, ids=str)
@pytest.mark.parametrize("setup", ["cuda", "cuda-cluster"])
def test_every_operation_gives_the_same_bits_from_host_memory(context_for, setup, layout):
    ctx = context_for(setup)
    on_gpu = operands.on_workers(ctx, operands.in_numpy(ctx, layout, 2, None))
    moved = {x: getattr(on_gpu, x).persist(where="host") for x in ("x", "holes", "y", "b", "v")}
    in_host = replace(on_gpu, **moved)
    for name, _, run, *_ in (x for key, rows in CHECKS.items() if key != "files" for x in rows):
        found, expected = (
            mg.compute(*made) if isinstance(made := run(each), tuple) else mg.compute(made)
            for each in (in_host, on_gpu)
        )
        assert [np.asarray(x).tobytes() for x in found] == [
            np.asarray(x).tobytes() for x in expected
        ], name


@gpu
def test_a_file_is_read_ahead(tight, roomy, tmp_path):
    mg.write(matrix(roomy), path := tmp_path / "x.npy")
    x = tight.read(path)
    expected = passes(matrix(roomy, parts=x.parts).persist())
    same_bits(passes(x), expected)
    assert tight.client is None or round_trips(mg.gram(x)) == 1
    same_bits(passes(x.persist()), expected)
    if tight.client is None:
        reads_on = []

        def spy(block):
            reads_on.append(any(t.name.startswith("mgdense-ahead") for t in threading.enumerate()))
            return block

        assert x.map_blocks(spy).sum().compute() and any(reads_on)


def host_tier_bytes(dask_worker):
    return dask_worker.data.host_buffer.fast.total_weight


@gpu
@pytest.mark.early
def test_a_users_cluster_counts_host_blocks_and_spills_them_to_disk_last(roomy):
    from dask_cuda import LocalCUDACluster

    sizes = {"rmm_pool_size": POOL, "rmm_maximum_pool_size": POOL}
    with (
        LocalCUDACluster(n_workers=1, dashboard_address="127.0.0.1:0", **sizes) as cluster,
        Client(cluster, set_as_default=False) as client,
        mg.Context(client, rmm_pool_size=POOL) as ctx,
    ):
        with pytest.raises(ValueError, match="a running worker may take 268,435,456 bytes"):
            mg.Context(client, rmm_pool_size="1MB")
        x = matrix(ctx).persist()
        expected = passes(matrix(roomy, parts=x.parts).persist())
        same_bits(passes(x), expected)
        in_host = places(x)["in host memory"]
        assert POOL <= in_host <= sum(client.run(host_tier_bytes).values()) < x.nbytes
        client.run(lambda dask_worker: [dask_worker.data.evict() for _ in range(3)])
        assert 0 < places(x)["on disk"] <= ctx.workers()[0].on_disk
        same_bits(passes(x), expected)
        assert "on disk" not in places(x)


@gpu
@pytest.mark.early
def test_a_worker_pins_nothing_past_its_memory_limit():
    with mg.Context.local(1, device="cuda", rmm_pool_size=POOL) as ctx:

        def lower_the_limit(dask_worker):
            manager = dask_worker.memory_manager
            manager.memory_limit = dask_worker.monitor.get_process_memory() / 0.6 + POOL / 2
            manager.memory_pause_fraction = False

        total = float(matrix(ctx).sum())
        ctx.client.run(lower_the_limit)
        x = matrix(ctx).persist()
        assert float(x.sum()) == total and ctx.workers()[0].in_host <= POOL / 2
