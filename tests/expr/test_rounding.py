"""No integer is rounded unasked, and no value overflows the type that a reader was asked for."""

from decimal import Decimal

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io

import mgdense as mg
from tests.helpers import check

ODD = 2**53 + 1
IDS = np.append(np.arange(500), ODD)
HALVES = np.full(len(IDS), 0.5)
UNSIGNED = np.uint64(2**62) + np.arange(3, dtype=np.uint64)
WITH_NULL = pa.array([None, *IDS[1:].tolist()])
RECORDS = np.rec.fromarrays([HALVES, IDS], names="x,id").view(np.ndarray)
TABLES = {
    "beside reals": pa.table({"x": HALVES, "id": IDS}),
    "unsigned": pa.table({"x": HALVES, "id": IDS.astype("u8")}),
    "null": pa.table({"x": IDS * 0, "id": WITH_NULL}),
    "decimal": pa.table({"x": HALVES, "id": list(map(Decimal, IDS.tolist()))}),
    "lists": pa.table({"x": HALVES, "id": [[n] for n in IDS.tolist()]}),
    "null list": pa.table({"x": IDS * 0, "id": [None, *([n] for n in IDS[1:].tolist())]}),
}


def refuses_until_asked(make, column="id"):
    named = f"{column!r}.*" if column else ""
    with pytest.raises(mg.InvalidDataError, match=f"{named}holds {ODD}.*dtype='float64'"):
        make().compute()
    assert make(dtype="float64").compute().flat[-1] == 2**53


def save(path, values):
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".npz":
        np.savez_compressed(path, values)
    elif path.suffix == ".mat":
        scipy.io.savemat(path, {"x": values})
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({str(j): x for j, x in enumerate(values.T)}), path)
    elif path.suffix == ".zarr":
        pytest.importorskip("zarr").save_array(path, values)
    elif path.suffix == ".csv":
        np.savetxt(path, values, "%s", ",")
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, chunks=True)
    return path


BINARY = [".npy", ".npz", ".mat", ".parquet", ".zarr", ".h5"]


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("statistics", [True, False])
def test_parquet_is_checked_as_it_is_decoded(embedded, tmp_path, name, statistics):
    path = tmp_path / "x.parquet"
    pq.write_table(TABLES[name], path, row_group_size=200, write_statistics=statistics)
    refuses_until_asked(lambda **given: embedded.read(path, **given))


def test_a_workers_refusal_reaches_the_caller(cluster, tmp_path):
    pq.write_table(TABLES["beside reals"], path := tmp_path / "x.parquet")
    refuses_until_asked(lambda **given: cluster.read(path, parts=2, **given) + 0)


@pytest.mark.parametrize("name", ["beside reals", "decimal"])
def test_parquet_integers_are_exact_when_asked_for(cpu, tmp_path, name):
    pq.write_table(TABLES[name], path := tmp_path / "x.parquet", write_statistics=False)
    check(cpu.read(path, columns="id", dtype="int64"), IDS)


@pytest.mark.parametrize("name", ["null", "null list"])
def test_a_null_is_no_integer(cpu, tmp_path, name):
    pq.write_table(TABLES[name], path := tmp_path / "x.parquet")
    with pytest.raises(mg.InvalidDataError, match="'id' holds nan, which does not fit int64"):
        cpu.read(path, dtype="int64").compute()


@pytest.mark.parametrize("name", TABLES)
def test_arrow_tables(cpu, name):
    refuses_until_asked(lambda **given: cpu.asarray(TABLES[name], **given))


@pytest.mark.parametrize(
    ("values", "column"),
    [
        (pd.DataFrame({"x": HALVES, "id": IDS}), "id"),
        (pd.Series([None, ODD], dtype="Int64", name="id"), "id"),
        (pd.DataFrame({"id": pd.array([None, ODD], "uint64[pyarrow]")}), "id"),
        (pd.array([None, ODD], "Int64"), None),
        (pd.Index([None, ODD], "Int64"), None),
        (RECORDS, "id"),
        (WITH_NULL, None),
        (np.ma.masked_equal(IDS, 3), None),
        ([[0.5, 1], [2, ODD]], None),
        ((np.nan, np.int64(ODD)), None),
        ([HALVES, IDS], None),
        ([2**70, ODD], None),
    ],
)
def test_values_in_memory(cpu, values, column):
    refuses_until_asked(lambda **given: cpu.asarray(values, **given), column)


def test_polars_frames(cpu):
    frame = pytest.importorskip("polars").DataFrame({"x": HALVES, "id": IDS})
    refuses_until_asked(lambda **given: cpu.asarray(frame, **given))


def test_dask_frames(ctx):
    dd = pytest.importorskip("dask.dataframe")
    for own in (pd.DataFrame({"x": HALVES, "id": IDS}), pd.DataFrame({"id": IDS}, dtype="Int64")):
        frame = dd.from_pandas(own, npartitions=2)
        refuses_until_asked(lambda frame=frame, **given: ctx.asarray(frame, **given))
    check(ctx.asarray(frame["id"], dtype="int64"), IDS)


def test_a_field_of_records(cpu, tmp_path):
    path = save(tmp_path / "x.h5", RECORDS)
    refuses_until_asked(lambda **given: cpu.read(path, **given))


def test_integers_with_a_fill_value(cpu, tmp_path):
    with h5py.File(path := save(tmp_path / "x.h5", IDS), "r+") as file:
        file["x"].attrs["_FillValue"] = -(2**63) + 3
    refuses_until_asked(lambda **given: cpu.read(path, **given), None)
    check(cpu.read(path, dtype="int64"), IDS)


@pytest.mark.parametrize("suffix", BINARY)
def test_parts_of_different_types(cpu, tmp_path, suffix):
    save(tmp_path / f"0{suffix}", HALVES[:, None])
    save(tmp_path / f"1{suffix}", IDS[:, None])
    refuses_until_asked(lambda **given: cpu.read(tmp_path / f"*{suffix}", **given), None)


def test_a_partition_key(cpu, tmp_path):
    (folder := tmp_path / f"id={ODD}").mkdir()
    pq.write_table(pa.table({"x": [0.5]}), folder / "0.parquet")
    refuses_until_asked(lambda **given: cpu.read(tmp_path, **given))


def test_long_integers_that_float64_holds_are_accepted(cpu):
    exact = [2**53, -(2**53), 2**62, -(2**63)]
    check(cpu.asarray(pd.DataFrame({"a": exact, "b": 0.5}))[:, 0], np.float64(exact), exact=True)
    with pytest.raises(mg.InvalidDataError, match=f"holds {2**63 - 1}"):
        cpu.asarray(pd.DataFrame({"a": [2**63 - 1], "b": 0.5}))


def test_uint64_becomes_int64(ctx):
    signed = UNSIGNED.astype(np.int64)
    for x in (
        ctx.asarray(UNSIGNED),
        ctx.asarray(da.from_array(UNSIGNED, 2)),
        ctx.asarray(signed, parts=2).astype("uint64"),
        ctx.asarray(signed, dtype="uint64"),
        ctx.arange(UNSIGNED[0], UNSIGNED[-1] + 1, dtype="uint64"),
    ):
        check(np.unique(x), signed)
    check(ctx.full(2, UNSIGNED[1]), signed[[1, 1]])
    check(ctx.asarray([ODD, 2], parts=2).sum(dtype="uint64"), np.int64(ODD + 2))


def test_signed_beside_unsigned_stays_exact(cpu, tmp_path):
    table = pa.table({"a": [-ODD] * 3, "b": UNSIGNED})
    wanted = np.column_stack([[-ODD] * 3, UNSIGNED.astype(np.int64)])
    pq.write_table(table, tmp_path / "x.parquet")
    save(tmp_path / "x.h5", table.to_pandas().to_records(index=False).view(np.ndarray))
    for x in (table, table.to_pandas()):
        check(cpu.asarray(x), wanted)
    for name in ("x.parquet", "x.h5"):
        check(cpu.read(tmp_path / name), wanted)
    save(tmp_path / "0.npy", wanted[:, 0]), save(tmp_path / "1.npy", UNSIGNED)
    check(cpu.read(tmp_path / "*.npy"), wanted.T.ravel())


@pytest.mark.parametrize("suffix", BINARY)
def test_a_file_of_uint64(embedded, tmp_path, suffix):
    values = np.column_stack([UNSIGNED, UNSIGNED * 2])
    path = save(tmp_path / f"x{suffix}", values)
    with pytest.raises(mg.InvalidDataError, match=f"holds {2**63 + 4}.*dtype='float64'"):
        embedded.read(path).compute()
    check(embedded.read(path, dtype="float64"), values.astype(np.float64), exact=True)
    check(embedded.read(path, exclude=1), values[:, :1].astype(np.int64))


def test_uint64_beyond_int64_is_refused(embedded):
    big = np.array([1, 2**63], np.uint64)
    for call in (
        lambda: embedded.asarray(big),
        lambda: embedded.asarray([2**63]),
        lambda: embedded.asarray(da.from_array(big)),
        lambda: embedded.asarray(pd.DataFrame({"a": [-1, 1], "b": big})),
        lambda: embedded.asarray([1.0, 2.0**63]).astype("uint64").compute(),
        lambda: embedded.full(2, big[1]),
        lambda: embedded.arange(2**63 - 1, 2**63 + 1, dtype="uint64"),
        lambda: (embedded.ones(2) > 0) * big,
    ):
        with pytest.raises(mg.InvalidDataError, match=f"{2**63}, which does not fit int64"):
            call()
    for values in (big, da.from_array(big)):
        check(embedded.asarray(values, dtype="float64"), big.astype(np.float64), exact=True)
    check(embedded.ones(2) * big, big.astype(np.float64), exact=True)


BEYOND = [
    (70_000.0, "float16"),
    (70_000, "float16"),
    (-1e300, "float32"),
    (1e300, "bfloat16"),
    (2**31, "int32"),
    (300, "int8"),
    (-1, "uint64"),
]


@pytest.mark.parametrize("suffix", [*BINARY, ".csv"])
@pytest.mark.parametrize(("value", "dtype"), BEYOND)
def test_a_value_beyond_a_readers_dtype(cpu, tmp_path, suffix, value, dtype):
    path = save(tmp_path / f"x{suffix}", np.array([[5, 2], [3, value]]))
    with pytest.raises(mg.InvalidDataError, match=dtype):
        cpu.read(path, dtype=dtype).compute()
    assert cpu.read(path, dtype=dtype, columns=[0]).compute().tolist() == [[5], [3]]


@pytest.mark.parametrize(("value", "dtype"), BEYOND)
def test_a_value_beyond_a_constructors_dtype(embedded, value, dtype):
    for call in (
        lambda: embedded.asarray([1, value], dtype=dtype),
        lambda: embedded.asarray(da.from_array(np.array([1, value])), dtype=dtype),
        lambda: embedded.full(2, value, dtype=dtype),
        lambda: embedded.arange(0, 1.5 * value, value, dtype=dtype),
    ):
        with pytest.raises(mg.InvalidDataError, match=f"does not fit {dtype}"):
            call()


def test_infinities_and_nan_fit_any_real_type(embedded, tmp_path):
    values = np.array([np.inf, -np.inf, np.nan, 65_504])
    for x in (
        embedded.read(save(tmp_path / "x.npy", values), dtype="float16"),
        embedded.asarray(da.from_array(values), dtype="float16"),
    ):
        check(x, values.astype(np.float16), exact=True)
    with pytest.raises(mg.InvalidDataError, match=r"holds 70000\.0"):
        embedded.asarray(da.from_array(np.append(values, 70_000)), dtype="float16")


@pytest.mark.gpu
def test_cupy_arrays(context_for):
    cupy, gpu = pytest.importorskip("cupy"), context_for("cuda")
    for kind in (lambda x: x, da.from_array):
        check(gpu.asarray(kind(cupy.asarray(UNSIGNED))), UNSIGNED.astype(np.int64))
        big = kind(cupy.asarray(UNSIGNED * 2))
        check(gpu.asarray(big, dtype="float64"), (UNSIGNED * 2).astype(np.float64), exact=True)
        for values, dtype in ((big, None), (kind(cupy.asarray([np.nan, 7e4])), "float16")):
            with pytest.raises(mg.InvalidDataError, match="does not fit"):
                gpu.asarray(values, dtype=dtype)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize("nulls", [False, True])
def test_nothing_is_rounded_on_the_way_out(embedded, tmp_path, suffix, nulls):
    table = {
        "x": embedded.asarray([0.5, np.nan]),
        "id": embedded.asarray([ODD, -ODD]),
        "flag": embedded.asarray([True, False]),
        "list": [ODD, None],
        "unsigned": UNSIGNED[:2] * 2,
        "pair": np.column_stack([UNSIGNED[:2], UNSIGNED[1:]]),
    }
    mg.write(table, path := tmp_path / f"x{suffix}", nulls=nulls)
    names = ["id", "list", "unsigned", "pair[1]"]
    columns = embedded.read_keys(path, names).compute().to_pydict().values()
    assert [[x and int(x) for x in column] for column in columns] == [
        [ODD, -ODD],
        [ODD, None],
        [2**63, 2**63 + 2],
        [2**62 + 1, 2**62 + 2],
    ]


@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (600, 500)])
@pytest.mark.parametrize("order", "CF")
def test_a_converted_file_of_any_shape_and_slice(embedded, tmp_path, shape, order):
    values = np.arange(np.prod(shape), dtype="u8").reshape(shape, order=order)
    path, index = save(tmp_path / "x.npy", values), (slice(None, None, -2),) * len(shape)
    check(embedded.read(path)[index], values.astype(np.int64)[index])
    check(embedded.read(path, dtype="bfloat16"), values.astype(np.float32).astype("bfloat16"))
