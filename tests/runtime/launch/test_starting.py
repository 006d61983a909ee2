"""Starting clusters from real scripts, under a site's settings."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, eventually, sample

needs_ucx = pytest.mark.skipif(not find_spec("distributed_ucxx"), reason="needs UCX")


def run_script(folder, text, **variables):
    (folder / "job.py").write_text(textwrap.dedent(text))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [sys.executable, folder / "job.py"]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)


def output(*args, **variables):
    done = run_script(*args, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_worker_has_its_own_environment_while_it_imports_the_script(tmp_path):
    text = """
        import os, sys
        from distributed import Client, Scheduler, SpecCluster
        from mgdense.runtime.dask_internals.early_environment import with_early_environment

        AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]

        if __name__ == "__main__":
            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            nanny = with_early_environment(None)["cls"]
            workers = {
                n: {"cls": nanny, "options": {"env": {"CUDA_VISIBLE_DEVICES": n}, **local}}
                for n in "01"
            }
            scheduler = {"cls": Scheduler, "options": local}
            with SpecCluster(workers, scheduler) as cluster, Client(cluster) as client:
                for _ in range(2):
                    print(*sorted(client.run(lambda: sys.modules["__main__"].AT_IMPORT).values()))
                    client.restart()
            print(os.environ["CUDA_VISIBLE_DEVICES"])
    """
    # By default, a cluster closes a worker that is away 15 s after an earlier restart.
    patient = {"DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "10m"}
    assert output(tmp_path, text, CUDA_VISIBLE_DEVICES="7", **patient) == ["0", "1", "0", "1", "7"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("top_level", "start"),
    [
        ("mg.gpus(); mg.Context()", "mg.Context(Client(LocalCUDACluster('0', **local)))"),
        (
            "ctypes.CDLL('libcuda.so.1').cuInit(0)",
            "mg.Context.local(CUDA_VISIBLE_DEVICES=[0], rmm_pool_size='256MiB')",
        ),
    ],
    ids=["own-cluster", "local"],
)
def test_cuda_at_a_scripts_top_level_leaves_a_worker_its_gpu(
    context_for, tmp_path, top_level, start
):
    # The script itself sees no GPU, so a worker that starts CUDA too early sees none either.
    text = f"""
        import ctypes
        import mgdense as mg
        {top_level}

        if __name__ == "__main__":
            from dask_cuda import LocalCUDACluster
            from distributed import Client
            local = {{"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}
            with {start} as ctx:
                print(ctx.device, ctx.workers()[0].uuid, float(ctx.ones(1 << 20).persist().sum()))
    """
    uuid = context_for("cuda").workers()[0].uuid
    assert output(tmp_path, text, CUDA_VISIBLE_DEVICES="") == ["cuda", uuid, "1048576.0"]


def test_a_missing_guard_is_named(tmp_path):
    done = run_script(tmp_path, "import mgdense as mg; mg.Context.local(1, device='cpu')")
    assert "__main__" in done.stderr.splitlines()[-1]


def test_another_cause_is_named_in_place_of_the_guard(tmp_path):
    (tmp_path / "broken.py").write_text(
        "def dask_setup(worker):\n    pass\nraise OSError('no licence server')\n"
    )
    with pytest.raises(mg.DeviceError, match="no licence server") as caught:
        mg.Context.local(1, device="cpu", preload=[str(tmp_path / "broken.py")])
    assert "__main__" not in str(caught.value)


def test_workers_may_be_threads_of_this_process(tmp_path):
    text = """
        import mgdense as mg
        with mg.Context.local(2, device="cpu", processes=False) as ctx:
            x = ctx.ones((400_000, 3), parts=4).persist()
            print(len(ctx.workers()), float(x.repartition("cols").persist().sum()))
    """
    assert output(tmp_path, text) == ["2", "1200000.0"]


@pytest.mark.gpu
@needs_ucx
@pytest.mark.parametrize("devices", ["mlx5_0:1", "eth0"])
def test_a_sites_choice_of_network_does_not_stop_a_local_cluster(tmp_path, devices):
    text = """
        import os
        import mgdense as mg
        if __name__ == "__main__":
            with mg.Context.local(2, rmm_pool_size="256MiB") as ctx:
                x = ctx.ones((400_000, 4)).persist().repartition("cols").persist()
                print(ctx.client.scheduler.address[:3], float(x.sum()))
            print(os.environ["UCX_NET_DEVICES"])
    """
    assert output(tmp_path, text, UCX_NET_DEVICES=devices) == ["ucx", "1600000.0", devices]


@pytest.mark.gpu
@pytest.mark.alone
@needs_ucx
def test_a_worker_killed_after_a_ucx_transfer_comes_back():
    # The default pools leave no room for a successor while a peer has the old pool mapped.
    with mg.Context.local(max(2, len(mg.gpus().names)), device="cuda") as ctx:
        pids = set(ctx.client.run(os.getpid).values())
        x = ctx.random((1 << 20, 16), seed=0).persist()
        before = x.repartition("cols").persist().sum(axis=0).compute()
        os.kill(victim := min(pids), signal.SIGKILL)
        assert eventually(
            lambda: victim not in [x.pid for x in ctx.client.cluster.workers.values()]
        )
        check(x.repartition("cols").persist().sum(axis=0), before, exact=True)
        ctx.client.wait_for_workers(len(pids), 90)
        assert len(set(ctx.client.run(os.getpid).values()) - pids) == 1
        check(x.repartition("cols").persist().sum(axis=0), before, exact=True)


@pytest.mark.gpu
def test_a_context_keeps_to_its_gpu_whichever_is_current():
    """With one GPU, this shows only that a thread with no CUDA state of its own can use it."""
    import cupy

    a, last = sample((300, 700)), cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        stream, given = cupy.cuda.Stream(non_blocking=True), cupy.asarray(a)

    def elsewhere():
        with mg.Context(stream=stream) as ctx:
            x = ctx.asarray(given) + 1
            exported = x.to_cupy(), cupy.from_dlpack(x), x.to_dask().blocks[0].compute()
            assert x.__dlpack_device__() == (2, last) and cupy.cuda.runtime.getDevice() == 0
            return exported

    with ThreadPoolExecutor(1) as thread:
        for array in thread.submit(elsewhere).result():
            assert array.device.id == last
            np.testing.assert_array_equal(array.get(), a + 1)
