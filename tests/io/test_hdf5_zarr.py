"""HDF5, netCDF-4, MATLAB and Zarr as other programs write them."""

import base64
import os
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import mgdense as mg
from tests.helpers import check

NAN = np.nan
A = np.arange(35.0).reshape(7, 5)


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr")


def same(x, expected, dtype=None):
    check(x, np.asarray(expected, dtype), exact=True)
    assert dtype is None or x.dtype == dtype


def save_hdf5(path, values, attributes=None, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options).attrs.update(attributes or {})
    return path


@pytest.fixture(params=["plain", "gzip", "zarr2", "zarr3"])
def save(request, tmp_path):
    def in_hdf5(values, attributes):
        options = {"compression": "gzip"} if request.param == "gzip" else {}
        return save_hdf5(tmp_path / "x.h5", values, attributes, **options)

    def in_zarr(values, attributes):
        pytest.importorskip("zarr").create_array(
            path := tmp_path / "x.zarr",
            data=values,
            attributes={name: np.asarray(value).tolist() for name, value in attributes.items()},
            zarr_format=int(request.param[-1]),
        )
        return path

    return in_zarr if request.param.startswith("zarr") else in_hdf5


def in_base64(value):
    return base64.b64encode(struct.pack("<d", value)).decode()


@pytest.mark.parametrize(
    ("stored", "dtype", "attributes", "meant"),
    [
        ([29, -1], "i2", {"scale_factor": 0.25, "add_offset": 273}, [280.25, 272.75]),
        ([29, -1], ">i2", {"scale_factor": [0.25], "_FillValue": [-1]}, [7.25, NAN]),
        ([29, 0], "u1", {"add_offset": "0.5", "_FillValue": 0}, [29.5, NAN]),
        ([1, 2, 3, 4], "i4", {"missing_value": [1, 3], "_FillValue": 4}, [NAN, 2, NAN, NAN]),
        ([2**24 + 1, 9], "i4", {"missing_value": 9.0}, [2**24 + 1, NAN]),
        ([2**53, 2**53 + 1], "i8", {"_FillValue": 2**53 + 1}, [2**53, NAN]),
        ([1, -999.9], "f4", {"missing_value": -999.9}, [1, NAN]),
        ([1, -9999], "f8", {"_FillValue": in_base64(-9999)}, [1, NAN]),
        ([1, np.inf], "f4", {"missing_value": 1e300}, [1, np.inf]),
        ([-2, -1, 5], "i1", {"_Unsigned": "true"}, [254, 255, 5]),
        ([-2, -1], "i1", {"_Unsigned": "true", "_FillValue": -1}, [254, NAN]),
        ([-2, -1], ">i2", {"_Unsigned": "True", "missing_value": 65535}, [65534, NAN]),
        ([254, 255], "u1", {"_Unsigned": "false", "_FillValue": 255}, [-2, NAN]),
        ([0, 241], "u1", {"missing_value": -9999, "_FillValue": "none"}, [0, 241]),
        ([0, 1], "i1", {"dtype": "bool"}, [False, True]),
        ([0, 1], "i2", {}, [0, 1]),
    ],
)
def test_conventions(cpu, save, stored, dtype, attributes, meant):
    path = save(stored := np.array(stored, dtype), attributes)
    np.testing.assert_array_equal(cpu.read(path).compute(), meant)
    np.testing.assert_array_equal(cpu.read(path, decode=False).compute(), stored)


def test_packed_values_in_blocks(ctx, save):
    attributes = {"scale_factor": 0.25, "add_offset": 273.0, "_FillValue": 8, "columns": [*"abcde"]}
    path, meant = save(A.astype("i2"), attributes), np.where(A == 8, NAN, A / 4 + 273)
    same(ctx.read(path, parts=3, order="F")[::-2, 1:], meant[::-2, 1:], np.float64)
    same(ctx.read(path, columns="d", dtype="float32"), meant[:, 3], np.float32)
    assert ctx.read(path).columns == tuple("abcde")


@pytest.mark.parametrize("scale", [[0.5, 2.0], "half", NAN])
def test_a_scale_that_is_not_one_number(cpu, tmp_path, scale):
    path = save_hdf5(tmp_path / "x.h5", A, {"scale_factor": scale})
    with pytest.raises(mg.InvalidDataError, match=r"scale_factor.*decode=False"):
        cpu.read(path)
    same(cpu.read(path, decode=False), A)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("writer", ["zarr2", "zarr3", "h5netcdf"])
def test_as_xarray_reads_it(cpu, tmp_path, writer):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip(writer.rstrip("23"))
    holed, single = np.where(A == 8, NAN, A), np.float32
    cases = [
        (holed, {}),
        (holed, {"_FillValue": -9999.0}),
        (holed, {"dtype": "f4", "_FillValue": 1e20}),
        (holed + 1, {"dtype": "i2", "_FillValue": 0}),
        (holed, {"dtype": "i4", "missing_value": -1}),
        (holed, {"dtype": "i2", "_FillValue": -1, "scale_factor": 0.1, "add_offset": -3.0}),
        (holed, {"dtype": "i2", "_FillValue": -1, "scale_factor": single(0.1)}),
        (holed * 7, {"dtype": "i1", "_FillValue": -1, "_Unsigned": "true"}),
        (A.astype("i4"), {}),
        (A > 9, {}),
    ]
    coordinates = {"y": np.arange(7), "x": [*"abcde"], "height": 2.0, "lat": (("y", "x"), A)}
    for number, (values, encoding) in enumerate(cases):
        data = xarray.Dataset({"t": (("y", "x"), values)}, coordinates)
        if writer == "h5netcdf":
            data.to_netcdf(
                path := tmp_path / f"{number}.nc", engine=writer, encoding={"t": encoding}
            )
        else:
            path = tmp_path / f"{number}.zarr"
            data.to_zarr(path, zarr_format=int(writer[-1]), encoding={"t": encoding})
        expected = xarray.load_dataset(path, engine=writer.rstrip("23")).t.to_numpy()
        same(cpu.read(path), expected, expected.dtype)
    same(cpu.read(path, dataset="lat"), A)


def test_netcdf_coordinates_and_unwritten_cells(cpu, tmp_path):
    with h5py.File(path := tmp_path / "x.nc", "w") as file:
        found = file.create_dataset("t", (2, 2), "f4", fillvalue=9.969209968386869e36)
        found[0] = 1
        file.create_dataset("y", data=[10, 20]).make_scale("y")
        file["y"].attrs["bounds"], file["y_edges"] = np.bytes_("y_edges"), [[5, 15], [15, 25]]
        file.create_dataset("x", (2,), "f4").make_scale(
            "This is a netCDF dimension but not a netCDF variable.         2"
        )
        found.attrs["grid_mapping"], file["crs"] = "crs", 0
    same(cpu.read(path), [[1, 1], [NAN, NAN]], np.float32)
    same(cpu.read(path, dataset="y"), [10, 20])
    with pytest.raises(mg.InvalidDataError, match="no dataset 'x'"):
        cpu.read(path, dataset="x")


def test_a_netcdf_variable_with_records_still_to_come(embedded, tmp_path):
    with h5py.File(path := tmp_path / "x.nc", "w") as file:
        (time := file.create_dataset("time", data=np.arange(9), maxshape=(None,))).make_scale()
        time.attrs["_Netcdf4Dimid"] = 0
        found = file.create_dataset("t", data=A, maxshape=(None, 5), fillvalue=-1)
        found.dims[0].attach_scale(time)
        found.attrs["_FillValue"] = -1.0
    expected = np.vstack([A, np.full((2, 5), NAN)])
    same(embedded.read(path, parts=9), expected)
    same(embedded.read(path)[::-2, 1:], expected[::-2, 1:])


def test_netcdf_3_is_named(cpu, tmp_path):
    with scipy.io.netcdf_file(path := tmp_path / "x.nc", "w") as file:
        file.createDimension("x", 2)
    with pytest.raises(mg.InvalidDataError, match=r"netCDF-3.*nccopy"):
        cpu.read(path)


@contextmanager
def matlab_file(path):
    def add(name, values, matlab_class, **options):
        found = file.create_dataset(name, data=np.transpose(values), **options)
        found.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return found

    with h5py.File(path, "w", userblock_size=512) as file:
        yield file, add
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3), "compression": "gzip"}])
def test_matlab_as_matlab_shows_it(ctx, tmp_path, options):
    with matlab_file(path := tmp_path / "x.mat") as (_, add):
        add("A", A, "double", **options)
        add("#refs#/a", A, "double")
        add("title", np.array([[104, 105]], "u2"), "char")
    same(ctx.read(path, parts=3), A)
    same(ctx.read(path, order="C")[::-2, 1::2], A[::-2, 1::2])
    same(ctx.read(path, columns=[3, 0]), A[:, [3, 0]])
    same(ctx.read(path, decode=False), A.T)


def test_matlab_classes(cpu, tmp_path):
    with matlab_file(path := tmp_path / "x.mat") as (file, add):
        add("s/mask", (A > 9).astype("u1"), "logical")
        add("none", np.array([0, 3], "u8"), "single").attrs["MATLAB_empty"] = 1
        add("complex", np.zeros((2, 2), [("real", "f8"), ("imag", "f8")]), "double")
        add("char", np.array([[104, 105]], "u2"), "char")
        add("table", np.ones((1, 6), "u4"), "table")
        add("cell", np.array([[file["char"].ref]], h5py.ref_dtype), "cell", dtype=h5py.ref_dtype)
        file["sparse/data"], file["sparse/ir"], file["sparse/jc"] = [1.0], [0], [0, 1]
        file["sparse"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=4)
    same(cpu.read(path, dataset="s/mask"), A > 9, bool)
    same(cpu.read(path, dataset="none"), np.zeros((0, 3)), np.float32)
    for name in ("complex", "char", "table", "cell", "sparse"):
        with pytest.raises(mg.InvalidDataError, match=f"MATLAB {name} array"):
            cpu.read(path, dataset=name)


@pytest.mark.parametrize("options", [{"do_compression": True}, {"format": "4"}])
def test_older_matlab_files(ctx, tmp_path, options):
    scipy.io.savemat(path := tmp_path / "x.mat", {"A": A, "title": "hi"}, **options)
    same(ctx.read(path, parts=2)[::-1, 1:], A[::-1, 1:], np.float64)


def test_classes_of_older_matlab_files(cpu, tmp_path):
    odd = {"complex": A * 1j, "sparse": scipy.sparse.csc_array(A > 9), "struct": {"a": 1}}
    scipy.io.savemat(path := tmp_path / "x.mat", {"mask": A > 9, **odd})
    same(cpu.read(path, dataset="mask"), A > 9, bool)
    for name in odd:
        with pytest.raises(mg.InvalidDataError, match=f"MATLAB {name} array"):
            cpu.read(path, dataset=name)


@pytest.mark.parametrize("options", [{}, {"chunks": (3,), "compression": "gzip"}])
def test_a_table_of_fields(ctx, tmp_path, options):
    fields = [("a", ">i2"), ("tag", "S3"), ("v", "f4", 2), ("at", [("x", "f8"), ("y", "u1")])]
    table = np.zeros(7, [*fields, ("note", h5py.string_dtype())])
    table["a"], table["v"], table["note"] = A[:, 0], A[:, 1:3], "text"
    table["at"]["x"], table["at"]["y"] = A[:, 3:].T
    path = save_hdf5(tmp_path / "x.h5", table, **options)
    with pytest.raises(mg.InvalidDataError, match=r"exclude=\['tag', 'note'\]"):
        ctx.read(path)
    x = ctx.read(path, exclude=["tag", "note"], parts=2)
    assert x.columns == ("a", "v[0]", "v[1]", "at.x", "at.y")
    same(x, A, np.float64)
    same(x[::-2, ::-3], A[::-2, ::-3])
    same(ctx.read(path, columns="a"), A[:, 0], np.int32)
    same(ctx.read(path, columns="v"), A[:, 1:3], np.float32)
    same(ctx.read(path, columns=["at.y", 0, "a"]), A[:, [4, 0, 0]], np.int32)


def test_a_field_that_float64_would_round(cpu, tmp_path):
    path = save_hdf5(tmp_path / "x.h5", np.array([(2**53 + 1, 0.5)], [("id", "i8"), ("a", "f8")]))
    with pytest.raises(mg.InvalidDataError, match=r"'id'.*would round"):
        cpu.read(path).compute()
    same(cpu.read(path, columns="id"), [2**53 + 1], np.int64)
    same(cpu.read(path, dtype="float64"), [[2**53, 0.5]])


def test_a_pandas_store_is_refused(cpu, tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["df/table"] = np.zeros(3, [("index", "i8"), ("values_block_0", "f8", 2)])
        file["df"].attrs["pandas_type"] = np.bytes_("frame_table")
    for dataset in (None, "df", "/df/table"):
        with pytest.raises(mg.InvalidDataError, match=r"read_hdf\(path, 'df'\)"):
            cpu.read(path, dataset=dataset)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("r", {}),
        ("r", {"swmr": True}),
        ("r+", {"locking": True}),
        ("a", {"locking": False}),
        ("w", {"libver": "latest"}),
    ],
)
def test_a_file_that_this_process_has_open(ctx, tmp_path, mode, options):
    path = save_hdf5(tmp_path / "x.h5", A, chunks=(2, 2))
    with h5py.File(path, mode, **options) as file:
        if mode == "r":
            same(ctx.read(path, parts=2), A)
            return
        file["plain"] = A + 1
        (chunked := file.require_dataset("x", A.shape, A.dtype, chunks=(2, 2)))[...] = A + 2
        x, plain = ctx.read(path, dataset="x", parts=2), ctx.read(path, dataset="plain")
        same(x, A + 2)
        same(plain, A + 1)
        chunked[0] = 0
        same(ctx.read(path, dataset="x")[:2, 0], [0.0, 7])
        with pytest.raises(mg.InvalidDataError, match="has changed"):
            x.compute()


WRITER = """
import sys, h5py, numpy
file = h5py.File(sys.argv[1], "w", libver="latest")
for step in ("made", "flushed", "shared"):
    if step == "made":
        file.create_dataset("x", data=numpy.arange(35.0).reshape(7, 5), chunks=(2, 2))
    elif step == "flushed":
        file.flush()
    else:
        file.swmr_mode = True
    print(step, flush=True)
    sys.stdin.readline()
"""


def test_a_file_that_another_process_is_writing(cpu, tmp_path):
    command = [sys.executable, "-c", WRITER, path := tmp_path / "x.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"made\n"
        with pytest.raises(mg.InvalidDataError, match="open for writing in another program"):
            cpu.read(path)
        for step in (b"flushed\n", b"shared\n"):
            os.write(writer.stdin.fileno(), b"\n")
            assert writer.stdout.readline() == step
            same(cpu.read(path), A)


@pytest.mark.parametrize("name", ["virtual", "link"])
def test_values_in_another_file(ctx, tmp_path, name):
    other = save_hdf5(tmp_path / "other.h5", A, chunks=(2, 2))
    layout = h5py.VirtualLayout(A.shape, A.dtype)
    layout[...] = h5py.VirtualSource("other.h5", "x", A.shape)
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["link"] = h5py.ExternalLink("other.h5", "x")
    with h5py.File(other, "r+") as file:
        (found := file["x"])[...] = A + 1
        same(x := ctx.read(path, dataset=name), A + 1)
        found[...] = A
        file["more"] = A
    with pytest.raises(mg.InvalidDataError, match=r"other\.h5 has changed"):
        x.compute()


@pytest.mark.parametrize("name", ["soft/x", "/hard/x", "far/x"])
def test_a_dataset_in_a_linked_group(cpu, tmp_path, name):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["g/x"] = A
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["g/x"] = A
        file["soft"], file["hard"] = h5py.SoftLink("/g"), file["g"]
        file["far"] = h5py.ExternalLink("other.h5", "/g")
    same(cpu.read(path, dataset=name), A)


def test_a_raw_file_behind_a_dataset_is_watched(cpu, tmp_path):
    np.ones(4).tofile(raw := tmp_path / "raw.bin")
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (4,), "f8", external=[(str(raw), 0, 32)])
    same(x := cpu.read(path), np.ones(4))
    np.zeros(4).tofile(raw)
    with pytest.raises(mg.InvalidDataError, match=r"raw\.bin has changed"):
        x.compute()


def test_overwriting_hdf5_keeps_the_rest_of_the_file(cpu, tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.create_dataset("g/x", data=A.astype("i2")).attrs["scale_factor"] = 0.5
        file.attrs.update(title="trial", sizes=[1, 2], words=["a", "bc"], none=h5py.Empty("f4"))
        file["g"].attrs["place"] = np.bytes_("lab")
        file.create_group("notes/old").attrs["year"] = 2020
        file["later"] = h5py.SoftLink("/nowhere")
    mg.write(cpu.read(path) + 1, path, overwrite=True)
    same(cpu.read(path, dataset="g/x"), A / 2 + 1)
    with h5py.File(path) as file:
        assert file.attrs["title"] == "trial" and list(file.attrs["words"]) == ["a", "bc"]
        assert file["g"].attrs["place"] == b"lab" and file["notes/old"].attrs["year"] == 2020
        assert file.get("later", getlink=True).path == "/nowhere"


@pytest.mark.parametrize("version", [2, 3])
def test_a_path_inside_a_zarr_group(cpu, tmp_path, zarr, version):
    group = zarr.open_group(store := tmp_path / "x.zarr", mode="w", zarr_format=version)
    group.create_array("a", data=A, chunks=(2, 2), fill_value=0)
    group.create_array("g/b.npy", data=A + 1)
    same(cpu.read(store / "a"), A)
    same(cpu.read(store / "g"), A + 1)
    same(cpu.read(store, dataset="/g/b.npy"), A + 1)


ZARR_KINDS = {
    "2": {"zarr_format": 2},
    "2-nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "3": {},
    "3-sharded": {"shards": (2, 10)},
}


@pytest.mark.parametrize("kind", ZARR_KINDS)
@pytest.mark.parametrize("change", ["rewritten", "added", "deleted", "resized"])
def test_a_zarr_array_that_changes(ctx, tmp_path, zarr, kind, change):
    path = tmp_path / "x.zarr"
    array = zarr.create_array(path, shape=A.shape, dtype="f8", chunks=(2, 5), **ZARR_KINDS[kind])
    array[:6] = A[:6]
    same(x := ctx.read(path, parts=2), np.where(A < 30, A, 0))
    if change == "resized":
        array.resize((9, 5))
    else:
        rows = slice(6, 7) if change == "added" else slice(2, 4)
        array[rows] = 0 if change == "deleted" else A[rows] + 1
        same(x[:2], A[:2])
    for view in (x, x[::-3, ::-1]):
        with pytest.raises(mg.InvalidDataError, match="has changed"):
            view.compute()


def test_a_zarr_store_is_listed_once(cpu, tmp_path, zarr, monkeypatch):
    a = np.arange(1.0, 61).reshape(-1, 1)
    zarr.create_array(path := tmp_path / "x.zarr", data=a, chunks=(1, 1), zarr_format=2)
    x, calls = cpu.read(path, parts=30), []
    for name in ("stat", "scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda at, *a, real=real, **k: calls.append((real, at)) or real(at, *a, **k)
        )
    same(x, a)
    monkeypatch.undo()
    inside = [real for real, at in calls if str(at).startswith(str(path))]
    assert set(inside) == {os.stat} and len(inside) < 20 * (60 + 30)


def test_a_zarr_store_that_is_gone(cpu, tmp_path, zarr):
    zarr.create_array(path := tmp_path / "x.zarr", data=A)
    x = cpu.read(path)
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError, match="cannot see"):
        x.compute()
