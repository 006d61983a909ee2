import gc
import os
import signal
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_info

import mgdense as mg
from mgdense.backends.machine.detect import Gpus, choose_device
from tests.helpers import POOL, check, eventually, futures_of, sample


def cpu_cluster(n_workers):
    return LocalCluster(n_workers=n_workers, threads_per_worker=1, dashboard_address="127.0.0.1:0")


def test_import_loads_no_slow_dependency():
    slow = {"cupy", "rmm", "dask", "cuda", "scipy.linalg", "sklearn"}
    code = f"import sys, mgdense; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_contexts_are_separate(device):
    with mg.Context(device=device) as first:
        with mg.Context(device=device) as second:
            x, y = first.asarray(sample()), second.asarray(sample())
            assert (second.device, second.client) == (device, None)
            for mix in (lambda: x + y, lambda: mg.compute(x, y), lambda: first.asarray(y)):
                with pytest.raises(mg.ContextError, match="context"):
                    mix()
        with pytest.raises(mg.ContextError, match="closed"):
            y.compute()
        check(x.T @ x, sample().T @ sample(), scale=10)


def test_a_dropped_array_frees_its_blocks_with_no_collection():
    with mg.Context(device="cpu") as ctx:
        x = ctx.asarray(sample(), parts=2)
        block = weakref.ref(x._node.op.blocks[0])
        gc.disable()
        try:
            mg.compute(x.sum(), x.T @ x, mg.drop_nonfinite(x))
            del x
            assert block() is None
        finally:
            gc.enable()


def test_threads_share_a_context(ctx):
    x = ctx.asarray(sample(), parts=3)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda k: (x.T @ (x * k)).sum().compute(), range(12))
    check(np.array(list(found)), (sample().T @ sample()).sum() * np.arange(12), scale=1000)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "gpu"}, ValueError, "'gpu'"),
        ({"threads": 0}, ValueError, "threads"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"stream": 7}, TypeError, "__cuda_stream__"),
        ({"client": "somewhere"}, TypeError, "Client"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        mg.Context(**options)


def test_cuda_never_falls_back_and_auto_warns():
    unusable = Gpus(("H100",), "13.0", present=True, problem="cupy not installed")
    absent = Gpus((), None, present=False, problem="no NVIDIA driver was found")
    with pytest.raises(mg.DeviceError, match="no NVIDIA driver"):
        choose_device("cuda", [absent])
    with pytest.warns(RuntimeWarning, match="cupy not installed"):
        assert choose_device("auto", [unusable]) == "cpu"
    with warnings.catch_warnings(action="error"):
        assert choose_device("auto", [absent]) == "cpu"


def test_the_warning_of_an_unusable_gpu_names_the_users_line(monkeypatch):
    unusable = Gpus(("H100",), "13.0", present=True, problem="cupy not installed")
    monkeypatch.setattr("mgdense.context.detect_gpus", lambda: unusable)
    for start in (lambda: mg.Context().close(), lambda: mg.estimators.PCA().fit(sample())):
        with pytest.warns(RuntimeWarning, match="runs on the CPU") as caught:
            start()
        assert [(x.filename, x.lineno) for x in caught] == [
            (__file__, start.__code__.co_firstlineno)
        ]


def test_threads_govern_blas_during_the_call_alone():
    def blas_threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    before = blas_threads()
    for threads in (1, 2):
        with mg.Context(device="cpu", threads=threads) as ctx:
            assert float(ctx.zeros(1).map_blocks(lambda b: b + min(blas_threads()))) == threads
            assert blas_threads() == before


def test_a_users_client_stays_open():
    with cpu_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        with mg.Context(client, device="cpu") as ctx:
            assert ctx.client is client
            check(ctx.asarray(sample()).sum(axis=0), sample().sum(axis=0))
            kept = ctx.ones(5).persist()
        assert client.submit(abs, -1).result() == 1
        assert eventually(lambda: not client.who_has()) and kept.shape == (5,)


def test_a_local_cluster_listens_on_loopback_and_leaves_nothing(device):
    def listening():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = (socket for process in processes for socket in process.net_connections())
        return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}

    before, threads = listening(), os.environ.get("OMP_NUM_THREADS")
    with mg.Context.local(2, device=device, **POOL) as ctx:
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        workers = ctx.client.run(os.getpid).values()
    assert len(workers) == 2 and not any(map(psutil.pid_exists, workers))
    assert os.environ.get("OMP_NUM_THREADS") == threads


def test_blocks_of_equal_index_share_a_worker_and_stay_there(cluster):
    def homes(x):
        held = cluster.client.who_has(futures_of(x))
        return [tuple(held[block.key]) for block in x._node.op.blocks]

    x, y = cluster.asarray(sample(), parts=4), cluster.random(23, seed=0, parts=4).persist()
    before = homes(x)
    assert before == homes(y) and len(set(before)) > 1
    x.repartition("cols", 3).persist()
    (x[::-1] + x).persist()
    assert homes(x) == before


def test_a_killed_worker_costs_no_answer(device):
    with mg.Context.local(2, device=device, backup=False, **POOL) as ctx:
        x = ctx.random((4000, 50), seed=0, parts=4).persist()
        sent = ctx.asarray(sample((2000, 200)), parts=2)
        expected = mg.compute(mg.nrm2(x), x.T @ x)
        os.kill(min(ctx.client.run(os.getpid).values()), signal.SIGKILL)
        for value, before in zip(mg.compute(mg.nrm2(x), x.T @ x), expected, strict=True):
            check(value, before, exact=True)
        with pytest.raises(mg.DataLostError, match="send the data again"):
            sent.sum().compute()
        del x, sent
        gc.collect()  # the error's traceback is a cycle that holds futures
        ctx.client.wait_for_workers(2, 60)
        assert eventually(lambda: not ctx.client.cluster.scheduler.tasks)
        assert len(set(ctx.zeros(2, parts=2).map_blocks(lambda b: b + os.getpid()).compute())) == 2


def test_the_only_worker_may_die_mid_task(tmp_path):
    flag = tmp_path / "died"

    def die_once(block):
        if not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    with mg.Context.local(1, device="cpu") as ctx:
        assert float(ctx.ones(10, parts=2).map_blocks(die_once).sum()) == 10
    assert flag.exists()


def test_a_cluster_with_no_workers_is_an_error():
    with (
        cpu_cluster(0) as cluster,
        Client(cluster, set_as_default=False) as client,
        pytest.raises(mg.DeviceError, match="no workers"),
    ):
        mg.Context(client, timeout=0.5)


def test_connecting_with_no_count_of_workers_waits_for_one():
    with cpu_cluster(0) as cluster:
        address = cluster.scheduler_address
        with pytest.raises(mg.DeviceError, match="0 of 1 workers"):
            mg.Context.connect(address, n_workers=None, device="cpu", timeout=2)
        cluster.scale(1)
        with mg.Context.connect(address, n_workers=None, device="cpu") as ctx:
            assert len(ctx.workers()) == 1 and float(ctx.ones(5).sum()) == 5


@pytest.mark.parametrize("size", ["junk", 0, -1, float("nan")])
def test_a_local_cluster_refuses_a_bad_pool_size_on_the_cpu_too(size):
    with pytest.raises(ValueError, match="rmm_pool_size must be"):
        mg.Context.local(1, device="cpu", rmm_pool_size=size)


@pytest.mark.parametrize(
    "size", [10**9, np.int64(1 << 30), 1e9, "1e9", "8GB", "8 GiB", "5000M", 0.5, "0.5", 1.0, None]
)
def test_a_local_cluster_takes_every_form_of_pool_size_that_dask_cuda_does(size, monkeypatch):
    start = Mock()
    monkeypatch.setattr("mgdense.runtime.launch.local_cluster.start", start)
    mg.Context.local(1, device="cpu", rmm_pool_size=size)
    assert start.call_args.args[5] is size


def test_transpose_takes_axes_as_numpy_does(cpu):
    for a, choices in (
        (np.arange(3), [(), (None,), (0,), (np.int64(0),), (np.array(-1),), ([0],)]),
        (sample(), [(None,), (np.int64(1), np.int64(0)), (np.array([0, 1]),), ((1, 0),)]),
    ):
        for axes in choices:
            assert np.array_equal(cpu.asarray(a).transpose(*axes).compute(), a.transpose(*axes))
