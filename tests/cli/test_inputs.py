"""Inputs that are not one plain file, and the options that say how to read them."""

import gzip
import json
import os
import shlex
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from mgdense.cli.main import main
from tests.helpers import sample

X = sample((12, 2)).round(3)
Y = X @ [2, 3]


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        found = main([*shlex.split(line), "--json", "--device", "cpu"])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else json.loads(out)

    return call


def stored(kind, name, values):
    """Saves the values, and gives the path and the options that read them."""
    frame = pd.DataFrame(values).add_prefix(name)
    if kind in ("folder", "glob"):
        os.mkdir(name)
        for number in range(2):
            frame[6 * number : 6 * number + 6].to_csv(f"{name}/part-{number}.csv", index=False)
        return (name if kind == "folder" else f"{name}/part-*.csv"), ""
    if kind == "gz":
        Path(f"{name}.csv.gz").write_bytes(gzip.compress(frame.to_csv(index=False).encode()))
        return f"{name}.csv.gz", ""
    if kind == "bare":
        frame.to_csv(name, index=False)
        return name, "--format csv"
    if kind == "npz":
        np.savez(name, values=values, other=[1])
        return f"{name}.npz", "--dataset values"
    if kind == "zarr":
        pytest.importorskip("zarr").open_group("group.zarr").create_array(name, data=values)
        return f"group.zarr/{name}", ""
    with h5py.File(f"{name}.{kind}", "w") as file:
        file["values"] = values.T if kind == "mat" else values
        if kind == "mat":
            file["values"].attrs["MATLAB_class"] = np.bytes_("double")
    return f"{name}.{kind}", ""


@pytest.mark.parametrize("kind", ["folder", "glob", "gz", "bare", "npz", "zarr", "nc", "mat"])
def test_each_kind_of_input_reaches_its_reader(call, kind):
    (x, options), (y, own) = stored(kind, "x", X), stored(kind, "y", Y[:, None])
    assert call(f"check {x} {options}")["shape"] == [12, 2]
    for command in ("summarize", "pca -k 1"):
        assert call(f"{command} {x} {options}")["mean"] == pytest.approx(X.mean(axis=0))
    for command in ("convert", "clean"):
        call(f"{command} {x} {command}.npy {options}")
        np.testing.assert_array_equal(np.load(f"{command}.npy"), X)
    call(f"gemm {x} {y} out.npy --trans-a {options} --b-options='{own}'")
    np.testing.assert_allclose(np.load("out.npy").ravel(), X.T @ Y)
    fit = call(f"fit linear {x} --target {y} {options} --target-options='{own}'")
    assert fit["coef"] == pytest.approx([2, 3])


def test_a_column_comes_before_a_folder_of_its_name(call):
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y}).to_csv("x.csv", index=False)
    stored("folder", "y", -Y)
    assert call("fit linear x.csv --target y")["coef"] == pytest.approx([2, 3])


def test_thousands_and_format_apply_to_labels_too(call):
    Path("x.dat").write_text("a;kind\n1.234,5;big\n2,5;small\n2.000,5;big\n4,5;small\n")
    options = "--format csv --thousands . --decimal ,"
    assert call(f"summarize x.dat --columns a {options}")["mean"] == [810.5]
    fit = call(f"fit logistic x.dat --target kind {options}")
    assert (fit["classes"], fit["score"]) == (["big", "small"], 1)
    assert "--format" in call("check x.dat", 2)


def test_no_decode_gives_the_stored_values(call):
    with h5py.File("x.h5", "w") as file:
        file["t"] = np.array([[29]], np.int16)
        file["t"].attrs.update(scale_factor=0.25, add_offset=273.0)
    assert call("summarize x.h5")["mean"] == [280.25]
    assert call("summarize x.h5 --no-decode")["mean"] == [29]


@pytest.mark.parametrize("path", ["none-*.csv", "group.zarr/none", "x.npy/none"])
def test_an_input_that_is_not_there_is_named(call, path):
    stored("zarr", "x", X)
    np.save("x.npy", X)
    assert path in call(f"check {path}", 2)


def test_a_pattern_that_the_shell_expanded_is_explained(call, capsys):
    stored("glob", "x", X)
    with pytest.raises(SystemExit):
        call("check x/part-0.csv x/part-1.csv")
    assert "pattern in quotes" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["out.npz", "out.mat", "out.xlsx"])
def test_a_format_that_cannot_be_written_is_refused_before_the_input_is_read(call, out):
    Path("x.npy").write_text("damaged")
    assert call(f"convert x.npy {out}", 2).startswith(f"mgdense: {out}: the suffix")
    assert os.listdir() == ["x.npy"]
