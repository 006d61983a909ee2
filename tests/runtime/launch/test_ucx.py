"""A local cluster on UCX admits no other host. Two network namespaces stand for the two hosts."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

HERE, ELSEWHERE = "10.9.9.1", "10.9.9.2"
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]
# UCX finds its devices in /sys, which shows a namespace's own only once it is mounted again.
TWO_HOSTS = f"""
set -e
mount -t sysfs sysfs /sys
unshare --net sleep 300 >&- 2>&- &
other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add near type veth peer name far netns $other
ip address add {HERE}/24 dev near; ip link set near up; ip link set lo up
nsenter -t $other -n sh -c 'ip address add {ELSEWHERE}/24 dev far; ip link set far up'
OTHER_HOST=$other "$@"
"""
CONNECT = f"""
import socket, sys
print([port for port in map(int, sys.argv[1:]) if not socket.socket().connect_ex(("{HERE}", port))])
"""
JOB = f"""
import json, os, subprocess, sys
import psutil
import mgdense as mg

def listening():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {{x.laddr.port for y in processes for x in y.net_connections() if x.status == "LISTEN"}}

def reached(ports):
    elsewhere = ["nsenter", "-t", os.environ["OTHER_HOST"], "-n", sys.executable, "-c", {CONNECT!r}]
    return json.loads(subprocess.check_output([*elsewhere, *map(str, ports)]))

if __name__ == "__main__":
    n_workers, options, starts_ucx_first = json.loads(sys.argv[1])
    if starts_ucx_first:
        from distributed_ucxx.ucxx import init_once
        init_once()
    before = listening()
    with mg.Context.local(n_workers, protocol="ucx", **options) as ctx:
        ctx.client.cluster.scale(n_workers + 1)
        ctx.client.wait_for_workers(n_workers + 1)
        total = float(ctx.ones((400_000, 4), parts=2).persist().repartition("cols").persist().sum())
        scheduler, ports = ctx.client.scheduler.address, listening() - before
        print(json.dumps([scheduler, total, sorted(ports), reached(ports)]))
"""


@pytest.fixture
def run_cluster(tmp_path):
    """Gives the scheduler's port, and those of the cluster's that the other host can connect to."""
    if not find_spec("distributed_ucxx"):
        pytest.skip("needs UCX")
    two_hosts = [*ISOLATED, "sh", "-c", TWO_HOSTS, "sh"]
    if not shutil.which("unshare") or subprocess.run([*two_hosts, "true"]).returncode:
        pytest.skip("cannot make network namespaces")
    (tmp_path / "job.py").write_text(JOB)

    def run(n_workers=1, starts_ucx_first=False, **options):
        arguments = json.dumps([n_workers, options, starts_ucx_first])
        job = [sys.executable, tmp_path / "job.py", arguments]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "UCX_LOG_FILE": "stderr"}
        done = subprocess.run([*two_hosts, *job], env=env, capture_output=True, timeout=240)
        assert done.returncode == 0, done.stderr.decode()
        scheduler, total, ports, reached = json.loads(done.stdout)
        port = int(scheduler.rpartition(":")[2])
        assert scheduler.startswith("ucx://") and total == 1_600_000 and port in ports
        return port, reached

    return run


def test_a_local_cluster_and_the_workers_that_it_adds_admit_no_other_host(run_cluster, device):
    # A GPU cluster can grow only if it has a GPU to spare, or its workers share them already.
    on_gpus = {"n_workers": 2, "rmm_pool_size": "256MiB", "CUDA_VISIBLE_DEVICES": "0"}
    assert run_cluster(device=device, **(on_gpus if device == "cuda" else {}))[1] == []


def test_nor_does_one_in_a_process_that_has_started_ucx_on_every_device(run_cluster):
    assert run_cluster(starts_ucx_first=True, device="cpu")[1] == []


def test_a_cluster_on_the_address_that_it_was_given_is_reached(run_cluster):
    port, reached = run_cluster(device="cpu", host=HERE)
    assert port in reached
