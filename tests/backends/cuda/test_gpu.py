"""What only a GPU can show: streams, pools, launches, 64-bit counts and memory safety."""

import fcntl
import gc
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import mgdense as mg
from tests.helpers import check, note, sample

pytestmark = pytest.mark.gpu
huge = pytest.mark.usefixtures("alone")


@pytest.fixture
def cp():
    import cupy

    return cupy


@pytest.fixture
def gpu():
    with mg.Context(device="cuda") as ctx:
        yield ctx


@pytest.fixture
def alone():
    """Keeps parallel test processes from taking tens of gigabytes each at the same time."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def needs(ctx, gigabytes):
    if ctx.workers()[0].memory < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def pool(ctx):
    return ctx._runtime.backend.pool


class Busy:
    """A kernel that holds a stream until it is released, or for some ten seconds at most."""

    def __init__(self, cp, stream):
        self._memory = cp.cuda.alloc_pinned_memory(4)
        self._flag = np.frombuffer(self._memory, np.int32, 1)
        self._flag[0] = 0
        source = """extern "C" __global__ void spin(volatile int* flag, long long cycles) {
            const long long start = clock64();
            while (!*flag && clock64() - start < cycles) {}
        }"""
        self._kernel, self._stream = cp.RawKernel(source, "spin"), stream
        self._kernel.compile()

    def start(self, cycles=20_000_000_000):
        with self._stream:
            self._kernel((1,), (1,), (np.uint64(self._memory.ptr), np.int64(cycles)))

    def release(self):
        self._flag[0] = 1
        self._stream.synchronize()


def everything(x):
    kept = mg.drop_nonfinite(2 * x)
    return mg.validate(x), mg.compute(mg.nrm2(kept), kept.T @ kept, mg.copy_if(x, lambda v: v > 0))


@pytest.mark.parametrize("kind", ["default", "blocking"])
def test_work_finishes_while_another_stream_is_busy(gpu, cp, kind):
    x = gpu.asarray(sample((5000, 40)), parts=2)
    expected = everything(x)  # loading a kernel may wait for the device
    other = cp.cuda.Stream.null if kind == "default" else cp.cuda.Stream()
    busy = Busy(cp, other)
    busy.start()
    try:
        found = everything(x)
        assert not other.done
    finally:
        busy.release()
    assert found[1][0] == expected[1][0]


def test_a_handed_over_array_is_read_after_its_stream_fills_it(gpu, cp):
    stream = cp.cuda.Stream(non_blocking=True)
    busy = Busy(cp, stream)
    with stream:
        a = cp.zeros((300, 300))
        a.fill(1)
        gpu.asarray(a)
        busy.start(cycles=400_000_000)
        a.fill(3)
        x = gpu.asarray(a)
        a.fill(5)
    check(x @ x, np.full((300, 300), 2700.0))
    busy.release()


def test_gpu_arrays_of_any_type_and_stride(ctx, cp):
    a = sample((600, 500), np.float32)
    check(ctx.asarray(cp.asarray(a)[::2, ::-3], parts=3), a[::2, ::-3], exact=True)
    check(
        ctx.asarray(cp.asarray(a, np.float16), partition="replicated"), a.astype("f2").astype("f4")
    )


def test_a_borrowed_stream_is_used_and_kept_alive(cp):
    stream = cp.cuda.Stream(non_blocking=True)
    address = stream.ptr
    with mg.Context(stream=stream) as ctx:
        del stream
        on_it = ctx.zeros(4).map_blocks(lambda b: b + (cp.cuda.get_current_stream().ptr == address))
        assert float(on_it.sum()) == 4
        assert cp.cuda.get_current_stream().ptr == 0


def test_a_predicate_with_a_device_counter_runs_once_per_element(gpu, cp):
    counter = cp.zeros(1, np.uint64)
    cp.cuda.get_current_stream().synchronize()
    positive = cp.ElementwiseKernel(
        "T x", "bool keep, raw uint64 calls", "atomicAdd(&calls[0], 1ULL); keep = x > 0", "counted"
    )
    a = sample((3001, 70))
    for partition in ("rows", "cols"):
        x, before = gpu.asarray(a, partition=partition, parts=3), int(counter[0])
        kept = mg.copy_if(
            x,
            lambda v: v.map_blocks(
                lambda b: positive(b, cp.empty_like(b, bool), counter)[0], dtype=bool
            ),
        )
        check(kept, a[a > 0], exact=True)
        assert int(counter[0]) - before == a.size


def test_launches_and_waits_do_not_grow_with_the_block(gpu, monkeypatch):
    backend, calls = gpu._runtime.backend, []

    def recording(name):
        real = getattr(backend, name)
        return lambda *args, **fields: note(calls, name) or real(*args, **fields)

    for name in ("launch", "wait"):
        monkeypatch.setattr(backend, name, recording(name))

    def calls_for(rows):
        x = gpu.random((rows, 100), seed=0, dtype=np.float32).persist()
        calls.clear()
        assert mg.validate(x).ok and mg.all_finite(x)
        validity = list(calls)
        calls.clear()
        assert mg.copy_if(x, lambda v: v > 0).size
        assert calls.count("launch") <= 3 and calls.count("wait") <= 3
        return validity

    assert calls_for(1000) == calls_for(1_000_000)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_selection_takes_about_its_own_memory_whatever_the_sample_says(gpu, dtype, tune):
    tune(gpu, one_pass_elements=1, one_pass_samples=512)
    normal = sample((1 << 23) + 1537, dtype)
    only_sampled = np.where(np.arange(normal.size) // 1024 % 17, -abs(normal), abs(normal))
    for a in (normal, normal - 4, normal - 99, normal + 99, only_sampled, -only_sampled):
        x = gpu.asarray(a)
        kept = mg.copy_if(x, lambda v: v > 0)
        assert gpu.workers()[0].in_use - x.nbytes <= 1.04 * kept.nbytes + 256
        check(kept, a[a > 0], exact=True)


@pytest.mark.parametrize("shape", [(200_000, 256), (3000, 16_384), (7_000_000, 7)])
@pytest.mark.parametrize("order", "CF")
def test_a_fused_reduction_needs_under_one_percent_of_scratch(gpu, shape, order):
    x = gpu.random(shape, seed=0, dtype=np.float32, order=order).persist()
    for axis in (None, 0):
        pool(gpu).push_counters()
        mg.compute((2 * x).mean(axis), (2 * x).var(axis))
        assert pool(gpu).pop_counters().peak_bytes < x.nbytes / 100


def test_embedded_memory_comes_from_a_private_pool(gpu, cp):
    import rmm

    resource, allocator = rmm.mr.get_current_device_resource(), cp.cuda.get_allocator()
    cupys = cp.get_default_memory_pool()
    cupys.free_all_blocks()
    before = cupys.total_bytes()
    x = gpu.ones((1 << 20, 32)).map_blocks(cp.sqrt).persist()
    assert gpu.workers()[0].in_use == 256 << 20
    everything(x[:100_000])
    assert cupys.total_bytes() == before
    assert (rmm.mr.get_current_device_resource(), cp.cuda.get_allocator()) == (resource, allocator)


def cupy_pool_bytes():
    import cupy

    return cupy.get_default_memory_pool().total_bytes()


def rmm_is_pooled():
    import rmm

    spilling = rmm.mr.get_current_device_resource()
    return isinstance(spilling.get_upstream(), rmm.mr.PoolMemoryResource)


@pytest.mark.parametrize("options", [{}, {"rmm_pool_size": "1GiB"}], ids=["no-pool", "pool"])
def test_a_users_cluster_gets_rmm_behind_cupy(options):
    from dask_cuda import LocalCUDACluster

    with (
        LocalCUDACluster(dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        mg.Context(client) as ctx,
    ):
        x = ctx.ones((1 << 20, 32), parts=1).persist()
        assert sum(worker.in_use for worker in ctx.workers()) == 256 << 20
        everything(x[:100_000].repartition())
        assert set(client.run(cupy_pool_bytes).values()) == {0}
        assert all(client.run(rmm_is_pooled).values())


def counted_bytes():
    import rmm.statistics

    rmm.statistics.enable_statistics()
    return rmm.statistics.get_statistics().current_bytes


@pytest.mark.parametrize("counter_first", [False, True])
def test_a_users_counter_sees_our_blocks(counter_first):
    from dask_cuda import LocalCUDACluster

    with (
        LocalCUDACluster(
            n_workers=1, dashboard_address="127.0.0.1:0", rmm_pool_size="256MiB"
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        if counter_first:
            client.run(counted_bytes)
        with mg.Context(client) as ctx:
            (before,) = client.run(counted_bytes).values()
            x = ctx.ones(1 << 22).persist()
            (after,) = client.run(counted_bytes).values()
            assert after - before == x.nbytes


def test_blocks_keep_their_order_through_transfer_and_spilling():
    a = sample((3000, 200))
    with mg.Context.local(
        2, rmm_pool_size="256MiB", device_memory_limit="1MiB", protocol="tcp"
    ) as ctx:
        x = ctx.asarray(a, order="F", parts=4).repartition("cols", 3).persist()
        check(x, a, exact=True)
        assert x.map_blocks(lambda block: block * 0 + block.flags.f_contiguous).all()
        assert set(ctx.client.run(cupy_pool_bytes).values()) == {0}


def test_blocks_caught_in_a_cycle_outlive_their_context():
    for _ in range(5):
        with mg.Context(device="cuda") as ctx:
            cycle = [ctx._runtime.backend]
            cycle.append(cycle)
            ctx.ones(1000).map_blocks(
                lambda block, cycle=cycle: cycle.append(block) or block
            ).persist()
        assert float(cycle[-1].sum()) == 1000
        del cycle
        gc.collect()


def test_running_out_of_memory_leaves_the_context_usable(gpu):
    with pytest.raises(mg.OutOfMemoryError):
        gpu.zeros((1 << 30, 1 << 10)).persist()
    assert float(gpu.ones(5).sum()) == 5


@huge
@pytest.mark.early
def test_a_block_of_more_than_2_to_the_31_elements(gpu):
    needs(gpu, 40)
    rows = gpu.asarray(np.arange(4_400_000, dtype=np.float32))
    x = (rows[:, None] + gpu.zeros((4_400_000, 1000), dtype=np.float32)).persist()
    assert x.parts == (4_400_000,) and x.size > 2**32
    assert float(x.sum(dtype=np.float64)) == pytest.approx(
        1000 * 4_400_000 * 4_399_999 / 2, rel=1e-12
    )
    assert int(x.argmax()) == 4_399_999_000
    check(x.max(axis=0), np.full(1000, 4_399_999, np.float32))
    check(x.mean(axis=1), rows.compute(), exact=True)
    spoiled = np.where(x >= 4_399_998, np.nan, x)
    assert mg.validate(spoiled) == mg.ValidityReport(2000, 0, 0, (4_399_998, 0))
    even = x[rows % 2 == 0]
    assert even.shape == (2_200_000, 1000) and float(even[-1, -1]) == 4_399_998
    del even
    odd = mg.copy_if(x, lambda v: v % 2 == 1)
    assert odd.size == 2_200_000_000 and odd[-1001:-999].compute().tolist() == [
        4_399_997,
        4_399_999,
    ]


@huge
@pytest.mark.early
def test_products_with_a_dimension_past_2_to_the_31(gpu):
    needs(gpu, 40)
    long = 2**31 + 5
    v = gpu.ones(long, dtype=np.float32)
    v[-1] = 1001
    v = v.persist()
    scaled = (v[:, None] @ np.full((1, 2), 3, np.float32)).persist()
    check(scaled[-2:], np.array([[3, 3], [3003, 3003]], np.float32))
    check(v @ scaled, np.full(2, 3 * (long - 1 + 1001**2), np.float32), exact=True)
    del scaled
    check((np.full((1, 1), 2, np.float32) @ v[None, :])[0, -2:], np.array([2, 2002], np.float32))
    check(mg.gram(v[:, None]), np.array([[long - 1 + 1001**2]], np.float32), exact=True)


@huge
@pytest.mark.early
def test_order_and_counts_past_2_to_the_31(gpu):
    needs(gpu, 20)
    long = 2**31 + 5
    v = gpu.ones(long, dtype=np.float32, parts=1)
    v[-1] = 1001
    v = v.persist()
    check(np.quantile(v, [0.5, 1]), [1.0, 1001])
    check(mg.topk(v, 2)[1], [long - 1, 0])
    check(np.histogram(v, 2)[0], [long - 1, 1])
    check(np.cumsum(v)[-1], np.float32(long + 1000), exact=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("rows", "cols"), [(2**21 + 8192, 3), (2**21 + 1, 70), (2**21 + 777, 9)])
def test_a_long_matrix_times_a_vector_counts_each_row_once(gpu, rows, cols, order):
    # Small integers add up exactly, in any order.
    a = np.random.default_rng(0).integers(-3, 4, (rows, cols), np.int8).astype(np.float32, order)
    x, column = gpu.asarray(a, parts=1), a[:, 1].copy()
    y, expected = gpu.asarray(column, parts=1), column @ a
    check(x.T @ y, expected, exact=True)
    check(y @ x, expected, exact=True)
    check(x.T @ x[:, 1], expected, exact=True)
    check(x[:, 1:].T @ (y + y), 2 * expected[1:], exact=True)


def test_precision_is_chosen_per_call(gpu):
    a, b = sample((512, 512), np.float32), sample((512, 512), np.float32, seed=1)
    x, y, exact = gpu.asarray(a), gpu.asarray(b), a.astype(np.float64) @ b

    def error(precision):
        found = mg.gemm(x, y, precision=precision).compute()
        return np.linalg.norm(found - exact) / np.linalg.norm(exact)

    assert 5e-5 < error("tf32") < 1e-3
    assert error("highest") < 2e-6


@pytest.mark.parametrize("order", "CF")
def test_transposes_and_orders_make_no_copy(gpu, order):
    x = gpu.random((3000, 3000), seed=0, dtype=np.float32, order=order).persist()
    y = gpu.random((3000, 3000), seed=1, dtype=np.float32).persist()
    (x[:600] @ y).persist()
    assert gpu.workers()[0].in_use == 2 * x.nbytes + (32 << 20)  # with cuBLAS's workspace
    for trans_a, trans_b in itertools.product((False, True), repeat=2):
        pool(gpu).push_counters()
        mg.gemm(x, y, trans_a=trans_a, trans_b=trans_b, precision="highest").persist()
        assert pool(gpu).pop_counters().peak_bytes == x.nbytes


def test_the_tensor_cores_take_at_most_a_panel_of_scratch(gpu):
    x = gpu.random((9000, 9000), seed=0, dtype=np.float32).persist()
    pool(gpu).push_counters()
    (x @ (x + 1)).persist()
    assert pool(gpu).pop_counters().peak_bytes <= x.nbytes + gpu._runtime.panel_bytes + (33 << 20)


def test_a_lazy_operand_is_never_held_whole(gpu):
    x = gpu.random((4_000_000, 64), seed=0, dtype=np.float32).persist()
    pool(gpu).push_counters()
    gram = mg.gram((x - x.mean(axis=0)) / x.std(axis=0)).compute()
    assert pool(gpu).pop_counters().peak_bytes < x.nbytes / 4
    check(np.diag(gram), np.full(64, 4e6, np.float32))


def test_a_local_cluster_of_several_workers_takes_ucx(context_for):
    pytest.importorskip("distributed_ucxx")
    workers = context_for("cuda-cluster").client.scheduler_info()["workers"]
    assert all(address.startswith("ucx://127.0.0.1:") for address in workers)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "9",
        "--report-api-errors",
        "no",
    ]
    done = subprocess.run(
        [*command, sys.executable, "-m", "tests.backends.cuda.every_kernel"],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert done.returncode == 0 and "every kernel ran" in done.stdout, done.stdout + done.stderr
