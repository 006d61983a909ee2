"""The start scripts, run with CPU workers on loopback, and the Kubernetes manifests."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import yaml
from distributed.core import rpc

from mgdense.cli.arguments import parser

ROOT = Path(__file__).parents[2]
HOSTS = ROOT / "deploy/hosts"
PROGRAMS = ("dask", "python3", "mgdense")


def script(name, *args, env=None):
    command = [HOSTS / name, *map(str, args)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@contextmanager
def running(name, *args, env):
    process = psutil.Popen([HOSTS / name, *map(str, args)], env=env, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def environment(folder, certs, **programs):
    """For the scripts, with each of `programs` on PATH as the given shell command."""
    for name, command in programs.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("MGDENSE_")},
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "TMPDIR": str(folder),
        "MGDENSE_CERTS": str(certs),
    }


def new_certificates(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    made = script("certificates", folder)
    assert made.returncode == 0, made.stderr
    return folder


def identity(address, authority, member):
    context = ssl.create_default_context(cafile=authority / "ca.pem")
    context.check_hostname = False
    if member:
        context.load_cert_chain(member / "cert.pem", member / "key.pem")

    async def ask():
        patience = 10 if member == authority else 0.3  # Dask retries a refusal until then
        async with rpc(address, connection_args={"ssl_context": context}, timeout=patience) as peer:
            return await peer.identity()

    return asyncio.run(ask())


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    return new_certificates(tmp_path_factory.mktemp("tls") / "with space")


@pytest.fixture(scope="module")
def hosts(certs, tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("hosts"), shlex.quote(sys.executable)
    env = environment(folder, certs, dask=f"{python} -m dask", mgdense=f"{python} -m mgdense")
    env["MGDENSE_DEVICE"] = "cpu"
    file = folder / "scheduler.json"
    common = ("--host", "127.0.0.1", "--scheduler-file", file)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running("scheduler", *common, "--port", 0, env=env)),
            stack.enter_context(running("worker", *common, "--nworkers", 2, env=env)),
        ]
        deadline, workers = time.monotonic() + 120, {}
        while len(workers) < 2:
            assert time.monotonic() < deadline and all(p.poll() is None for p in processes)
            time.sleep(0.2)
            with suppress(FileNotFoundError, json.JSONDecodeError):
                address = json.loads(file.read_text())["address"]
                workers = identity(address, certs, certs)["workers"]
        addresses = [address, *workers, *(worker["nanny"] for worker in workers.values())]
        yield SimpleNamespace(env=env, file=file, addresses=addresses, processes=processes)


def test_a_client_with_the_certificate_gets_the_right_answer(hosts, tmp_path):
    a = np.random.default_rng(0).normal(size=(500, 7))
    a[3, 1] = np.nan
    np.save(tmp_path / "X.npy", a)
    options = ("--json", "--scheduler-file", hosts.file, "--device", "cpu")
    done = script("client", "summarize", tmp_path / "X.npy", *options, env=hosts.env)
    assert done.returncode == 0, done.stderr
    found, kept = json.loads(done.stdout), np.delete(a, 3, axis=0)
    assert found["rows_kept"] == 499 and "2 workers" in found["ran_on"]
    np.testing.assert_allclose(found["std"], kept.std(axis=0), rtol=1e-12)
    np.testing.assert_allclose(found["gram_trace"], (kept**2).sum(), rtol=1e-12)


def test_every_port_refuses_a_client_without_the_certificate(hosts, certs, tmp_path):
    other = new_certificates(tmp_path / "other")
    for address in hosts.addresses:
        assert identity(address, certs, certs)["type"] in {"Scheduler", "Worker", "Nanny"}
        for member in (None, other):
            with pytest.raises(OSError):
                identity(address, certs, member)
        with pytest.raises(OSError):
            identity(address.replace("tls://", "tcp://"), certs, None)


def test_nothing_listens_beyond_loopback(hosts):
    family = [p for top in hosts.processes for p in (top, *top.children(recursive=True))]
    bound = {c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"}
    # Dask's HTTP servers ignore --host, so they would show here as 0.0.0.0.
    assert {address.ip for address in bound} == {"127.0.0.1"}
    comms = {f"tls://{ip}:{port}" for ip, port in bound} & set(hosts.addresses)
    # The rest is HTTP, the scheduler's and each worker's, and lines once a client has called.
    assert len(comms) == 5 and len(bound) in (8, 10)


def test_keys_are_private_and_never_replaced(certs):
    before = {file.name: file.read_bytes() for file in certs.iterdir()}
    assert set(before) == {"ca.pem", "cert.pem", "key.pem"}
    assert all(path.stat().st_mode & 0o077 == 0 for path in (certs, *certs.iterdir()))
    assert script("certificates", certs).returncode == 2
    assert {file.name: file.read_bytes() for file in certs.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "variable", "value"),
    [
        *((name, "MGDENSE_CERTS", "") for name in ("scheduler", "worker", "client")),
        ("scheduler", "MGDENSE_PROTOCOL", "tcp"),
        ("worker", "MGDENSE_DEVICE", "gpu"),
        ("worker", "MGDENSE_POOL_PERCENT", "0.5"),
    ],
)
def test_a_wrong_setting_starts_nothing(certs, tmp_path, name, variable, value):
    env = environment(tmp_path, certs, **dict.fromkeys(PROGRAMS, "echo started"))
    done = script(name, env={**env, variable: value})
    assert (done.returncode, done.stdout) == (2, "") and variable in done.stderr


def cuda_worker_arguments(folder, certs, percent):
    env = {**environment(folder, certs, python3="echo"), "MGDENSE_POOL_PERCENT": str(percent)}
    words = script("worker", "tls://127.0.0.1:8786", env=env).stdout.split()
    assert words[:2] == ["-m", "mgdense.runtime.cuda_workers"]
    return words[2:]


@pytest.mark.parametrize("percent", [5, 85])
def test_a_gpu_worker_spills_from_70_percent_of_its_pool(certs, tmp_path, percent):
    words = cuda_worker_arguments(tmp_path, certs, percent)
    pool, limit = (words[words.index(o) + 1] for o in ("--rmm-pool-size", "--device-memory-limit"))
    assert (float(pool), float(limit)) == pytest.approx((percent / 100, 0.7 * percent / 100))


def test_dask_cuda_knows_the_gpu_workers_options(certs, tmp_path):
    command = pytest.importorskip("dask_cuda.cli").worker
    parsed = command.make_context("worker", cuda_worker_arguments(tmp_path, certs, 85)).params
    assert (parsed["scheduler"], parsed["preload_argv"]) == ("tls://127.0.0.1:8786", ())
    assert list(parsed["rmm_allocator_external_lib_list"]) == ["cupy"]


@pytest.fixture(params=["cluster", "job"])
def manifest(request):
    return yaml.safe_load((ROOT / f"deploy/kubernetes/{request.param}.yaml").read_text())


def test_a_manifest_wires_its_pods_together_over_tls(manifest):
    name, spec = manifest["metadata"]["name"], manifest["spec"]
    cluster = spec["cluster"]["spec"] if "cluster" in spec else spec
    pods = {"scheduler": cluster["scheduler"]["spec"], "worker": cluster["worker"]["spec"]}
    service = cluster["scheduler"]["service"]
    assert service["type"] == "ClusterIP" and service["selector"]["dask.org/cluster-name"] == name
    (port,) = service["ports"]
    address = f"tls://{name}-scheduler:{port['port']}"
    variables = pods["worker"]["containers"][0]["env"]
    assert {"name": "DASK_SCHEDULER_ADDRESS", "value": address} in variables
    if "job" in spec:
        pods["client"] = job = spec["job"]["spec"]
        args = parser().parse_args(job["containers"][0]["args"])
        assert (args.scheduler, args.wait_for_workers) == (address, cluster["worker"]["replicas"])
        assert f"/{name}-scheduler/{port['port']}" in job["initContainers"][0]["args"][0]
    image = (ROOT / "deploy/kubernetes/Dockerfile").read_text()
    assert "COPY deploy/hosts /opt/mgdense\n" in image
    for role, pod in pods.items():
        (container,) = pod["containers"]
        assert container["command"] == [f"/opt/mgdense/{role}"]
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert set(mounts) == {volume["name"] for volume in pod["volumes"]}
        assert f"MGDENSE_CERTS={mounts['tls']} " in image


def closed(schema):
    """Makes unknown fields errors, as kubectl does."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def test_a_manifest_fits_the_operators_schema(manifest):
    try:
        files = metadata.files("dask-kubernetes")
    except metadata.PackageNotFoundError:
        pytest.skip("needs the schemas: pip install --no-deps dask-kubernetes")
    jsonschema = pytest.importorskip("jsonschema")
    (file,) = (f for f in files if f.match(f"crds/{manifest['kind'].lower()}.yaml"))
    crd = yaml.safe_load(file.read_text())["spec"]
    versions = {f"{crd['group']}/{version['name']}": version for version in crd["versions"]}
    schema = versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    validator = jsonschema.Draft4Validator(closed(schema))
    validator.validate(manifest["spec"])
    assert not validator.is_valid(
        json.loads(json.dumps(manifest["spec"]).replace("readOnly", "readonly"))
    )
