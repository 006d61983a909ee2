"""What `ctx.schema` and `mg.output_format` say of a file, and the data in its errors."""

import os

import h5py
import numpy as np
import pandas as pd
import pytest

import mgdense as mg

FRAME = pd.DataFrame({"x": np.float32([1.5, 2]), "kind": ["a", "b"]}, pd.Index([7, 3], name="id"))


@pytest.mark.parametrize(
    ("suffix", "name", "dtype"),
    [
        ("npy", "npy", "int32"),
        ("h5", "hdf5", "int32"),
        ("zarr", "zarr", "int32"),
        ("parquet", "parquet", "int32"),
        ("csv", "text", "float64"),
    ],
)
def test_each_format_gives_its_columns(cpu, tmp_path, suffix, name, dtype):
    if suffix == "zarr":
        pytest.importorskip("zarr")
    found = mg.output_format(path := tmp_path / f"x.{suffix}")
    assert (found.name, found.is_table) == (name, suffix in ("parquet", "csv"))
    assert not os.listdir(tmp_path)
    mg.write(cpu.ones((3, 2), dtype="int32").with_columns(["a", "b"]), path)
    schema = cpu.schema(path)
    assert schema.columns == (("0", "1") if suffix == "npy" else ("a", "b"))
    assert (schema.format, schema.types, schema.is_named) == (name, (dtype,) * 2, suffix != "npy")
    assert schema.index == schema.attributes == ()


def test_a_folder_has_its_keys_and_then_its_index(ctx, tmp_path):
    for year in (2020, 2021):
        (folder := tmp_path / f"year={year}").mkdir()
        FRAME.to_parquet(folder / "part-0.parquet")
    schema = ctx.schema(tmp_path)
    assert (schema.columns, schema.index) == (("x", "kind", "year", "id"), ("id",))
    assert schema.types == ("float32", "text", "text", "int64")
    assert schema.select(exclude="kind") == [0, 2] and schema.select(["id", -1]) == [3, 2]


@pytest.mark.parametrize("parts", [1, 2])
def test_the_row_names_of_r_are_an_index(ctx, tmp_path, parts):
    for number in range(parts):
        (tmp_path / f"{number}.csv").write_text('"","a","b"\n"Fiat",1,"x"\n"Audi",2,"y"\n')
    schema = ctx.schema(tmp_path if parts > 1 else tmp_path / "0.csv")
    assert (schema.columns, schema.index) == (("0", "a", "b"), ("0",))
    assert schema.types == ("text", "float64", "text") and schema.select() == [1, 2]


def test_hdf5_gives_its_fields_and_the_attributes_that_reading_loses(cpu, tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["table"] = np.zeros(2, [("n", "i2"), ("tag", "S3")])
        file["scaled"] = np.ones((2, 1), "i2")
        file["scaled"].attrs.update(scale_factor=0.5, units="K")
    table, scaled = (cpu.schema(path, dataset=name) for name in ("table", "scaled"))
    assert (table.columns, table.types) == (("n", "tag"), ("int16", "text"))
    assert (scaled.types, scaled.attributes) == (("int16",), ("units",))
    assert cpu.schema(path, dataset="scaled", decode=False).attributes == ("scale_factor", "units")


def test_an_error_from_a_worker_keeps_its_code_and_remedies(ctx, tmp_path):
    (path := tmp_path / "x.csv").write_text("a,b\n" + "1.5,2\n" * 500 + "1,x\n")
    with pytest.raises(mg.InvalidDataError) as raised:
        ctx.read(path).compute()
    error = raised.value
    assert error.code == "not_numeric" and error.fault.endswith("'x' is not a number")
    assert error.remedies[-1].options["exclude"] == ["b"]
