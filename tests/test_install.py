"""mgdense as pip installs it, run outside the checkout with this environment's dependencies."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster

import mgdense as mg
from mgdense.cli.main import main

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(*args):
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *args)


def first_on_path(folder):
    rest = [path for path in sys.path if Path(path).resolve() != ROOT.resolve()]
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *rest])}


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """pip's options for a build that needs no index, so that its failure is ours."""
    if not find_spec("pip"):
        pytest.skip("needs pip")
    folder = tmp_path_factory.mktemp("build-tools")
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    try:
        pip("download", "--retries=0", "--timeout=10", "--dest", folder, *tools)
    except AssertionError:
        pytest.skip(f"pip reaches no index that has {', '.join(tools)}")
    return "--no-deps", "--no-index", "--find-links", folder


@pytest.fixture(scope="module")
def wheel(offline, tmp_path_factory):
    # From a copy: setuptools writes into the source, and reuses what an earlier build left.
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "mgdense", source / "mgdense")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip("wheel", *offline, "--wheel-dir", out, source)
    (built,) = out.iterdir()
    return built


@pytest.fixture
def repository():
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a .git folder")
    return f"git+{ROOT.resolve().as_uri()}"


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "mgdense").rglob("*") if path.is_file())
    wanted = {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}
    assert {"mgdense/py.typed", "mgdense/backends/cuda/kernels/map.cu"} <= wanted
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_an_install_runs_outside_the_checkout(source, offline, request, tmp_path):
    target = tmp_path / "site"
    pip("install", *offline, "--no-compile", "--target", target, request.getfixturevalue(source))
    outside = {"cwd": tmp_path, "env": first_on_path(target)}
    found = run(sys.executable, "-c", "import mgdense; print(mgdense.__file__)", **outside)
    assert Path(found.strip()).is_relative_to(target)

    def report(*args):
        return json.loads(run(target / "bin/mgdense", *args, "--json", "--device=cpu", **outside))

    demo = report("demo", "--rows=2000", "--cols=8")
    assert demo["shape"] == [2000, 8] and 0 < demo["rows_kept"] <= 2000
    np.save(tmp_path / "X.npy", [[3.0, 0.0], [np.nan, 1.0], [0.0, 4.0]])
    summary = report("summarize", "X.npy")
    assert (summary["rows_kept"], summary["nrm2"], summary["mean"]) == (2, 5, [1.5, 2])
    shutil.copy(ROOT / "docs/examples/keyed_predictions.py", tmp_path)
    assert "First to call" in run(sys.executable, "keyed_predictions.py", **outside)


@pytest.mark.parametrize("version", [None, "0.0.1"])
def test_a_worker_without_this_mgdense_is_named(version, tmp_path, capsys):
    start = "from dask.__main__ import main; main()"
    if version:
        shutil.copytree(ROOT / "mgdense", tmp_path / "mgdense")
        (tmp_path / "mgdense/version.py").write_text(f"__version__ = {version!r}\n")
    else:  # this environment may have it installed
        start = f"import sys; sys.modules['mgdense'] = None; {start}"
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **loopback) as cluster:
        address = cluster.scheduler_address
        options = [f"--{name.replace('_', '-')}={value}" for name, value in loopback.items()]
        options += ["--no-nanny", f"--local-directory={tmp_path}"]
        command = [sys.executable, "-c", start, "worker", address, *options]
        with subprocess.Popen(command, cwd=tmp_path, env=first_on_path(tmp_path)) as worker:
            try:
                status = main(["demo", "--rows=100", "--device=cpu", "--scheduler", address])
                (name,) = cluster.scheduler.workers
            finally:
                worker.kill()
    has = f"mgdense {version}" if version else "no mgdense"
    assert status == 3
    assert f"{name} has {has} and the client has {mg.__version__}" in capsys.readouterr().err
