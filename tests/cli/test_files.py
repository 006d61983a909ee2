"""`check`, `clean` and `convert`, and how a batch job ends."""

import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys
import termios
import time
from contextlib import suppress

import h5py
import numpy as np
import pandas as pd
import psutil
import pytest

import mgdense as mg
from mgdense.cli.main import main
from mgdense.runtime.embedded import Embedded
from tests.helpers import check, eventually, sample

DIRTY = (
    "Survey\r\nname;age;größe;ok\r\nAda;36;1,5;1\r\nBo;NA;2,5;0\r\nCy;50;3,25;0\r\nDi;20;1;1\r\n"
)
KEPT = np.array([[36, 1.5, 1], [50, 3.25, 0], [20, 1, 1]])
COMMAND = [sys.executable, "-m", "mgdense"]


@pytest.fixture
def call(tmp_path, monkeypatch, capsys, device):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dirty.csv").write_bytes(DIRTY.encode("utf-8-sig"))

    def call(line, status=0):
        assert main([*shlex.split(line), "--json", "--device", device]) == status
        out, err = capsys.readouterr()
        assert (err == "") == (status < 2)
        return json.loads(out) if status < 2 else err

    return call


@pytest.mark.parametrize("suffix", ["npy", "zarr", "parquet", "csv", "tsv", "h5"])
def test_every_command_on_every_format(call, cpu, suffix):
    if suffix == "zarr":
        pytest.importorskip("zarr")
    x, names = f"x.{suffix}", ["0", "1", "2"] if suffix == "npy" else ["age", "größe", "ok"]
    assert "--exclude 'name'" in call(f"convert dirty.csv {x}", 2)
    call(f"convert dirty.csv {x} --exclude name")
    found = call(f"check {x}", 1)
    assert (found["nan"], found["first_bad"], found["columns"]) == (1, [1, 0], names)
    assert call(f"summarize {x}")["mean"] == pytest.approx(KEPT.mean(axis=0))
    assert "--overwrite" in call(f"clean {x} {x}", 2)
    assert call(f"clean {x} {x} --overwrite")["rows_dropped"] == 1
    assert call(f"check {x}")["ok"]
    call(f"gemm {x} {x} gram.{suffix} --trans-a")
    check(cpu.read(f"gram.{suffix}"), KEPT.T @ KEPT)
    fit = call(f"fit linear {x} --target {names[2]} --columns {names[1]}")
    assert fit["columns"] == names[1:2]
    assert fit["coef"] == pytest.approx(np.polyfit(KEPT[:, 1], KEPT[:, 2], 1)[:1])
    assert call(f"pca {x} -k 1")["mean"] == pytest.approx(KEPT.mean(axis=0))


@pytest.fixture
def shrink_memory(monkeypatch, tune):
    """To 12,000 bytes, after which whatever stores more than that fails."""

    def hold(runtime, *block, **options):
        held = original(runtime, *block, **options)
        assert sum(x.block.nbytes for x in runtime._held.all()) < 12_000
        return held

    def shrink():
        tune(Embedded, worker_bytes=12_000, host_bytes=0, parsed_share=0)
        monkeypatch.setattr(Embedded, "hold", hold)

    original = Embedded.hold
    return shrink


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("summarize x.npy", ["nan", "first_bad", "rows_kept", "nrm1", "nrm2", "mean", "std"]),
        ("summarize y.npy", ["nrm_max", "gram_trace", "mean", "std", "gram_corner"]),
        ("pca x.npy -k 2 --drop-nonfinite", ["components", "rows_dropped"]),
        ("fit linear x.npy --target 3 --drop-nonfinite", ["coef", "score"]),
        ("fit logistic y.npy --target 0 --standardize", ["coef", "score"]),
    ],
)
def test_a_file_larger_than_memory_gives_the_same_report(call, shrink_memory, line, names):
    a = sample((400, 12)) + 100
    np.save("y.npy", np.c_[a[:, 0] + a[:, 1] > 200, a[:, 1:]])
    a[300, 2], a[128:160, 0] = np.inf, np.nan
    np.save("x.npy", a)
    whole = call(line)
    shrink_memory()
    found = call(line)
    for name in names:
        np.testing.assert_allclose(found[name], whole[name], rtol=1e-8, atol=1e-12)
    assert call("check x.npy", 1)["first_bad"] == [128, 0]


@pytest.mark.parametrize("suffix", ["npy", "parquet", "csv", "h5", "zarr"])
def test_clean_rewrites_a_file_larger_than_memory(call, cpu, shrink_memory, suffix):
    if suffix == "zarr":
        pytest.importorskip("zarr")
    a, name = sample((1000, 4)), f"x.{suffix}"
    a[700, 2], a[128:256, 0] = np.inf, np.nan
    mg.write(cpu.asarray(a).with_columns(list("abcd")), name)
    before = set(os.listdir())
    shrink_memory()
    assert call(f"clean {name} {name} --overwrite")["rows_dropped"] == 129
    assert set(os.listdir()) == before
    check(kept := cpu.read(name), a[np.isfinite(a).all(axis=1)], exact=True)
    assert kept.columns == (None if suffix == "npy" else tuple("abcd"))


def test_an_unknown_output_format_is_refused_before_the_input_is_read(call):
    assert "'.xlsx' is no known format" in call("clean dirty.csv out.xlsx", 2)


def test_progress_is_shown_on_a_terminal():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    line = [*COMMAND, "demo", "--rows", "9", "--json", "--device", "cpu"]
    assert json.loads(subprocess.check_output(line, stderr=theirs))["shape"] == [9, 256]
    assert b"validate" in os.read(ours, 1 << 16)


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_job_and_its_workers(tmp_path, number, status):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (30_000, 3000))
    line = [*COMMAND, "gemm", "x.npy", "x.npy", "out.npy", "--trans-b", "--workers", "2"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([*line, "--device", "cpu"], **options) as job:
        assert eventually(lambda: any(tmp_path.glob(".out*/*")))
        started = psutil.Process(job.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the workers too.
        (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
        assert job.wait(30) == status
        assert (said := job.stderr.read()).splitlines()[-1].startswith(b"mgdense: ")
        assert b"Traceback" not in said
    assert len(started) >= 2 and eventually(lambda: not any(map(running, started)))
    assert [file.name for file in tmp_path.iterdir()] == ["x.npy"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_that_arrives_in_a_finalizer_ends_the_job(monkeypatch, number, status):
    class Signalled:
        def __del__(self):
            signal.raise_signal(number)

    def slow():
        Signalled()
        time.sleep(10)

    monkeypatch.setattr(mg, "gpus", slow)
    hook, start = sys.unraisablehook, time.monotonic()
    assert main(["info", "--device", "cpu"]) == status
    assert time.monotonic() - start < 10 and sys.unraisablehook is hook


def test_a_scheduler_that_never_answers_and_too_few_workers(context_for, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address, start = f"tcp://127.0.0.1:{silent.getsockname()[1]}", time.monotonic()
        assert main(["info", "--scheduler", address, "--timeout", "1"]) == 3
    assert "cannot reach" in capsys.readouterr().err and time.monotonic() - start < 30
    line = ["info", "--scheduler", context_for("cpu-cluster").client.scheduler.address]
    assert main([*line, "--wait-for-workers", "2", "--device", "cpu"]) == 0
    assert main([*line, "--wait-for-workers", "3", "--timeout", "0.5"]) == 3
    assert "2 of 3 workers" in capsys.readouterr().err


def test_two_inputs_from_one_file(call):
    with h5py.File("two.h5", "w") as file:
        file["X"], file["y"] = KEPT[:, :2], KEPT[:, :2] @ [2, 3]
    line = ["fit", "linear", "two.h5", "--dataset", "X", "--target", "two.h5", "--out", "model"]
    assert "--target-options" in call(" ".join(line), 2)
    call(" ".join([*line, "--target-options=--dataset=y"]))
    assert np.load("model/coef.npy") == pytest.approx([2, 3])


def test_following_the_advice_on_a_pandas_index_keeps_every_column(call):
    pd.DataFrame(KEPT).to_csv("x.csv")
    advice = re.search(r"(--exclude .*?),", call("summarize x.csv", 2))[1]
    assert call(f"summarize x.csv {advice}")["mean"] == pytest.approx(KEPT.mean(axis=0))
    assert call("summarize x.csv --columns 0,1,2")["shape"] == [3, 3]


@pytest.mark.parametrize("suffix", ["npy", "csv"])
@pytest.mark.parametrize(("width", "kept"), [(3, ["1", "2"]), (4, ["2", "3"])])
def test_columns_left_out_from_both_ends(call, cpu, suffix, width, kept):
    mg.write(cpu.ones((2, width)), path := f"x.{suffix}")
    assert call(f"check {path} --exclude 0,-3")["columns"] == kept
    assert "no column of" in call(f"summarize {path} --exclude 0,1,2,-1", 2)
