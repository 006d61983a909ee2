import tracemalloc
import zipfile
from itertools import product

import numpy as np
import pytest

import mgdense as mg
from mgdense.io.common.requests import ReadRequest
from mgdense.io.npy import npy, npz
from mgdense.io.storage.versions import FileVersion
from mgdense.tuning import Tuning
from tests.helpers import check, check_all, each_layout, sample


@each_layout
def test_write_then_read(ctx, layout, tmp_path):
    a, path = sample(dtype=np.float32), tmp_path / "x.npy"
    mg.write(ctx.asarray(a, **layout) * 2, path)
    check(np.load(path), a * 2, exact=True)
    x = ctx.read(path, **layout)
    check(x, a * 2, exact=True)
    check(x[20:3:-2, 1::3], a[20:3:-2, 1::3] * 2, exact=True)
    assert [file.name for file in tmp_path.iterdir()] == ["x.npy"]


@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 3), (3, 0), (70_000, 2)])
def test_edge_shapes(ctx, shape, tmp_path):
    a, path = sample(shape), tmp_path / "x.npy"
    mg.write(ctx.asarray(a, partition="cols", parts=2), path)
    check(np.load(path), a, exact=True)
    check(ctx.read(path), a, exact=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("saved", "read"), [(">f8", "f8"), (">i2", "i4"), ("f2", "f4"), ("u1", "i4"), ("?", "?")]
)
def test_files_of_other_types(embedded, saved, read, order, tmp_path):
    a = np.asarray(np.arange(40).reshape(8, 5) % 7, saved, order=order)
    np.save(tmp_path / "x.npy", a)
    x = embedded.read(tmp_path / "x.npy", parts=3)
    assert x.order == order
    check(x, a.astype(read), exact=True)


def test_nothing_is_overwritten_unasked_or_by_a_failed_write(ctx, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, sample())
    x = ctx.read(path, parts=2)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        mg.write(x, path)
    with pytest.raises(ZeroDivisionError):
        mg.write(x.map_blocks(lambda block: 1 // 0), path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    mg.write(x + 1, path, overwrite=True)
    check(np.load(path), sample() + 1, exact=True)
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.compute()


def test_reducing_a_lazy_read_holds_no_copy_on_the_cpu(cpu, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4000, 1000)))
    x = cpu.read(tmp_path / "x.npy")
    tracemalloc.start()
    total, peak = float(x.sum()), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, peak < x.nbytes / 10) == (4e6, True)
    kept = x.persist()
    np.load(tmp_path / "x.npy", mmap_mode="r+")[:] = 0
    assert float(kept.sum()) == 4e6


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("gap", "scratch"), [(32 << 10, 1 << 20), (40, 400), (8, 48)])
def test_any_region_is_read(order, gap, scratch, tmp_path):
    request = ReadRequest(tuning=Tuning(gap_bytes=gap, read_scratch_bytes=scratch))
    a = np.asarray(sample((19, 17)), order=order)
    np.save(tmp_path / "x.npy", a)
    np.savez_compressed(tmp_path / "x.npz", a)
    sources = [npy.open_source(FileVersion.of(tmp_path / "x.npy"), request)]
    sources.append(npz.open_source(FileVersion.of(tmp_path / "x.npz"), request))
    cuts = np.s_[:, 2:15, 4:5, ::2, 1::7, ::-1, 15:1:-3, 3:3]
    outs = [("f8", "C"), ("f8", "F"), ("f4", order)]
    for source, rows, cols, (dtype, wanted) in product(sources, cuts, cuts, outs):
        out = np.empty(a[rows, cols].shape, dtype, wanted)
        source.read_into((range(19)[rows], range(17)[cols]), out)
        assert np.array_equal(out, a[rows, cols].astype(dtype))


@pytest.mark.parametrize("order", "CF")
def test_a_block_that_stays_in_its_file_gives_the_same_bits(ctx, order, tmp_path):
    a = np.asarray(sample((2500, 1800)), order=order)
    np.save(tmp_path / "x.npy", a)
    x = ctx.read(tmp_path / "x.npy", parts=(2499, 1))

    def results(v):
        return mg.compute(
            v.sum(axis=0),
            v.T.max(axis=0),
            (v[::-1, 1:] * 2).sum(axis=1),
            (v[:1800] - v[:1800].T).max(axis=1),
            (v - v[3])[:, -1],
            v @ np.ones(1800),
        )

    for lazy, stored in zip(results(x), results(x.persist()), strict=True):
        check(lazy, stored, exact=True)
    check(x[::-1, :0:-1].compute(), a[::-1, :0:-1], exact=True)
    np.save(tmp_path / "v.npy", vector := a.ravel())
    check(ctx.read(tmp_path / "v.npy", parts=1)[::-2] + 1, vector[::-2] + 1, exact=True)


each_archive = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


@each_archive
def test_members_of_an_archive(ctx, save, tmp_path):
    a, path = sample(), tmp_path / "x.npz"
    members = {"c": a, "f": np.asfortranarray(a), "v": a[0], "s": a[0, 0], "none": a[:0]}
    save(path, **members, swapped=np.arange(5, dtype=">i2"))
    check_all([(ctx.read(path, dataset=name), x) for name, x in members.items()], exact=True)
    check(ctx.read(path, dataset="swapped.npy"), np.arange(5, dtype="i4"))
    for name, partition in product("cf", ("rows", "cols")):
        x = ctx.read(path, dataset=name, partition=partition, parts=3)
        check_all([(x, a), (x[20:3:-2, 1::3], a[20:3:-2, 1::3])], exact=True)
    save(path, a)
    check(ctx.read(path, columns=[4, 1]), a[:, [4, 1]], exact=True)


@each_archive
def test_archives_that_cannot_be_read(cpu, save, tmp_path):
    save(path := tmp_path / "x.npz", X=sample(), objects=np.array([{}]), cube=np.ones((2, 2, 2)))
    with pytest.raises(mg.InvalidDataError, match=r"'X', 'objects', 'cube'.*dataset="):
        cpu.read(path)
    with pytest.raises(mg.InvalidDataError, match=r"objects.npy in .*x.npz holds pickled"):
        cpu.read(path, dataset="objects")
    with pytest.raises(mg.ShapeError, match="3-D"):
        cpu.read(path, dataset="cube")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("short.npy", archive.read("X.npy")[:-8])
    with pytest.raises(mg.InvalidDataError, match="truncated"):
        cpu.read(path, dataset="short")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(mg.InvalidDataError, match=r"x.npz is damaged"):
        cpu.read(path)


def test_a_flipped_bit_in_a_compressed_member_is_found(cpu, tmp_path):
    np.savez_compressed(path := tmp_path / "x.npz", sample((4000, 9)))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(mg.InvalidDataError, match="damaged"):
        cpu.read(path, parts=4)[:, :3].compute()
