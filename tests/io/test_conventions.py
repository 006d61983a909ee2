"""Missing cells as netCDF, xarray and NumPy mark them, and HDF5 values that lie in other files."""

import json
import shutil

import dask.array as da
import h5py
import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check

NAN = np.nan
A = np.arange(1.0, 13).reshape(4, 3)
FILLS = {
    **{"i2": -32767, "i4": -2147483647, "i8": -9223372036854775806},
    **{"u2": 65535, "u4": 4294967295, "u8": 18446744073709551614},
    **{"f4": 9.969209968386869e36, "f8": 9.969209968386869e36},
}


def as_netcdf(path, values, fill=None, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs["_NCProperties"] = "version=2"
        file.create_dataset("x", data=values, fillvalue=fill).attrs.update(attributes)
    return path


@pytest.mark.parametrize("kind", FILLS)
def test_netcdfs_default_fill_value_is_missing(embedded, tmp_path, kind):
    values = np.array([1, FILLS[kind]], kind)
    path = as_netcdf(tmp_path / "x.h5", values, values[1])
    check(embedded.read(path, dtype="float64"), [1, NAN])
    if kind[0] == "f":
        check(embedded.read(path), np.array([1, NAN], kind))
    else:
        with pytest.raises(mg.InvalidDataError, match=f"holds {FILLS[kind]}.*dtype='float64'"):
            embedded.read(path).compute()
        x = embedded.read(as_netcdf(path, values[:1], values[1]))
        assert (x.dtype.kind, x.compute().tolist()) == ("i", [1])


def test_where_the_default_fill_value_is_an_ordinary_one(cpu, tmp_path):
    values = np.int16([-32767, 7])
    check(cpu.read(as_netcdf(tmp_path / "a.nc", np.uint8([255]), 255)), np.int32([255]))
    check(cpu.read(as_netcdf(tmp_path / "b.nc", values, _FillValue=7)), np.float32([-32767, NAN]))
    check(cpu.read(as_netcdf(tmp_path / "c.nc", values), decode=False), np.int32(values))
    with h5py.File(path := tmp_path / "plain.h5", "w") as file:
        file.create_dataset("x", data=values, fillvalue=-32767)
    check(cpu.read(path), np.int32(values))


RANGES = [
    ("f4", {"valid_range": [2, 3]}, [NAN, 2, 3, NAN]),
    ("f8", {"valid_min": 2.5}, [NAN, NAN, 3, 4]),
    ("i4", {"valid_max": 2}, [1, 2, NAN, NAN]),
    ("i4", {"valid_range": [2, 4], "valid_max": 2}, [NAN, 2, 3, 4]),
    ("i2", {"valid_min": 2.5}, [1, 2, 3, 4]),
    ("i2", {"valid_range": np.int16([2, 3]), "scale_factor": 10.0}, [NAN, 20, 30, NAN]),
]


@pytest.mark.parametrize(("kind", "attributes", "wanted"), RANGES)
def test_a_value_outside_the_valid_range_is_missing(cpu, tmp_path, kind, attributes, wanted):
    path = as_netcdf(tmp_path / "x.nc", np.arange(1, 5, dtype=kind), **attributes)
    check(cpu.read(path, dtype="float64"), np.float64(wanted))


def test_a_range_in_unpacked_units_masks_no_packed_value(cpu, tmp_path):
    path = as_netcdf(tmp_path / "x.nc", np.int16([1]), add_offset=200.0, valid_range=[150.0, 350])
    check(cpu.read(path), [201.0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*FILLS, "i1", "u1"])
@pytest.mark.parametrize("fill", [None, False, 3])
def test_the_same_cells_are_missing_as_in_netcdf4(cpu, tmp_path, kind, fill):
    netcdf = pytest.importorskip("netCDF4")
    cases = [{}, {"missing_value": 2}, *(attributes for _, attributes, _ in RANGES)]
    with netcdf.Dataset(path := tmp_path / "x.nc", "w") as file:
        file.createDimension("n", None)
        for number, attributes in enumerate(cases):
            variable = file.createVariable(f"v{number}", kind, "n", fill_value=fill)
            variable[:] = np.ma.masked_equal(np.arange(5, dtype=kind), 0)
            variable.setncatts(attributes)
    with netcdf.Dataset(path) as file:
        wanted = {name: x[:].astype(np.float64).filled(NAN) for name, x in file.variables.items()}
    for name, values in wanted.items():
        check(cpu.read(path, dataset=name, dtype="float64"), values)


def test_xarrays_missing_time_in_zarr(cpu, tmp_path):
    times = np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[ns]")
    data = pytest.importorskip("xarray").Dataset({"t": ("n", times)})
    data.to_zarr(path := tmp_path / "x.zarr", consolidated=False)
    with pytest.raises(mg.InvalidDataError, match="marks a missing cell"):
        cpu.read(path).compute()
    check(cpu.read(path, dtype="float64"), [0, NAN, 2])


def test_rectilinear_chunks_in_zarr(cpu, tmp_path):
    group = pytest.importorskip("zarr").open_group(path := tmp_path / "x.zarr")
    group.create_array("even", data=A), group.create_array("uneven", data=A)
    grid = {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": [[1, 3], 3]}}
    file = path / "uneven" / "zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chunk_grid": grid}))
    for folder, dataset in ((path, None), (path, "uneven"), (file.parent, None)):
        with pytest.raises(mg.InvalidDataError, match="uneven has rectilinear chunks"):
            cpu.read(folder, dataset=dataset)
    check(cpu.read(path, dataset="even"), A)


def test_a_masked_cell_is_nan(embedded):
    masked = np.ma.masked_equal(np.int32([[1, 2], [3, 4]]), 2)
    for values in (masked, list(masked), masked.astype(float), da.from_array(masked * 1.0)):
        check(embedded.asarray(values), [[1, NAN], [3, 4]])
    records = np.ma.array([(1, 2.0)], [("a", "i4"), ("b", "f8")], mask=[(True, False)])
    check(embedded.asarray(records), [[NAN, 2]])
    check(embedded.asarray(masked[1]), np.int32([3, 4]))
    check(embedded.asarray(da.from_array(masked), dtype=float), [[1, NAN], [3, 4]])
    for call in (
        lambda: embedded.asarray(da.from_array(masked)),
        lambda: embedded.asarray(masked, dtype=int),
        lambda: np.where(masked > 1, embedded.ones(2), 0),
    ):
        with pytest.raises(mg.InvalidDataError, match=r"nan"):
            call()


def save(path, values=A, name="x", **options):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset(name, data=values, **options)
    return path


def virtual(path, source, rows=slice(None)):
    path.parent.mkdir(exist_ok=True)
    whole = h5py.VirtualSource(str(source), "x", A.shape)
    layout = h5py.VirtualLayout(A[rows].shape, A.dtype)
    layout[...] = whole if rows == slice(None) else whole[rows]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


@pytest.mark.parametrize("rows", [slice(None), slice(1, 4, 2)])
@pytest.mark.parametrize("nested", [False, True])
def test_a_virtual_datasets_source_must_hold_its_values(cpu, tmp_path, rows, nested):
    path, source = virtual(tmp_path / "v.h5", "s.h5", rows), tmp_path / "s.h5"
    if nested:
        virtual(source, source := tmp_path / "deep.h5")
    for spoil, message in (
        (lambda: None, "needs the missing file"),
        (lambda: save(source, name="y"), "needs the dataset 'x'"),
        (lambda: save(source, A[:3]), r"whose shape \(3, 3\) gives"),
    ):
        spoil()
        with pytest.raises(mg.InvalidDataError, match=message):
            cpu.read(path)
    save(source)
    check(x := cpu.read(path), A[rows])
    save(source, -A)
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.compute()


def test_a_virtual_dataset_whose_folder_was_moved(ctx, tmp_path):
    virtual(tmp_path / "old" / "v.h5", save(tmp_path / "old" / "s.h5"))
    shutil.move(tmp_path / "old", tmp_path / "new")
    check(ctx.read(tmp_path / "new" / "v.h5", parts=2) + 0, A)


def test_sources_named_from_the_working_folder(ctx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "data" / "s.h5")
    path = virtual(tmp_path / "views" / "v.h5", "data/s.h5")
    with pytest.raises(mg.InvalidDataError, match="where workers would not look"):
        ctx.read(virtual(tmp_path / "views" / "nested.h5", "v.h5"))
    x = ctx.read(path, parts=2)
    monkeypatch.chdir(tmp_path / "views")
    check(x + 0, A)


def test_a_source_that_this_process_has_open(cpu, tmp_path):
    path = virtual(tmp_path / "v.h5", source := save(tmp_path / "s.h5"))
    for mode, locking in (("r", None), ("r", False), ("r+", True)):
        with h5py.File(source, mode, locking=locking):
            check(cpu.read(path), A)


def unlimited(path, names):
    """A column for each source, of as many rows as the longest has."""
    more, plan = h5py.h5s.UNLIMITED, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space = h5py.h5s.create_simple((0, len(names)), (more, len(names)))
    for column, name in enumerate(names):
        source = h5py.h5s.create_simple((2,), (more,))
        if "%b" in name:
            space.select_hyperslab((0, column), (more, 1), (2, 1), (2, 1))
        else:
            space.select_hyperslab((0, column), (more, 1))
            source.select_hyperslab((0,), (more,))
        plan.set_virtual(space, name.encode(), b"x", source)
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_DOUBLE, space, plan)
    return path


def test_a_virtual_dataset_with_no_end(cpu, tmp_path):
    path = unlimited(tmp_path / "v.h5", ["a.h5", "b-%b.h5"])
    save(tmp_path / "a.h5", A[:, 0])
    save(tmp_path / "b-0.h5", A[:2, 1])
    with pytest.raises(mg.InvalidDataError, match=r"missing file .*b-1\.h5"):
        cpu.read(path)
    save(tmp_path / "b-1.h5", A[2:, 1])
    check(cpu.read(path), A[:, :2])
    save(tmp_path / "a.h5", A[:3, 0])
    with pytest.raises(mg.InvalidDataError, match=r"needs 4 values .* gives 3"):
        cpu.read(path)


def test_a_raw_file_is_found_from_the_working_folder_and_must_be_whole(ctx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = save(tmp_path / "in" / "x.h5", external=[("raw.bin", 0, h5py.h5f.UNLIMITED)])
    check(ctx.read(path, parts=2) + 0, A)
    A[:3].tofile("raw.bin")
    with pytest.raises(mg.InvalidDataError, match=r"needs 96 bytes of .*raw\.bin, which has 72"):
        ctx.read(path)
