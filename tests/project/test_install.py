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
import pandas as pd
import pytest
from distributed import LocalCluster

import mgdense as mg
from mgdense.cli.main import main
from tests.project.test_docs import SESSIONS

ROOT = Path(__file__).parents[2]
# One process for all the scripts, since imports take longer than their work.
RUN_EACH = """
import contextlib, io, json, runpy, sys

printed = []
for sys.argv in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(out := io.StringIO()):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as end:
            assert not end.code, sys.argv
    printed.append(out.getvalue())
print(json.dumps([sys.modules["mgdense"].__file__, printed]))
"""
JOB = [
    "clean raw.csv train.parquet --keep id",
    "fit logistic train.parquet --target churned --exclude id --standardize --out model",
    "predict model new.csv scores.csv --keep id",
]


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
    assert {"mgdense/py.typed", "mgdense/backends/cuda/elementwise/map.cu"} <= wanted
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_an_install_runs_outside_the_checkout(source, offline, request, tmp_path):
    target = tmp_path / "site"
    pip("install", *offline, "--no-compile", "--target", target, request.getfixturevalue(source))
    # The examples take a GPU if they see one, and test_docs runs them there.
    outside = {"cwd": tmp_path, "env": first_on_path(target) | {"CUDA_VISIBLE_DEVICES": ""}}
    command = str(target / "bin/mgdense")
    np.save(tmp_path / "X.npy", [[3.0, 0.0], [np.nan, 1.0], [0.0, 4.0]])
    summary = json.loads(run(command, "summarize", "X.npy", "--json", **outside))
    assert (summary["rows_kept"], summary["nrm2"], summary["mean"]) == (2, 5, [1.5, 2])

    raw = pd.DataFrame({"id": 2**60 + np.arange(40), "spend": np.r_[0:20, 80:100] + 0.5})
    raw["churned"] = (raw.spend < 50).astype(int)
    raw.loc[7, "spend"] = np.nan
    raw.to_csv(tmp_path / "raw.csv", index=False)
    raw[["spend", "id"]][::-1].to_csv(tmp_path / "new.csv", index=False)
    examples = sorted((ROOT / "docs/examples").glob("*.py"))
    scripts = [[str(shutil.copy(example, tmp_path))] for example in examples]
    scripts += [[command, *line.split(), "--json"] for line in ["demo --rows=2000 --cols=8", *JOB]]
    found, printed = json.loads(run(sys.executable, "-c", RUN_EACH, json.dumps(scripts), **outside))
    assert Path(found).is_relative_to(target)

    *shown, demo, _, _, _ = printed
    assert len(shown) >= 4 and shown == [SESSIONS[f"docs/examples/{x.name}"] for x in examples]
    assert json.loads(demo)["shape"] == [2000, 8]
    joined = raw.merge(pd.read_csv(tmp_path / "scores.csv"), on="id", validate="1:1")
    np.testing.assert_array_equal(joined.prediction, raw.churned.where(raw.spend.notna()))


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
