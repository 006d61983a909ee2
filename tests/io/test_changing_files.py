"""Files that change under their arrays, and copies of them on other hosts."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import mgdense as mg
from mgdense.io.common.raw import RawSource
from mgdense.io.storage.versions import FileVersion
from tests.helpers import check, sample

LARGE = (2400, 1000)
"""Too large to be compared in full, or to be read in one piece."""
each_size = pytest.mark.parametrize("shape", [(300, 100), LARGE], ids=["small", "large"])


def one_cell_off(shape):
    a = np.ones(shape)
    a[shape[0] // 2, 7] = 2
    return a


def keep_times(path, like):
    os.utime(path, ns=(like.st_atime_ns, like.st_mtime_ns))


def rewrite(path, values):
    with path.open("r+b") as file:
        np.save(file, values)


def rewrite_and_backdate(path, values):
    before = path.stat()
    rewrite(path, values)
    keep_times(path, before)


def replace_and_backdate(path, values):
    np.save(other := path.with_name("other.npy"), values)
    keep_times(other, path.stat())
    other.replace(path)


def shorten(path, values):
    np.save(path, values[:1])


each_change = pytest.mark.parametrize(
    "change", [rewrite, rewrite_and_backdate, replace_and_backdate, shorten]
)


@each_size
@each_change
def test_a_change_of_one_cell_is_seen(ctx, change, shape, tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(shape))
    x = ctx.read(path, parts=2)
    change(path, one_cell_off(shape))
    with pytest.raises(mg.InvalidDataError, match=r"x.npy has changed.*persist\(\) the array"):
        x.mean().compute()


@each_change
@pytest.mark.parametrize("parts", [1, 3])
def test_a_change_while_a_block_is_read(embedded, change, parts, tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", np.ones(LARGE))
    x, fill = embedded.read(path, parts=parts), RawSource.fill

    def fill_and_change(source, region, out):
        fill(source, region, out)
        if region[0].start == 0:
            change(path, one_cell_off(LARGE))

    monkeypatch.setattr(RawSource, "fill", fill_and_change)
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.mean().compute()


def test_a_change_between_blocks_leaves_those_that_were_read(embedded, tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(LARGE))
    sums = []

    def truncate(block):
        if len(block) > 1:
            np.save(path, np.zeros(1))
            sums.append(float(block.sum()))
        return block

    # A GPU reads one block ahead, so the second may be whole before the change, but not the third.
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        embedded.read(path, parts=(2398, 1, 1)).map_blocks(truncate).sum().compute()
    assert sums == [2398 * 1000]


def test_old_bytes_that_are_back_by_the_end_of_a_read(cpu, tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", np.ones(9))
    x, fill = cpu.read(path), RawSource.fill

    def fill_from_another_version(source, region, out):
        rewrite(path, np.zeros(9))
        fill(source, region, out)
        rewrite(path, np.ones(9))

    monkeypatch.setattr(RawSource, "fill", fill_from_another_version)
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.compute()


def test_a_write_through_a_map_that_was_open_before(ctx, tmp_path):
    mapped = np.lib.format.open_memmap(path := tmp_path / "x.npy", "w+", float, LARGE)
    mapped[:] = 1
    x = ctx.read(path)
    mapped[1200:] = 2
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.mean().compute()


def test_a_link_that_is_turned_to_an_older_file(ctx, tmp_path):
    np.save(tmp_path / "old.npy", one_cell_off(LARGE))
    np.save(tmp_path / "new.npy", np.ones(LARGE))
    (link := tmp_path / "x.npy").symlink_to("new.npy")
    x = ctx.read(link)
    link.unlink()
    link.symlink_to("old.npy")
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.mean().compute()


@each_size
def test_a_new_mode_or_link_is_no_change_and_hides_none(ctx, shape, tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(shape))
    x = ctx.read(path)
    path.chmod(0o600)
    assert float(x.mean()) == 1
    os.link(path, tmp_path / "link")
    assert float(x.max()) == 1
    rewrite_and_backdate(path, one_cell_off(shape))
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.sum().compute()


def test_a_small_file_may_be_replaced_by_its_copy(ctx, tmp_path):
    np.save(path := tmp_path / "x.npy", a := sample((300, 100)))
    x = ctx.read(path)
    shutil.copyfile(path, tmp_path / "copy").replace(path)
    check(x, a, exact=True)


@pytest.fixture
def hosts(cluster, tmp_path, monkeypatch):
    """A folder whose name means one place to the client and another to the workers."""
    (here := tmp_path / "client").mkdir(), (there := tmp_path / "workers").mkdir()
    monkeypatch.chdir(here)
    before = cluster.client.run(os.getcwd)
    cluster.client.run(os.chdir, there)
    yield Path("/proc/self/cwd"), there
    for worker, folder in before.items():
        cluster.client.run(os.chdir, folder, workers=[worker])


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".zarr", ".parquet"])
def test_an_identical_copy_on_each_host_is_read(cpu, cluster, hosts, suffix, tmp_path):
    folder, there = hosts
    mg.write(cpu.asarray(a := sample((60_000, 10)), parts=2), path := folder / f"x{suffix}")
    shutil.copytree(tmp_path / "client", there, copy_function=shutil.copyfile, dirs_exist_ok=True)
    check(cluster.read(path, parts=2).persist(), a, exact=True)


@each_size
def test_another_file_on_a_host_is_refused_until_it_is_mended(cluster, hosts, shape):
    folder, there = hosts
    np.save(path := folder / "x.npy", np.ones(shape))
    np.save(there / "x.npy", np.zeros(shape) if shape == LARGE else one_cell_off(shape))
    with pytest.raises(mg.InvalidDataError, match=r"the worker on .* has another file"):
        cluster.read(path).persist()
    np.save(there / "x.npy", np.ones(shape))
    x = cluster.read(path)
    assert float(x.persist().mean()) == 1
    rewrite_and_backdate(there / "x.npy", one_cell_off(shape))
    with pytest.raises(mg.InvalidDataError, match="has changed"):
        x.persist()


def test_a_folder_is_checked_only_for_being_a_folder(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    version = FileVersion.of(folder)
    (folder / "new").touch()
    assert version.check() is None
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="cannot see this path"):
        version.check()


def test_a_pipe_is_refused_without_waiting(cpu, tmp_path):
    os.mkfifo(path := tmp_path / "x.npy")
    with pytest.raises(mg.InvalidDataError, match="is a pipe"):
        cpu.read(path)


def test_a_lost_block_whose_file_has_changed_or_gone(tmp_path):
    for name in ("x.npy", "y.npy"):
        np.save(tmp_path / name, np.ones((400, 400)))
    with mg.Context.local(1, device="cpu") as ctx:
        x, y = ((ctx.read(tmp_path / name) * 2).persist() for name in ("x.npy", "y.npy"))
        np.save(tmp_path / "x.npy", np.zeros((400, 400)))
        (tmp_path / "y.npy").rename(tmp_path / "z.npy")
        os.kill(*ctx.client.run(os.getpid).values(), signal.SIGKILL)
        for array in (x, x + ctx.read(tmp_path / "z.npy")):
            with pytest.raises(mg.InvalidDataError, match=r"not be read again: .*x.npy") as raised:
                array.sum().compute()
            assert "persist" not in str(raised.value)
        with pytest.raises(FileNotFoundError, match=r"could not be read again: .*y.npy"):
            y.sum().compute()
