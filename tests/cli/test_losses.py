"""A command carries what it was not asked to drop or round, or says why it cannot."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io

from mgdense.cli.main import main
from mgdense.runtime.embedded import Embedded
from tests.cli import test_predict as fixtures
from tests.helpers import sample

anywhere, folder, run = fixtures.anywhere, fixtures.folder, fixtures.run

COPIES = {"clean": [0, 1, 3], "convert": [0, 1, 2, 3]}
VALUES = {"a": [1.5, 2.5, np.nan, 1.5], "b": [4.0, 5, 6, 4]}
INDEXES = {
    "named": pd.Index(["w", "x", "y", "z"], name="customer"),
    "numbers": pd.Index([7, 2**60 + 1, 5, 9]),
    "range": pd.RangeIndex(10, 14, name="day"),
    "dates": pd.date_range("2020", periods=4, tz="Europe/Paris"),
    "levels": pd.MultiIndex.from_product([["p", "q"], [1, 2]], names=["shop", None]),
}
TOTALS = "name,a,b\nx,1,20\ny,3,40\nz,8,30\n,,\nTotal,12,90\n"
TIMES = 1_750_000_000_000_000_000 + np.array([0, 40, 80, 40])


@pytest.mark.parametrize("command", COPIES)
@pytest.mark.parametrize("index", INDEXES)
def test_a_pandas_index_stays_the_index(run, cpu, command, index):
    (frame := pd.DataFrame(VALUES, INDEXES[index])).to_parquet("f.parquet")
    run(f"{command} f.parquet f.parquet --overwrite")
    expected = frame.iloc[COPIES[command]]
    pd.testing.assert_frame_equal(pd.read_parquet("f.parquet"), expected, check_freq=False)
    assert cpu.read("f.parquet").columns == ("a", "b")


def test_an_index_goes_to_text_and_is_refused_where_it_cannot_go(anywhere, cpu):
    pd.DataFrame(VALUES, INDEXES["named"]).to_parquet("f.parquet")
    anywhere("clean f.parquet g.csv")
    assert pd.read_csv("g.csv").customer.tolist() == ["w", "x", "z"]
    assert "--exclude 'customer'" in anywhere("clean f.parquet g.npy", 2)
    assert anywhere("clean f.parquet g.npy --exclude customer")["shape"] == [3, 2]
    pd.DataFrame(VALUES, INDEXES["numbers"]).to_parquet("f.parquet")
    anywhere("convert f.parquet h.csv")
    assert pd.read_csv("h.csv", index_col=0).index.tolist() == INDEXES["numbers"].tolist()
    assert cpu.read("h.csv").columns == ("a", "b")


def test_labels_that_only_count_the_rows_need_not_go_to_another_format(run):
    pd.DataFrame(VALUES, [0, 1, 0, 1]).to_parquet("f.parquet")
    Path("r.csv").write_text('"","a"\n"1",5\n"2",6\n')
    assert run("convert f.parquet f.npy")["shape"] == [4, 2]
    assert run("convert r.csv r.parquet")["shape"] == [2, 1]


@pytest.mark.parametrize("head", ['"","a","b"', '"a","b"'])
def test_the_row_names_of_r_are_carried(run, head):
    Path("r.csv").write_text(f'{head}\n"Fiat",1,2\n"Audi",1,2\n"Saab",3,4\n')
    assert "--exclude '0'" in run("convert r.csv r.npy", 2)
    run("dedup r.csv r.csv --radius 0 --overwrite")
    assert Path("r.csv").read_text() == '"","a","b"\n"Fiat",1,2\n"Saab",3,4\n'
    run("convert r.csv r.parquet")
    assert pd.read_parquet("r.parquet").index.tolist() == ["Fiat", "Saab"]


def test_an_index_is_carried_beside_a_column_with_no_name(run):
    pd.DataFrame({"0": VALUES["b"]}, INDEXES["named"]).to_parquet("t.parquet")
    run("convert t.parquet out.parquet")
    assert pd.read_parquet("out.parquet").index.tolist() == INDEXES["named"].tolist()


@pytest.mark.parametrize("command", ["convert", "clean", "dedup --radius 0"])
def test_an_unnamed_index_that_only_some_parts_store_can_be_excluded(run, command):
    Path("parts").mkdir()
    pd.DataFrame({"a": [1.0, 2], "b": [3, 4]}, [7, 3]).to_parquet("parts/0.parquet")
    pd.DataFrame({"a": [5.0], "b": [6]}).to_parquet("parts/1.parquet", index=False)
    run(f"{command} parts out.parquet --exclude __index_level_0__")
    assert pq.read_table("out.parquet").to_pydict() == {"a": [1, 2, 5], "b": [3, 4, 6]}


def test_a_copy_of_a_matlab_file_loads_it_once_to_open_it_and_once_to_read_it(run, monkeypatch):
    load, loaded = scipy.io.loadmat, []
    monkeypatch.setattr(scipy.io, "loadmat", lambda *a, **k: loaded.append(a) or load(*a, **k))
    for rows in (3, 4):  # a file that has changed is loaded again
        scipy.io.savemat("t.mat", {"A": (a := sample((rows, 2)))})
        run("convert t.mat out.npy --overwrite")
        assert np.array_equal(np.load("out.npy"), a)
    assert len(loaded) == 4


def typed_table():
    return pa.table(
        {
            "small": pa.array([1, 2, 3, 1], pa.uint8()),
            "list": pa.array([[1, 2], [3, 4], [5, 6], [1, 2]], pa.list_(pa.float32(), 2)),
            "count": pa.array([1, 2, None, 1]),
            "flag": [True, False, True, True],
            "price": [Decimal("0.12345678901234567891")] * 4,
            "real": pa.array([1, 2.5, None, 1], pa.float32()),
        }
    )


@pytest.mark.parametrize("command", COPIES)
@pytest.mark.parametrize("names", [None, ["list"], ["small", "real"]])
def test_parquet_columns_keep_their_names_and_types(run, command, names):
    table = typed_table().select(names or range(6))
    pq.write_table(table, "f.parquet", row_group_size=3)
    run(f"{command} f.parquet f.parquet --overwrite")
    rows = COPIES["convert" if names == ["list"] else command]
    assert pq.read_table("f.parquet").equals(table.take(rows))


def test_only_a_column_with_gaps_is_changed_by_imputing(anywhere):
    pq.write_table(table := typed_table(), "f.parquet")
    anywhere("clean f.parquet g.parquet --impute median")
    expected = table.set_column(2, "count", [[1.0, 2, 1, 1]])
    expected = expected.set_column(5, "real", pa.array([1, 2.5, 1, 1], pa.float32()))
    assert pq.read_table("g.parquet").cast(expected.schema).equals(expected)
    assert pq.read_table("g.parquet").schema.types == expected.schema.types
    pq.write_table(pa.table({"e": [[1.0, None], [2, 3]]}), "e.parquet")
    assert "--dtype" in anywhere("clean e.parquet h.parquet --impute mean", 2)


def test_the_columns_of_a_folders_names_are_carried(run):
    table = pa.table({"x": pa.array([1, 2], pa.float32()), "year": [2020, 2021], "r": [0.5, 1.5]})
    pq.write_to_dataset(table, "f.parquet", ["year", "r"])
    run("clean f.parquet f.parquet --overwrite")
    assert pq.read_table("f.parquet").to_pydict() == table.to_pydict()


def test_rows_in_their_order_decode_a_row_group_once(run, monkeypatch, tune):
    def counted(*args):
        made.append(args[1])
        return cursor(*args)

    from mgdense.io.keys.stores import _Cursor as cursor

    made, table = [], pa.table({"n": pa.array(range(100), pa.int8())})
    monkeypatch.setattr("mgdense.io.keys.stores._Cursor", counted)
    tune(Embedded, key_batch_rows=7, first_key_rows=3, key_bytes=9)
    pq.write_table(table, "f.parquet", row_group_size=60)
    run("convert f.parquet g.parquet")
    assert pq.read_table("g.parquet").equals(table) and len(made) == 2


@pytest.mark.parametrize("command", ["convert", "clean", "dedup --radius 0", "neighbors -k 1"])
@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 7e4), ("bfloat16", 1e39), ("float32", 1e39)]
)
def test_no_finite_value_becomes_infinite(run, command, dtype, value):
    Path("x.csv").write_text(f"a\n1\n{value}\n")
    assert f"does not fit {dtype}" in run(f"{command} x.csv out.npy --dtype {dtype}", 2)
    assert not Path("out.npy").exists()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_dedup_tells_int64_times_apart(run, suffix):
    getattr(pd.DataFrame({"t": TIMES}), f"to_{suffix}")(f"t.{suffix}", index=False)
    run(f"dedup t.{suffix} out.csv --radius 0")
    assert pd.read_csv("out.csv").t.tolist() == TIMES[:3].tolist()


@pytest.mark.parametrize(("size", "dtype"), [(5, "float64"), (2**30 + 1, "int64")])
def test_a_product_of_integers_is_exact(anywhere, size, dtype):
    np.save("a.npy", a := np.array([[size, 1], [3, -size], [1, 1]], np.int32))
    assert anywhere("gemm a.npy a.npy c.npy --trans-a --alpha -3")["dtype"] == dtype
    assert np.load("c.npy").tolist() == (-3 * a.T.astype(object) @ a).tolist()


def test_a_product_that_would_wrap_around_is_refused(run):
    np.save("a.npy", [[2**32 + 1]])
    assert "--dtype float64" in run("gemm a.npy a.npy c.npy", 2)
    assert run("gemm a.npy a.npy c.npy --dtype float64")["dtype"] == "float64"


@pytest.mark.parametrize(
    "line",
    [
        *("summarize t.npy", "pca t.npy -k 1", "kmeans t.npy -k 1", "predict m t.npy out.npy"),
        *("kmeans t.npy -k 1 --standardize", "fit ridge t.npy --target x.npy --impute mean"),
        *("fit linear t.npy --target x.npy", "fit ridge x.npy --target t.npy"),
        *("gemm t.npy x.npy out.npy --trans-a", "gemm t.npy t.npy out.npy --trans-a --alpha 0.5"),
    ],
)
def test_work_in_floats_rounds_no_integer_unasked(run, line):
    np.save("t.npy", TIMES[:, None])
    np.save("x.npy", sample((4, 1)))
    run("pca x.npy -k 1 --out m")
    assert f"holds {TIMES[1]}, which float64 would round" in run(line, 2)
    np.save("t.npy", TIMES[:, None] + 1024 * np.arange(4)[:, None])
    run(f"{line} --dtype float64")


def test_long_integer_classes_are_written_exactly_or_refused(run):
    classes = TIMES[[0, 0, 1, 1]]
    pd.DataFrame({"x": [-2.0, -1, 1, 2], "y": classes}).to_csv("t.csv", index=False)
    assert run("fit logistic t.csv --target y --out m")["classes"] == TIMES[:2].tolist()
    run("predict m t.csv p.parquet")
    assert pd.read_parquet("p.parquet").prediction.tolist() == classes.tolist()
    assert ".parquet" in run("predict m t.csv p.npy", 2)


@pytest.mark.parametrize("keep", ["", "--keep id"])
def test_predict_writes_a_row_for_an_empty_one(run, keep):
    Path("t.csv").write_text("a,b,y\n1,2,3\n2,1,4\n3,5,7\n")
    Path("new.csv").write_text("id,a,b\np,1,2\nq,3,4\n,,\n")
    run("fit linear t.csv --target y --out m")
    report = run(f"predict m new.csv p.csv {keep}")
    assert (report["rows"], report["bad_rows"]) == (3, 1)
    assert pd.read_csv("p.csv").prediction.isna().tolist() == [False, False, True]
    assert run("clean new.csv c.csv --exclude id")["rows_dropped"] == 1
    assert "--empty-rows" in run("convert new.csv d.csv --exclude id", 2)


@pytest.mark.parametrize(
    "line",
    [
        *("check", "summarize", "pca -k 1", "kmeans -k 1", "fit linear --target b"),
        *("clean", "convert", "dedup --radius 0", "neighbors -k 1", "gemm", "predict m"),
    ],
)
def test_every_report_counts_the_rows_that_were_left_out(run, capsys, line):
    Path("t.csv").write_text(TOTALS)
    Path("b.csv").write_text("1\n2\n")
    run("pca t.csv -k 1 --exclude name --out m")
    writes = line.split()[0] in ("clean", "convert", "dedup", "neighbors", "gemm", "predict")
    line += " t.csv" + " b.csv" * (line == "gemm") + " out.csv --overwrite" * writes
    assert run(f"{line} --exclude name")["rows_left_out"] == 2
    assert main(f"{line} --exclude name --device cpu".split()) == 0
    assert "2, as totals or empty rows" in capsys.readouterr().out
    assert json.loads(Path("m/pca.json").read_text())["rows_left_out"] == 2


def test_totals_are_erased_only_if_asked(run):
    Path("t.csv").write_text(TOTALS)
    assert "--totals skip" in run("clean t.csv t.csv --keep name --overwrite", 2)
    assert Path("t.csv").read_text() == TOTALS
    assert run("clean t.csv t.csv --keep name --overwrite --totals skip")["shape"] == [3, 3]


@pytest.mark.parametrize("head", ["", "0\n"])
def test_the_number_of_rows_settles_a_targets_first_zero(run, head):
    Path("x.csv").write_text("a\n1\n2\n3\n")
    Path("y.csv").write_text(f"{head}0\n2\n4\n")
    assert run("fit linear x.csv --target y.csv")["coef"] == pytest.approx([2])


def test_a_target_that_is_both_a_column_and_a_file_is_refused(run):
    Path("x.csv").write_text("a,y.csv\n1,3\n2,1\n3,9\n")
    Path("y.csv").write_text("2\n4\n6\n")
    assert "./y.csv" in run("fit linear x.csv --target y.csv", 2)
    assert run("fit linear x.csv --target ./y.csv")["coef"] == pytest.approx([2, 0], abs=1e-9)


def test_a_fit_that_stops_short_unasked_fails_and_saves_nothing(run, monkeypatch):
    from mgdense.cli.commands.fit import _MODELS

    monkeypatch.setitem(_MODELS["logistic"][1], "max_iter", 1)
    a = sample((50, 3))
    np.save("x.npy", np.c_[a, a[:, 0] > 0])
    assert "not converged" in run("fit logistic x.npy --target 3 --out m", 3)
    assert not Path("m").exists()
    assert not run("fit logistic x.npy --target 3 --out m --max-iter 1")["converged"]
