"""Outputs that cannot be written, readers that leave, and names that are not plain."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from mgdense.cli.main import main
from tests.helpers import sample

COMMAND = [sys.executable, "-m", "mgdense"]
NAMES = ["bell\a\x1b[2J", "$x^{$ \\frac 5%", "a--b<&>-->", "\ufffe\x85", "温度", "W" * 300]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", a := sample((400, 40)))
    np.save("bad.npy", np.where(a > 3, np.nan, a))


@pytest.mark.parametrize(
    ("line", "both", "unbuffered", "status"),
    [
        ("--help", False, "", 0),
        ("summarize x.npy --json", False, "", 0),
        ("check bad.npy", False, "1", 1),
        ("check none.npy", True, "", 2),
    ],
)
def test_a_reader_that_leaves_changes_nothing(line, both, unbuffered, status):
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as pipe:
        done = subprocess.run(
            [*COMMAND, *line.split(), "--device", "cpu"],
            stdout=pipe,
            stderr=pipe if both else subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert (done.returncode, done.stderr or b"") == (status, b"")


def test_a_report_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "wb") as full:
        line = [*COMMAND, "check", "x.npy", "--json", "--device", "cpu"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 3
    assert done.stderr == b"mgdense: standard output: No space left on device\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["svg", "png", "PDF"])
def test_any_name_leaves_a_plot_and_the_terminal_whole(capsys, suffix):
    matplotlib = pytest.importorskip("matplotlib")
    pd.DataFrame(sample((20, 7)), columns=[*NAMES, "y"]).to_parquet("x.parquet")
    line = f"fit linear x.parquet --target y --plot p.{suffix} --device cpu"
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "none"}):
        assert main(line.split()) == 0
    out, err = capsys.readouterr()
    assert (err, out.replace("\n", "").isprintable()) == ("", True)
    if suffix == "svg":
        texts = set(ElementTree.parse("p.svg").getroot().itertext())
        assert {r"bell\x07\x1b[2J", r"\ufffe\x85", *NAMES[1:3], "温度"} <= texts
    else:
        with open(f"p.{suffix}", "rb") as file:
            assert file.read(4)[1:] == suffix.upper().encode()


@contextmanager
def files_of_at_most(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("line", "limit", "target"),
    [
        ("fit linear x.npy --target 0 --out model", 100, "model/model.pkl"),
        ("pca x.npy -k 30 --out model", 20_000, "model/pca.json"),
        ("pca x.npy -k 2 --plot p.svg", 1000, "p.svg"),
        ("summarize x.npy --out model", 1000, "model/gram.npy"),
        ("convert x.npy out.npy", 50, "out.npy"),
        ("convert x.npy out.csv", 1000, "out.csv"),
        ("clean bad.npy out.parquet", 4000, "out.parquet"),
    ],
)
def test_a_failed_write_names_its_target(capsys, monkeypatch, tmp_path, line, limit, target):
    pytest.importorskip("matplotlib.figure")  # which may write its cache of fonts
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with files_of_at_most(limit):
        status = main([*line.split(), "--device", "cpu"])
    error = capsys.readouterr().err
    assert (status, error.count("\n")) == (3, 1)
    assert f"{target}: File too large" in error and "partial" not in error
    assert {path.name for path in tmp_path.rglob("*")} <= {"x.npy", "bad.npy", "model"}


def test_a_folder_in_a_files_place_is_named(capsys):
    os.makedirs("model/model.pkl")
    line = "pca x.npy -k 1 --out model --overwrite --device cpu"
    assert main(line.split()) == 2
    assert capsys.readouterr().err == "mgdense: model/model.pkl: Is a directory\n"
