"""A copy drops an index only if asked, and keeps Parquet's nulls and decimals."""

from decimal import Decimal
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgdense as mg
from tests.cli import test_predict as fixtures

folder, run = fixtures.folder, fixtures.run

FRAME = pd.DataFrame({"a": [1.5, 2.5], "b": [3.0, 4]}, pd.Index([7, 3], name="customer"))


@pytest.mark.parametrize("command", ["clean", "convert", "dedup --radius 0"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--exclude customer", FRAME.reset_index(drop=True)),
        ("--columns a --exclude customer", FRAME.reset_index(drop=True)[["a"]]),
        ("--columns a", FRAME[["a"]]),
        ("--columns customer,a", FRAME[["a"]].reset_index()),
        ("--keep customer", FRAME.reset_index()),
    ],
    ids=range(5),
)
def test_an_index_is_erased_only_if_it_is_excluded(run, command, flags, expected):
    FRAME.to_parquet("f.parquet")
    run(f"{command} f.parquet f.parquet --overwrite {flags}")
    pd.testing.assert_frame_equal(pd.read_parquet("f.parquet"), expected)


def test_an_earlier_output_with_an_index_is_replaced(run, cpu):
    FRAME.to_parquet("out.parquet")
    np.save("x.npy", [[5.0]])
    assert run("convert x.npy out.parquet --overwrite")["shape"] == [1, 1]
    FRAME.to_parquet("out.parquet")
    with pytest.raises(mg.InvalidDataError, match="drop_index=True"):
        mg.write(cpu.read("out.parquet"), "out.parquet", overwrite=True)
    mg.write(cpu.read("out.parquet"), "out.parquet", overwrite=True, drop_index=True)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), FRAME.reset_index(drop=True))


def test_a_null_stays_a_null_and_nan_stays_nan(run):
    pq.write_table(pa.table({"a": [1.0, None, np.nan], "b": [1.0, 2, 3]}), "f.parquet")
    run("convert f.parquet f.parquet --overwrite")
    assert str(pq.read_table("f.parquet")["a"].to_pylist()) == "[1.0, None, nan]"


def test_a_vector_with_nan_stays_a_vector(run, cpu):
    mg.write(cpu.asarray([1.0, np.nan]), "v.parquet")
    run("convert v.parquet w.parquet")
    assert cpu.read("w.parquet").shape == (2,)


@pytest.mark.parametrize("command", ["convert", "clean"])
def test_a_decimal_goes_to_text_with_all_its_digits(run, command):
    pq.write_table(pa.table({"p": [Decimal("0.12345678901234567891")], "n": [2]}), "f.parquet")
    run(f"{command} f.parquet f.csv")
    assert Path("f.csv").read_text() == '"p","n"\n0.12345678901234567891,2\n'


@pytest.mark.parametrize(("head", "name"), [("v,zip\n", "zip"), ("", "1")])
def test_leading_zeros_are_erased_only_if_asked(run, head, name):
    Path("z.csv").write_text(text := head + "0.5,90210\n" * 500 + "0,00501\n")
    assert f"--keep '{name}'" in run("clean z.csv z.csv --overwrite", 2)
    assert Path("z.csv").read_text() == text
    run(f"clean z.csv z.csv --overwrite --keep {name}")
    assert Path("z.csv").read_text().endswith('"00501",0\n')
    Path("z.csv").write_text(text)
    run("clean z.csv z.csv --overwrite --dtype float64")
    assert Path("z.csv").read_text().endswith("0,501\n")


@pytest.mark.parametrize("text", ["a,a\n1,2\n", "1,2\n0,0.05\n", "a\n5\n", "a,b\n"])
def test_other_text_is_replaced(run, text):
    Path("z.csv").write_text(text)
    run("clean z.csv z.csv --overwrite")
    assert Path("z.csv").read_text().replace('"', "") == text


@pytest.mark.parametrize("path", ["x.h5", "x.zarr"])
def test_an_arrays_attributes_are_not_erased(run, cpu, path):
    def save(**attributes):
        mg.write(cpu.asarray([[2, 4]]).with_columns(["a", "b"]), path, overwrite=True)
        if path == "x.zarr":
            zarr.open(path).attrs.update(attributes)
        else:
            with h5py.File(path, "a") as file:
                file["data"].attrs.update(attributes)

    zarr = pytest.importorskip("zarr")
    save(units="K")
    assert "['units']" in run(f"clean {path} {path} --overwrite", 2)
    save(scale_factor=0.5)
    assert "['scale_factor']" in run(f"convert {path} {path} --overwrite --no-decode", 2)
    run(f"convert {path} {path} --overwrite")
    assert cpu.read(path).compute().tolist() == [[1, 2]]
