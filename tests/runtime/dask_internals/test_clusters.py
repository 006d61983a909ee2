"""What `dask_internals.clusters` and `early_environment` assume, and the uses of a nanny."""

import asyncio
import os
import time
from functools import partial

import dask
import pytest
from distributed import Client, LocalCluster, Status
from distributed.diagnostics import nvml

from mgdense.runtime.dask_internals import clients, clusters, workers
from mgdense.runtime.dask_internals.early_environment import with_early_environment
from mgdense.runtime.dask_internals.scheduler_state import SchedulerView
from tests.helpers import eventually
from tests.runtime.client.test_direct import small_cluster
from tests.runtime.launch.hosts import SLICES, describe


@pytest.fixture(scope="module")
def nannied():
    """The client of a cluster with one worker in a process of its own."""
    nanny = with_early_environment(None)["cls"]
    with (
        small_cluster(1, processes=True, worker_class=nanny, env={"EARLY": "yes"}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_nanny_spawns_its_worker_in_instantiate(nannied):
    def initial_environment():
        with open("/proc/self/environ") as file:
            return file.read().split("\0")

    (variables,) = nannied.run(initial_environment).values()
    assert "EARLY=yes" in variables and "EARLY" not in os.environ


def test_the_scheduler_can_run_a_function_on_a_nanny_and_have_it_restart_its_worker(nannied):
    view = SchedulerView(nannied.cluster.scheduler)
    ((address, nanny, _),) = view.heartbeats()
    assert nannied.run(lambda dask_worker: workers.has_nanny(dask_worker)) == {address: True}
    pid = partial(nannied.sync, view.run_on_nanny, nanny, lambda dask_worker: dask_worker.pid)
    assert nannied.run(os.getpid) == {address: (first := pid())}
    nannied.sync(view.restart_worker, nanny, "test")
    assert pid() != first


def test_a_nanny_logs_the_memory_of_a_worker_that_it_kills_and_the_error_names_that_worker(nannied):
    def wait_for_death():
        time.sleep(60)

    (nanny,), scheduler = nannied.cluster.workers.values(), nannied.cluster.scheduler
    nannied.wait_for_workers(1, 60)
    address, scheduler.allowed_failures = nanny.worker_address, 0
    future = nannied.submit(wait_for_death)
    assert eventually(lambda: nannied.processing()[address])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nanny.memory_manager, "memory_terminate_fraction", 1e-6)
        record = partial(nannied.sync, clients.death_record, nannied, future.exception(30))
    assert record()[0] == address and eventually(lambda: record()[1])
    nannied.wait_for_workers(1, 60)


def test_a_restart_starts_a_new_session_of_the_client():
    with small_cluster(0) as cluster, Client(cluster, set_as_default=False) as client:
        first = clients.session(client)
        client.restart()
        assert eventually(lambda: clients.session(client) != first)


@pytest.mark.parametrize("is_corrected", [False, True])
def test_a_local_cluster_closes_a_worker_that_is_away_unless_corrected(is_corrected):
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": 0}),
        small_cluster(1) as cluster,
    ):
        if is_corrected:
            clusters.keep_restarting_workers(cluster)
        assert eventually(lambda: cluster.scheduler_info["workers"])
        cluster.sync(cluster.workers[0].close)
        assert eventually(lambda: not cluster.scheduler_info["workers"])
        cluster.sync(asyncio.sleep, 0.05)
        assert (0 in cluster.workers) == is_corrected


def test_the_error_for_a_worker_that_ends_as_it_starts_has_no_cause(tmp_path):
    (tmp_path / "leave.py").write_text("import os\nos._exit(1)\n")
    leaving = small_cluster(1, processes=True, preload=[str(tmp_path / "leave.py")])
    with pytest.raises(RuntimeError) as caught, leaving:
        pass
    error = caught.value
    while error.__cause__:
        error = error.__cause__
    assert clusters.is_silent_exit(error), repr(error)


def test_a_nanny_that_waits_for_its_workers_start_can_be_released(nannied):
    (nanny,) = nannied.cluster.workers.values()
    nanny.process.status = Status.starting
    nanny.process.running.clear()
    nannied.close()
    clusters.close(nannied.cluster, 0.01)
    assert nanny.status is Status.closed


def test_the_gpu_monitor_fails_on_a_gpu_in_mig_mode_and_can_be_stopped(monkeypatch):
    describe(monkeypatch, pynvml := pytest.importorskip("pynvml"), SLICES)
    with pytest.raises(pynvml.NVMLError):
        nvml.one_time()
    clusters.stop_gpu_monitor_if_refused()
    assert nvml.device_get_count() == 0


def test_a_local_cluster_divides_the_cores_and_memory_that_dask_finds():
    where = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, processes=False, **where) as cluster:
        assert workers.task_threads(cluster.workers[0]) == clusters.CPU_COUNT
        assert workers.memory_limit(cluster.workers[0]) == clusters.MEMORY_LIMIT
