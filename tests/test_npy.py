import tracemalloc

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, each_layout, sample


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
