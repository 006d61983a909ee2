"""Columns of any type, carried from a file to an output."""

import csv
import datetime
import decimal
import gzip
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgdense as mg

N = 40
TEXTS = ["007", "", None, "a,b", 'say "hi"', "two\nlines", " é ", "NA", "=1+1", "-5", "'@x", "# 1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cycled(values, kind=None):
    return pa.array([values[n % len(values)] for n in range(N)], kind)


def every_type():
    return pa.table(
        {
            "big": pa.array(2**62 + np.arange(N)),
            "unsigned": cycled([2**64 - 1, None], pa.uint64()),
            "text": cycled(TEXTS),
            "day": cycled([datetime.date(2020, 2, 29), None]),
            "when": pa.array(10**18 + np.arange(N), pa.timestamp("ns", "UTC")),
            "price": cycled([decimal.Decimal("12345678901234567890.10")]),
            "real": cycled([np.nan, None, 0.1]),
            "kind": cycled(["b", "a", None]).dictionary_encode(),
            "nested": cycled([{"a": 1, "b": [2, 3]}, None]),
            "bytes": cycled([b"\xff\0"]),
            "uuid": cycled([uuid.UUID(int=7).bytes], pa.uuid()),
            "nothing": pa.nulls(N),
        }
    )


def same(found, expected):
    assert found.schema.types == expected.schema.types
    for name in expected.column_names:
        a, b = (x[name].cast("int64") if name == "when" else x[name] for x in (found, expected))
        assert repr(a.to_pylist()) == repr(b.to_pylist())


def test_every_type_follows_a_filter_and_a_gather(ctx):
    table = every_type().append_column("x", pa.array(np.arange(N) / 2))
    pq.write_table(table, "in.parquet", row_group_size=7)
    keys = ctx.read_keys("in.parquet", table.column_names[:-1])
    x = ctx.read("in.parquet", columns="x", parts=3)
    assert (len(keys), keys.columns) == (N, tuple(table.column_names[:-1]))
    order = np.array([29, 0, 0, -1, 11, 12, 3])
    mask = x % 2 != 0
    mg.write({"": keys[mask][ctx.asarray(order)], "x": x[mask][order]}, "out.parquet")
    same(pq.read_table("out.parquet"), table.take(np.flatnonzero(np.arange(N) % 4)[order]))


def test_text_survives_a_csv_and_runs_no_formula(ctx):
    names = ["text", "big", "day", "price", "kind", "uuid", "nothing"]
    pq.write_table(every_type(), "in.parquet")
    mg.write({"": ctx.read_keys("in.parquet", names), "x": ctx.arange(N, parts=3)}, "out.csv")
    with open("out.csv", newline="") as file:
        head, *rows = csv.reader(file)
    assert head == [*names, "x"]
    assert [row[0] for row in rows[7:11]] == ["NA", "'=1+1", "-5", "''@x"]
    price, key = "12345678901234567890.10", str(uuid.UUID(int=7))
    assert rows[0] == ["007", str(2**62), "2020-02-29", price, "b", key, "", "0"]
    keys = ctx.read_keys("out.csv", names)
    assert keys["text"].compute()["text"].equals(every_type()["text"])
    mg.write({"": keys, "x": ctx.arange(N)}, "again.csv")
    with open("again.csv", newline="") as file:
        assert [*csv.reader(file)] == [head, *rows]


@pytest.mark.parametrize("name", ["in.csv", "in.csv.gz"])
def test_keys_have_the_rows_that_read_gives(cpu, name, tune):
    tune(cpu, text_piece_bytes=64, first_key_rows=3, key_bytes=100)
    lines = "".join(f"c{n:03};{n},5;1\n" + "\n" * (n % 9 == 0) for n in range(N))
    text = f"Sales\nid;x;y\n{lines}Total;800,0;40\n".encode()
    Path(name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    x, order = cpu.read(name, columns="x"), cpu.permutation(N, seed=1)
    mg.write({"who": cpu.read_keys(name, 0)[order], "x": x[order]}, "out.parquet")
    found = pd.read_parquet("out.parquet")
    assert found["who"].tolist() == [f"c{int(n):03}" for n in found["x"]] and len(found) == N


def test_a_folder_gives_its_partition_keys_and_a_common_type(ctx):
    for year, code, kind in ((2020, "01", "int32"), (2021, "02", "int64")):
        Path(part := f"in/year={year}/code={code}").mkdir(parents=True)
        pq.write_table(pa.table({"id": pa.array([year, 1], kind)}), f"{part}/part-0.parquet")
    mg.write(ctx.read_keys("in", ["code", "id", "year"])[::-1], "out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {
        "code": ["02", "02", "01", "01"],
        "id": [1, 2021, 1, 2020],
        "year": [2021, 2021, 2020, 2020],
    }


def test_text_parts_are_matched_by_name(cpu):
    Path("in").mkdir()
    Path("in/part-0.csv").write_text("id,x\n01,1.5\n")
    Path("in/part-1.csv").write_text("x,id\n2.5,02\n")
    assert cpu.read_keys("in", "id").compute().to_pydict() == {"id": ["01", "02"]}


def test_an_index_that_pandas_only_noted_is_a_key(cpu):
    pd.DataFrame({"x": [1, 2, 3]}, pd.RangeIndex(10, 16, 2, name="id")).to_parquet("in.parquet")
    assert cpu.read_keys("in.parquet", "id")[1:].compute().to_pydict() == {"id": [12, 14]}


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_no_rows_and_empty_rows_are_written(cpu, out):
    keys, p = cpu.askeys({"id": ["a", None]}), cpu.asarray([0.5, np.nan])
    read = pd.read_csv if out.endswith("csv") else pd.read_parquet
    mg.write({"id": keys[p > 1], "p": p[p > 1]}, out)
    assert read(out).shape == (0, 2)
    for table in ({"id": keys}, {"p": p}, {"id": keys, "p": p}):
        mg.write(table, out, overwrite=True, nulls=True)
        assert read(out).isna().all(axis=1).tolist() == [False, True]
    assert np.isnan(cpu.read(out, columns="p").compute()).tolist() == [False, True]


def test_a_file_that_changed_is_refused(ctx):
    Path("in.csv").write_text("id,x\na,1\nb,2\n")
    keys = ctx.read_keys("in.csv", "id")
    Path("in.csv").write_text("id,x\nbb,2\na,1\n")
    with pytest.raises(mg.InvalidDataError, match="changed"):
        mg.write(keys, "out.csv")
    assert not Path("out.csv").exists()


def test_wrong_calls_say_what_to_do(cpu):
    pq.write_table(every_type(), "in.parquet")
    np.save("X.npy", np.eye(2))
    Path("mixed").mkdir()
    for n, value in enumerate([2**62 + 1, 0.5]):
        pq.write_table(pa.table({"id": [value]}), f"mixed/part-{n}.parquet")
    keys = cpu.read_keys("in.parquet", ["big", "nested"])
    for error, words, call in [
        (mg.InvalidDataError, "no column 'id'", lambda: cpu.read_keys("in.parquet", "id")),
        (mg.InvalidDataError, "names or numbers", lambda: cpu.read_keys("in.parquet", [])),
        (mg.InvalidDataError, "CSV and Parquet", lambda: cpu.read_keys("X.npy", 0)),
        (mg.InvalidDataError, "int64, double", lambda: cpu.read_keys("mixed", "id")),
        (mg.InvalidDataError, "a dict", lambda: cpu.askeys(["a"])),
        (mg.InvalidDataError, "'nested'.*write Parquet", lambda: mg.write(keys, "out.csv")),
        (mg.InvalidDataError, "only Parquet", lambda: mg.write(keys, "out.npy")),
        (mg.ShapeError, "equally", lambda: mg.write({"k": keys, "x": cpu.ones(3)}, "out.parquet")),
        (mg.ShapeError, "2 columns", lambda: keys.with_columns(["a"])),
        (KeyError, "no column 'id'", lambda: keys["id"]),
        (IndexError, "a list for one row", lambda: keys[3]),
        (IndexError, "40", lambda: keys[np.array([N])]),
        (IndexError, "one entry for each row", lambda: keys[cpu.ones(3) > 0]),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(3, dtype="u8") + 2**63,
        pd.Series([2**60 + 1, None, 2**60 + 2], dtype="Int64"),
        np.array(["007", "a", "b"]),
        [2**60 + 1, 2**60 + 2, 5],
    ],
    ids=["uint64", "nullable", "text", "list"],
)
def test_a_column_from_the_host_never_passes_through_a_float(cpu, tmp_path, ids):
    mg.write({"id": ids, "x": cpu.ones(3, parts=2)}, path := tmp_path / "t.parquet")
    assert pq.read_table(path)["id"].to_pylist() == pa.array(ids).to_pylist()
