"""A copy drops an index only if asked, and keeps Parquet's nulls and decimals."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgdense as mg
from tests import test_cli_predict as fixtures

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
