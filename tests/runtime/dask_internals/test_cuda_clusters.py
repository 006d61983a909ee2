"""What `dask_internals.cuda_clusters` assumes of dask-cuda. No worker is started."""

import asyncio
import sys

import pytest

from mgdense.runtime.launch.assignments import Assignment, Card
from tests.runtime.launch.hosts import GIB, MIXED, SLICES
from tests.runtime.launch.test_assignments import dask_cuda, equipment, host  # noqa: F401

cuda_clusters = pytest.importorskip("mgdense.runtime.dask_internals.cuda_clusters")
LOCAL = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
SIZES = {"rmm_pool_size": GIB, "rmm_maximum_pool_size": GIB, "device_memory_limit": GIB}


@pytest.fixture
def library(host, dask_cuda):  # noqa: F811
    host(MIXED)
    return dask_cuda


def test_a_cluster_prepares_a_worker_for_any_gpu_that_it_is_pointed_at(library):
    with library.LocalCUDACluster([0], env={"OWN": "1"}, **LOCAL, **SIZES) as cluster:
        options = cuda_clusters.new_worker_options(cluster, 2, True)
    assert options["env"] == {"OWN": "1"}
    assert equipment({"CUDA_VISIBLE_DEVICES": ""}, options)[1:] == ([2], 1, 1)


def test_a_workers_cores_and_pool_are_in_its_plugins_and_its_limit_is_in_its_store(library):
    with library.LocalCUDACluster([0], **LOCAL, **SIZES) as cluster:
        options = cluster.worker_spec[0]["options"]
    card = Card("GPU-3", 3, "any", None, None)
    cuda_clusters.set_sizes(options, Assignment(card, "", 4 * GIB, 4 * GIB, 2 * GIB))
    assert equipment(options["env"], options)[1:] == ([3], 4, 2)


def test_dask_cuda_asks_nvml_about_memory_through_one_function(library, host):  # noqa: F811
    host(SLICES)
    store_for = library.worker_common.worker_data_function(GIB, GIB)
    with pytest.raises(pytest.importorskip("pynvml").NVMLError):
        store_for(0)
    with cuda_clusters.answering_for_nvml({0: True}):
        assert store_for(0)[1]["device_memory_limit"] == GIB


def test_a_cuda_worker_has_settings_for_each_gpu_before_it_starts(library):
    async def settings():
        workers = library.CUDAWorker("tcp://127.0.0.1:1", **SIZES)
        await workers.close()
        return cuda_clusters.worker_settings(workers)

    assert [equipment(*x)[0] for x in asyncio.run(settings())] == ["0", "1", "2", "3"]


def test_the_worker_command_looks_up_its_class_when_it_runs(library, monkeypatch):
    def leave(scheduler, *args, **kwargs):
        raise SystemExit(scheduler)

    monkeypatch.setattr(library.cli, "CUDAWorker", library.cli.CUDAWorker)
    monkeypatch.setattr(sys, "argv", ["worker", "tcp://127.0.0.1:1"])
    with pytest.raises(SystemExit, match="tcp://"):
        cuda_clusters.run_worker_command(leave)
