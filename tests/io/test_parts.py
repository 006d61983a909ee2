"""A folder or glob of files as one array: their order, keys, columns and formats."""

import gzip
import lzma
import os
import pickle
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import mgdense as mg
from mgdense.io.common.requests import ReadRequest
from mgdense.io.parts.listing import find
from mgdense.io.parts.names import in_written_order
from mgdense.io.parts.opening import open_source
from mgdense.io.storage.versions import FileVersion
from tests.helpers import check, each_layout, sample

A = sample()
GUID = "4e1c9a07d3b2486f9c55e0a1b7d83f62"
NAMES = {
    "polars": "{:08x}.parquet",
    "upper case": "{:04X}.parquet",
    "hexadecimal chunks": "chunk_{:03x}.parquet",
    "dask": "part.{}.parquet",
    "spark": "part-{:05}-0b6f3c1e-7a52-4d0e-9f11-3c2a8e5d7b90-c000.snappy.parquet",
    "spark, of one task": "part-00000-0b6f3c1e-7a52-4d0e-9f11-3c2a8e5d7b90-c{:03}.parquet",
    "pyarrow": GUID + "-{}.parquet",
    "duckdb": "data_{}.parquet",
    "shards": "train-{:05}-of-00300.parquet",
    "bare": "{}.parquet",
    "folders": "run{}/part.parquet",
    "keys": "day={}/00000000.parquet",
}


def save(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def same(x, expected):
    np.testing.assert_array_equal(x.compute(), expected)


@pytest.mark.parametrize("count", [12, 300])
@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_names_are_put_in_the_writers_order(name, count):
    files = [Path("/table", name.format(n)) for n in range(count)]
    assert in_written_order(Path("/table"), files[::-1]) == files


def by_polars(frame, folder):
    pl = pytest.importorskip("polars")
    if not hasattr(pl, "PartitionBy"):
        pytest.skip("needs a newer Polars")
    pl.from_pandas(frame).lazy().sink_parquet(pl.PartitionBy(folder, max_rows_per_file=2))


def by_dask(frame, folder):
    dd.from_pandas(frame, chunksize=2).to_parquet(folder, compute_kwargs={"scheduler": "sync"})


def by_dask_as_text(frame, folder):
    parts = dd.from_pandas(frame, chunksize=2)
    parts.to_csv(folder, index=False, compute_kwargs={"scheduler": "sync"})


def by_pyarrow(frame, folder):
    sizes = {"max_rows_per_file": 2, "max_rows_per_group": 2}
    ds.write_dataset(pa.table(frame), folder, format="parquet", use_threads=False, **sizes)


@pytest.mark.parametrize("write", [by_polars, by_dask, by_dask_as_text, by_pyarrow])
def test_rows_come_as_they_were_written(cpu, tmp_path, write):
    frame = pd.DataFrame(a := np.arange(72.0).reshape(36, 2) + 0.5, columns=["a", "b"])
    write(frame, folder := tmp_path / "table")
    assert len(list(folder.iterdir())) == 18
    for path in (folder, folder / "*"):
        check(x := cpu.read(path, parts=5), a, exact=True)
        assert x.columns == ("a", "b")


def test_a_stack_from_dask(cpu, tmp_path):
    with dask.config.set(scheduler="sync"):
        da.to_npy_stack(tmp_path / "rows", da.from_array(A, chunks=2))
        da.to_npy_stack(tmp_path / "cols", da.from_array(A, chunks=3), axis=1)
    check(cpu.read(tmp_path / "rows"), A, exact=True)
    with pytest.raises(mg.InvalidDataError, match=r"axis 1.*from_npy_stack"):
        cpu.read(tmp_path / "cols")


@each_layout
def test_any_part_of_parts_with_lists_and_keys(ctx, layout, tmp_path):
    a = A.copy()
    for key, rows in enumerate(np.split(a, [4, 4, 15])):
        rows[:, 8] = key
        save(tmp_path / f"k={key}" / "0.parquet", a=rows[:, 0], e=rows[:, 1:8].tolist())
    x = ctx.read(tmp_path, **layout)
    assert x.columns == ("a", *(f"e[{j}]" for j in range(7)), "k")
    check(x, a, exact=True)
    check(x[20:2:-3, ::-2], a[20:2:-3, ::-2], exact=True)


def test_lists_that_differ_between_parts(cpu, tmp_path):
    save(tmp_path / "0.parquet", e=[[1, 2]])
    save(tmp_path / "1.parquet", e=[None])
    check(cpu.read(tmp_path), [[1, 2], [np.nan, np.nan]], exact=True)
    save(tmp_path / "1.parquet", e=[[1, 2, 3]])
    with pytest.raises(mg.InvalidDataError, match=r"1\.parquet, row 0: the column 'e'"):
        cpu.read(tmp_path)


def test_an_index_in_parts(cpu, tmp_path):
    by_dask(pd.DataFrame({"a": [0.5, 1, 2]}, pd.Index([3, 7, 8], name="id")), tmp_path)
    for x in (cpu.read(tmp_path), cpu.read(tmp_path, exclude="id")):
        check(x, [[0.5], [1], [2]], exact=True)
    check(cpu.read(tmp_path, columns="id"), [3, 7, 8], exact=True)


KEYS = {
    "integers": [-10, -2, 9, 10],
    "reals": [-1e-07, 0.25, 0.5, 10.0],
    "bools": [False, True],
    "nulls": [1.5, None],
    "large": [1, 2**40],
}


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("writer", ["pyarrow", "polars"])  # Polars keeps a key in the files too
def test_keys_are_columns(cpu, tmp_path, keys, writer):
    table = pa.table({"a": np.arange(len(keys)) + 0.5, "k": keys})
    if writer == "pyarrow":
        pq.write_to_dataset(table, tmp_path, partition_cols=["k"])
    else:
        pytest.importorskip("polars").from_arrow(table).write_parquet(tmp_path, partition_by="k")
    check(x := cpu.read(tmp_path), table.to_pandas().to_numpy(float), exact=True)
    assert x.columns == ("a", "k")
    same(cpu.read(tmp_path, columns="k"), np.array(keys, float))


def test_a_key_in_the_files_too_is_read_from_them(cpu, tmp_path):
    save(tmp_path / "k=0.1" / "0.parquet", k=np.float32([0.1]), a=np.float32([2]))
    check(x := cpu.read(tmp_path), np.float32([[0.1, 2]]), exact=True)
    assert x.columns == ("k", "a")


def test_keys_of_text_are_left_out_or_read_as_labels(cpu, tmp_path):
    table = pa.table({"a": [0.5, 1.5, 2.5], "city": ["a/b", "São Paulo", None], "n": [1, 2, 3]})
    pq.write_to_dataset(table.take([1, 0, 2]), tmp_path, partition_cols=["n", "city"])
    with pytest.raises(mg.InvalidDataError, match=r"exclude=\['city'\]"):
        cpu.read(tmp_path)
    same(cpu.read(tmp_path, exclude="city"), [[0.5, 1], [1.5, 2], [2.5, 3]])
    codes, labels = cpu.read_labels(tmp_path, "city")
    same(codes, [1, 0, np.nan])
    assert labels.tolist() == ["São Paulo", "a/b"]


def test_labels_in_parts(ctx, tmp_path):
    save(tmp_path / "0.parquet", kind=["b", "c"])
    save(tmp_path / "1.parquet", kind=pa.array(["a", "b"]).dictionary_encode())
    codes, labels = ctx.read_labels(tmp_path, "kind")
    assert labels[codes.compute().astype(int)].tolist() == list("bcab")


@pytest.mark.parametrize("odd", [0, 1])
def test_a_further_column_matters_only_if_it_is_asked_for(cpu, tmp_path, odd):
    for n in range(2):
        save(tmp_path / f"{n}.parquet", **{"more": ["text"]} if n == odd else {}, a=[n], b=[5])
    same(cpu.read(tmp_path, columns=["b", "a"]), [[5, 0], [5, 1]])
    same(cpu.read(tmp_path, exclude="more"), [[0, 5], [1, 5]])
    with pytest.raises(mg.InvalidDataError, match=rf"{1 - odd}\.parquet.*exclude=\['more'\]"):
        cpu.read(tmp_path)


def test_columns_are_matched_by_name_and_take_a_common_type(cpu, tmp_path):
    save(tmp_path / "0.parquet", a=np.int32([1]), b=[True])
    save(tmp_path / "1.parquet", b=[None], a=np.float32([2.5]))
    save(tmp_path / "2.parquet", guessed=pa.array([], pa.string()))
    check(cpu.read(tmp_path), [[1, 1], [2.5, np.nan]], exact=True)
    save(tmp_path / "2.parquet", a=[2**60 + 1], b=[0])
    with pytest.raises(mg.InvalidDataError, match="would round"):
        cpu.read(tmp_path).compute()


def save_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["x"] = values


SAVERS = {
    "npy": np.save,
    "npz": np.savez_compressed,
    "h5": save_hdf5,
    "zarr": lambda path, values: pytest.importorskip("zarr").save_array(path, values),
    "csv": lambda path, values: np.savetxt(path, values, delimiter=","),
    "csv.gz": lambda path, values: np.savetxt(path, values, delimiter=","),
    "parquet": lambda path, values: pd.DataFrame(values).rename(columns=str).to_parquet(path),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_parts_of_any_format(ctx, tmp_path, suffix):
    for number, rows in zip((2, 9, 10), np.split(A, [7, 12]), strict=True):
        SAVERS[suffix](tmp_path / f"x.{number}.{suffix}", rows)
    for name in ("_SUCCESS", ".x.2.crc", "README.txt", "x.schema.json", f"x.9.{suffix}.md5"):
        (tmp_path / name).write_text("notes")
    check(x := ctx.read(tmp_path, parts=2), A, exact=True)
    assert x.columns is None
    check(ctx.read(tmp_path / f"x.?.{suffix}", columns=[8, 1])[::-2], A[11::-2, [8, 1]], exact=True)
    check(ctx.read(tmp_path / "**" / f"*.{suffix}", columns=3), A[:, 3], exact=True)


def test_vectors_in_parts_and_parts_of_another_width(cpu, tmp_path):
    np.save(tmp_path / "y0.npy", np.int32([1, 2]))
    np.save(tmp_path / "y1.npy", [0.5])
    check(cpu.read(tmp_path), [1, 2, 0.5], exact=True)
    np.save(tmp_path / "x.npy", A)
    with pytest.raises(mg.InvalidDataError, match=r"y0\.npy has 1 columns .* 9; .* glob"):
        cpu.read(tmp_path)


def test_parts_are_scaled_and_masked_by_their_own_attributes(ctx, tmp_path):
    for n, attributes in enumerate([{"scale_factor": 0.5}, {"_FillValue": 3}, {"dtype": "bool"}]):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            file.create_dataset("x", data=np.int16([[0, 3]])).attrs.update(attributes)
    same(ctx.read(tmp_path), [[0, 1.5], [0, np.nan], [0, 1]])


def test_tables_of_fields_in_parts(cpu, tmp_path):
    for n in range(2):
        fields = [("a", "i4"), ("tag", "S1"), ("b", "f8")]
        save_hdf5(tmp_path / f"{n}.h5", np.array([(n, b"x", 2.5)], fields))
    check(x := cpu.read(tmp_path, exclude="tag"), [[0, 2.5], [1, 2.5]], exact=True)
    assert x.columns == ("a", "b")
    check(cpu.read(tmp_path, columns="a"), np.int32([0, 1]), exact=True)


@pytest.mark.parametrize(
    "texts",
    [
        ["a,b\n1,2\n", "", "a,b\n", "b,a\n4,3\n"],
        ["a,b\n1,2\n", "3,4\n"],
        ['"","a","b"\n"1",1,2\n', '"","a","b"\n"2",3,4\n'],
        ['"a" "b"\n"1" 1 2\n', '"a" "b"\n"2" 3 4\n'],
    ],
    ids=["empty and reordered", "one header", "R's write.csv", "R's write.table"],
)
def test_headers_of_text_parts(cpu, tmp_path, texts):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text)
    check(x := cpu.read(tmp_path), [[1.0, 2], [3, 4]], exact=True)
    assert x.columns == ("a", "b")
    same(cpu.read(tmp_path, exclude="a"), [[2], [4]])


def test_format_settles_a_suffix(cpu, tmp_path):
    for suffix in ("npy", "npz", "h5", "csv", "parquet"):
        SAVERS[suffix](path := tmp_path / f"x.{suffix}", A)
        with pytest.raises(mg.InvalidDataError, match="format="):
            cpu.read(path := path.replace(tmp_path / "x.dat"))
        check(cpu.read(path, format=suffix), A, exact=True)
    check(cpu.read(path.replace(tmp_path / "x.csv"), format="parquet"), A, exact=True)
    with pytest.raises(mg.InvalidDataError, match="no format 'xlsx'"):
        cpu.read(tmp_path, format="xlsx")


def test_format_picks_among_the_files_of_a_folder(cpu, tmp_path):
    np.save(tmp_path / "x.npy", A)
    save(tmp_path / "x.parquet", a=[1])
    with pytest.raises(mg.InvalidDataError, match=r"several formats.*format="):
        cpu.read(tmp_path)
    check(cpu.read(tmp_path, format="npy"), A, exact=True)


def test_parquet_parts_are_known_under_any_name(cpu, tmp_path):
    for number, name in enumerate(["000000_0", "a.parquet", "b.snappy", "rest"]):
        save(tmp_path / name, a=[number])
    same(cpu.read(tmp_path, columns="a"), range(4))


@pytest.mark.parametrize("folder", ["table", "store.zarr/table"])
def test_a_folders_name_hides_no_part(cpu, tmp_path, folder):
    for number, name in enumerate(["license", "tax"]):
        save(tmp_path / folder / name / "0.parquet", a=[number])
    same(cpu.read(tmp_path / folder, columns="a"), [0, 1])


def test_a_part_with_an_odd_suffix_is_not_passed_over(cpu, tmp_path):
    (tmp_path / "p0.csv").write_text("a,b\n1,2\n")
    (tmp_path / "p1.csv.gz").write_bytes(gzip.compress(b"a,b\n3,4\n"))
    (odd := tmp_path / "rest.csv.xz").write_bytes(lzma.compress(b"a,b\n5,6\n"))
    with pytest.raises(mg.InvalidDataError, match=r"rest\.csv\.xz.*unpack it"):
        cpu.read(tmp_path)
    odd.replace(tmp_path / "p2.dat").write_text("a,b\n5,6\n")
    with pytest.raises(mg.InvalidDataError, match=r"p2\.dat.*format="):
        cpu.read(tmp_path)
    same(cpu.read(tmp_path, format="csv"), [[1, 2], [3, 4], [5, 6]])


def test_folders_that_are_no_table(cpu, tmp_path):
    with pytest.raises(mg.InvalidDataError, match="no file to read"):
        cpu.read(tmp_path)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        cpu.read(tmp_path / "*.npy")
    save(tmp_path / "0.parquet", a=[1])
    (tmp_path / "_delta_log").mkdir()
    for path in (tmp_path, tmp_path / "*.parquet"):
        with pytest.raises(mg.InvalidDataError, match="Delta"):
            cpu.read(path)


def test_a_part_that_is_added_changed_or_removed(ctx, tmp_path):
    for n in range(2):
        save(tmp_path / f"{n}.parquet", a=[n])
    x = ctx.read(tmp_path, columns="a")
    save(tmp_path / "2.parquet", a=[2])
    same(x, [0, 1])
    save(tmp_path / "1.parquet", a=[5])
    with pytest.raises(mg.InvalidDataError, match=r"1\.parquet has changed"):
        x.compute()
    (tmp_path / "1.parquet").unlink()
    with pytest.raises(mg.InvalidDataError, match=r"1\.parquet is gone; read it again"):
        x.compute()


def opened(ctx, folder):
    return open_source(find(folder, None), ReadRequest(map=ctx._runtime.map))


def test_the_check_after_a_pass_reaches_the_parts_that_were_read(cpu, tmp_path):
    np.save(tmp_path / "0.npy", np.ones(3))
    np.save(tmp_path / "1.npy", np.ones(4))
    source = opened(cpu, tmp_path)
    np.save(tmp_path / "0.npy", np.zeros(3))
    source.check((range(3, 7),))
    with pytest.raises(mg.InvalidDataError, match=r"0\.npy has changed"):
        source.check((range(2, 7),))


def test_a_thousand_files_in_a_thousand_blocks_cost_in_proportion(cpu, tmp_path, monkeypatch):
    for n in range(1000):
        save(tmp_path / f"part.{n}.parquet", a=[n])
    calls = Counter()

    def count(owner, name):
        def counted(*args, call=getattr(owner, name), **options):  # noqa: B008
            calls[name] += any(str(tmp_path) in str(x) for x in args)
            return call(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    for owner, name in (
        (os, "listdir"),
        (os, "scandir"),
        (FileVersion, "check"),
        (pq, "read_metadata"),
    ):
        count(owner, name)
    same(cpu.read(tmp_path, columns="a", parts=1000), range(1000))
    assert 1 <= calls["listdir"] + calls["scandir"] <= 5
    assert calls["check"] <= 4000 and calls["read_metadata"] <= 4000


def test_a_block_takes_only_its_parts_along(cpu, tmp_path):
    for n in range(40):
        np.save(tmp_path / f"{n}.npy", [n, -n])
    whole = opened(cpu, tmp_path)
    sent = pickle.dumps(whole.within(region := (range(61, 64),)))
    assert len(sent) < len(pickle.dumps(whole)) / 5
    pickle.loads(sent).read_into(region, out := np.empty(3, int))
    assert out.tolist() == [-30, 31, -31]
