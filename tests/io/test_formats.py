"""Every format against its own library, in both directions."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgdense as mg
from mgdense.io.storage.staging import StagedSink
from tests.helpers import check, each_dtype, each_layout, eventually, sample, special_values

READERS = {
    "npy": np.load,
    "h5": lambda path: h5py.File(path)["data"][()],
    "zarr": lambda path: pytest.importorskip("zarr").load(path),
    "parquet": lambda path: pd.read_parquet(path).to_numpy(),
    "csv": lambda path: np.loadtxt(path, delimiter=","),
    "tsv": np.loadtxt,
}


@pytest.fixture(params=READERS)
def path(request, tmp_path):
    if request.param == "zarr":
        pytest.importorskip("zarr")
    return tmp_path / f"x.{request.param}"


def is_text(path):
    return path.suffix in (".csv", ".tsv")


@each_layout
def test_write_then_read(ctx, layout, path):
    a = sample()
    mg.write(ctx.asarray(a, **layout) * 2, path)
    check(READERS[path.suffix[1:]](path), 2 * a, exact=True)
    x = ctx.read(path, **layout)
    mg.testing.assert_allclose(x, 2 * a, rtol=0)
    check(x[20:3:-2, 7::-3], 2 * a[20:3:-2, 7::-3], exact=True)
    assert x.columns is None and list(path.parent.iterdir()) == [path]


@each_dtype
def test_every_bit_comes_back(embedded, dtype, path):
    a = np.column_stack([special_values(dtype)] * 2)
    if dtype is np.float32 and not is_text(path):
        a.view(np.int32)[-1, 0] |= 5  # a NaN's payload
    mg.write(embedded.asarray(a, parts=2), path)
    found = embedded.read(path, dtype=dtype if is_text(path) else None).compute()
    assert found.dtype == dtype and found.tobytes() == a.tobytes()


@pytest.mark.parametrize("shape", [(), (5,), (0,), (0, 3), (1, 1), (70_000, 2)])
def test_edge_shapes(embedded, shape, path):
    mg.write(embedded.asarray(a := -np.zeros(shape), parts=2), path)
    expected = a.reshape(-1, 1) if is_text(path) and a.ndim < 2 else a
    found = embedded.read(path).compute()
    assert found.shape == expected.shape and found.tobytes() == expected.tobytes()


def test_large_files_are_read_in_pieces(embedded, path, tune):
    tune(embedded, piece_bytes=1 << 20, text_piece_bytes=1 << 20)
    a = sample((20_000, 21))
    mg.write(embedded.asarray(a, parts=3), path)
    for layout in ({}, {"order": "F", "parts": 2}, {"partition": "cols", "parts": 2}):
        check(embedded.read(path, **layout), a, exact=True)
    check(embedded.read(path, dtype=np.float32)[::-7], a[::-7].astype(np.float32), exact=True)


def test_names_and_picking_columns(cpu, path):
    names = ["=1+1", 'say "a, b"', "größe", "2020", "'@x"]
    mg.write(cpu.asarray(a := sample((6, 5))).with_columns(names), path)
    if path.suffix == ".npy":
        names = ["0", "1", "2", "3", "4"]
    else:
        assert cpu.read(path).columns == tuple(names)
        assert cpu.read(path, exclude=names[:3]).columns == tuple(names[3:])
    if is_text(path):
        assert path.read_text("utf-8").startswith('"\'=1+1"')
    check(cpu.read(path, columns=[names[3], 0], parts=2), a[:, [3, 0]], exact=True)
    check(cpu.read(path, columns=names[2]), a[:, 2], exact=True)
    check(cpu.read(path, exclude=[-1, names[0]], partition="cols"), a[:, 1:4], exact=True)
    with pytest.raises(mg.InvalidDataError, match="no column 'nope'; its 5 are"):
        cpu.read(path, columns=["nope"])


def test_a_write_is_all_or_nothing_and_may_replace_its_input(ctx, path):
    mg.write(ctx.asarray(sample(), parts=1), path)
    x = ctx.read(path, parts=3)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        mg.write(x, path)
    with pytest.raises(ZeroDivisionError):
        mg.write(x.map_blocks(lambda b: b if len(b) == 8 else 1 // 0), path, overwrite=True)
    check(ctx.read(path), sample(), exact=True)
    mg.write(x + 1, path, overwrite=True)
    mg.write(ctx.read(path, parts=1) * 2, path, overwrite=True)
    check(ctx.read(path), (sample() + 1) * 2, exact=True)
    assert [file for file in path.parent.iterdir() if file.name[0] != "."] == [path]


WRITER = """
import resource, signal, sys, time, mgdense as mg
x = mg.Context(device="cpu").random((40_000, 9), seed=0, parts=(1, 39_999))
if sys.argv[2] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
else:
    x = x.map_blocks(lambda block: block if len(block) == 1 else time.sleep(60))
mg.write(x, sys.argv[1], overwrite=True)
"""


@pytest.mark.parametrize("fault", ["full", "killed"])
def test_a_full_disk_or_a_kill_leaves_the_old_output(cpu, path, fault):
    mg.write(cpu.asarray(sample()), path)
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, path, fault], stderr=subprocess.PIPE
    ) as job:
        if fault == "killed":
            assert eventually(lambda: any(path.parent.glob(".*/*")))
            job.kill()
        assert fault == "killed" or os.strerror(errno.EFBIG).encode() in job.stderr.read()
    check(cpu.read(path), sample(), exact=True)
    left = [file.name for file in path.parent.iterdir() if file != path]
    assert len(left) == (fault == "killed") and all(name.endswith(".partial") for name in left)


def test_a_worker_that_writes_on_after_a_failure_brings_no_staging_folder_back(
    cpu, path, monkeypatch
):
    started, abandoned, writers = threading.Event(), threading.Event(), ThreadPoolExecutor(1)

    def late(pieces):
        started.set()
        abandoned.wait(30)
        yield from pieces

    def fail_meanwhile(sink, block, pieces, write=StagedSink.write):
        writers.submit(write, sink, block, late(list(pieces)))
        assert started.wait(30)
        raise ZeroDivisionError

    monkeypatch.setattr(StagedSink, "write", fail_meanwhile)
    with writers:
        with pytest.raises(ZeroDivisionError):
            mg.write(cpu.asarray(sample(), parts=1), path)
        abandoned.set()
    assert not any(path.parent.iterdir())


def test_ctrl_c_waits_for_a_staging_folder_to_be_removed(cpu, path, monkeypatch):
    def interrupted(*args, rmtree=shutil.rmtree, **options):
        signal.raise_signal(signal.SIGINT)
        rmtree(*args, **options)

    x = cpu.asarray(sample())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", interrupted)
        mg.write(x, path)
    assert list(path.parent.iterdir()) == [path]
    check(cpu.read(path), sample(), exact=True)


def test_a_changed_or_unseen_file_is_an_error(ctx, path, tune):
    tune(ctx, parsed_share=0)
    mg.write(ctx.ones((4, 2)), path)
    x = ctx.read(path)
    mg.write(ctx.zeros((4, 2)), path, overwrite=True)
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.compute()
    path.rename(path.with_name("elsewhere"))
    with pytest.raises(FileNotFoundError, match="cannot see this path"):
        x.compute()


def test_a_damaged_file_is_named(cpu, path):
    path.write_bytes(b"\x89\x00\xff junk" * 9)
    with pytest.raises(mg.InvalidDataError, match=path.name):
        cpu.read(path)


def test_parquet_nulls_types_and_text(embedded, tmp_path):
    table = pd.DataFrame(
        {
            "count": pd.array([1, None, 3], "Int8"),
            "name": ["a", "b", "c"],
            "size": np.array([0.5, np.nan, 2], np.float32),
            "flag": pd.array([True, False, None]),
        },
        index=[7, 3, 9],
    )
    table.to_parquet(path := tmp_path / "x.parquet", row_group_size=2)
    with pytest.raises(mg.InvalidDataError, match=r"'name' holds .*string.*exclude=\['name'\]"):
        embedded.read(path)
    x = embedded.read(path, exclude="name")
    check(x, [[1, 0.5, 1], [np.nan, np.nan, 0], [3, 2, np.nan]], exact=True)
    assert x.columns == ("count", "size", "flag")
    assert embedded.read(path, columns=["size"]).dtype == np.float32


def test_parquet_values_that_a_float_could_change(cpu, tmp_path):
    pq.write_table(
        pa.table({"id": [2**60 + 1], "price": [Decimal("1.15")]}), path := tmp_path / "x.parquet"
    )
    with pytest.raises(mg.InvalidDataError, match=f"'id' holds {2**60 + 1}"):
        cpu.read(path).compute()
    check(cpu.read(path, dtype=float), [[2.0**60, 1.15]], exact=True)
    check(cpu.read(path, columns="id"), [2**60 + 1], exact=True)


def test_parquet_folders(cpu, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for number in range(12):
        pq.write_table(pa.table({"a": [number]}), folder / f"part.{number}.parquet")
    (folder / "_SUCCESS").touch()
    check(cpu.read(folder), np.arange(12)[:, None], exact=True)
    pq.write_table(pa.table({"a": [1], "b": [2]}), folder / "part.12.parquet")
    with pytest.raises(mg.InvalidDataError, match="only some files"):
        cpu.read(folder)
    table = pa.table({"a": [0.5, 1.5, 2.5], "year": [2020, 2021, 2020]})
    pq.write_to_dataset(table, hive := tmp_path / "hive.parquet", partition_cols=["year"])
    check(cpu.read(hive), [[0.5, 2020], [2.5, 2020], [1.5, 2021]], exact=True)
    (hive / "notes.txt").write_text("keep me")
    with pytest.raises(mg.InvalidDataError, match=r"notes\.txt"):
        mg.write(cpu.ones(3), hive, overwrite=True)


def test_hdf5_and_zarr_with_several_arrays(embedded, tmp_path):
    zarr, a = pytest.importorskip("zarr"), sample(dtype=np.float32)
    with h5py.File(h5 := tmp_path / "x.h5", "w") as file:
        file.create_dataset("g/packed", data=a, chunks=(5, 4), compression="gzip")
        file["plain"] = a.astype(">f4")
    group = zarr.open_group(store := tmp_path / "x.zarr", mode="w", zarr_format=2)
    for name, chunks in (("g/packed", (5, 4)), ("plain", a.shape)):
        group.create_array(name, data=a, chunks=chunks)
    for path in (h5, store):
        with pytest.raises(mg.InvalidDataError, match=r"'g/packed', 'plain'.*dataset="):
            embedded.read(path)
        with pytest.raises(mg.InvalidDataError):
            mg.write(embedded.ones(3), path, overwrite=True)
        for name in ("g/packed", "plain"):
            check(embedded.read(path, dataset=name, parts=2)[::-2, 1:], a[::-2, 1:], exact=True)


def test_overwriting_parquet_loses_no_other_table_and_no_row_labels(cpu, tmp_path):
    table = pd.DataFrame({"a": [0.5, 1.5]})
    table.to_parquet(tmp_path / "part1_train.parquet")
    with pytest.raises(mg.InvalidDataError, match=r"with it .*train\.parquet"):
        mg.write(cpu.ones(3), tmp_path, overwrite=True)
    table.set_index(pd.date_range("2020", periods=2)).to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(mg.InvalidDataError, match="has a pandas index"):
        mg.write(cpu.read(path), path, overwrite=True)
    (spark := tmp_path / "spark").mkdir()
    table.to_parquet(spark / "part-00000-ab.snappy.parquet")
    (spark / "_committed_12").touch()
    mg.write(cpu.read(spark) * 2, spark, overwrite=True)
    check(cpu.read(spark), [[1.0], [3]], exact=True)
