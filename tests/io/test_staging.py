"""Writers that share a file, and writes that fail."""

import errno
import fcntl
import os
import resource
from contextlib import contextmanager

import numpy as np
import pytest

import mgdense as mg
from mgdense.io.common.raw import RawSink
from mgdense.io.storage.pages import PAGE_BYTES
from tests.helpers import check, sample

each_format = pytest.mark.parametrize("suffix", [".npy", ".h5", ".zarr", ".parquet", ".csv"])


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("layout", [("rows", (1, 0, 3, 2)), ("cols", (20_001, 3, 29_996))])
def test_no_page_has_two_writers(embedded, layout, order, suffix, tmp_path, monkeypatch):
    writer, writers, pwrite, write = ["client"], {0: {"client"}}, os.pwrite, RawSink.write

    def watched_pwrite(file, data, start):
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        for page in range(start // PAGE_BYTES, (start + len(data) - 1) // PAGE_BYTES + 1):
            writers.setdefault(page, set()).add(writer[-1])
        return pwrite(file, data, start)

    def write_twice(sink, block, pieces):
        writer.append(block)
        write(sink, block, pieces := list(pieces))
        write(sink, block, pieces)
        writer.pop()

    monkeypatch.setattr(os, "pwrite", watched_pwrite)
    monkeypatch.setattr(RawSink, "write", write_twice)
    a, path = sample((6, 50_000)), tmp_path / f"x{suffix}"
    mg.write(embedded.asarray(a, partition=layout[0], parts=layout[1], order=order), path)
    check(embedded.read(path), a, exact=True)
    assert len(writers) > a.nbytes // PAGE_BYTES
    assert {len(found) for found in writers.values()} == {1}
    assert list(tmp_path.iterdir()) == [path]


def limit_files(size):
    _, hard = before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    return before[0]


@contextmanager
def files_limited(ctx):
    """On the workers alone, if there are any."""
    run = ctx.client.run if ctx.client else lambda call, size: {"here": call(size)}
    before = run(limit_files, 1 << 20)
    try:
        yield
    finally:
        run(limit_files, max(before.values()))


def check_names(error, target):
    assert str(target) in str(error) and ".partial" not in str(error)


@each_format
def test_a_file_size_limit_names_the_target(ctx, suffix, tmp_path):
    x, path = ctx.random((100_000, 4), seed=0, parts=2).persist(), tmp_path / f"x{suffix}"
    with files_limited(ctx), pytest.raises(OSError, match="File too large") as raised:
        mg.write(x, path)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert not any(tmp_path.iterdir())


@each_format
def test_a_folder_that_takes_no_files_names_the_target(cpu, suffix, tmp_path):
    for path in (f"/proc/x{suffix}", tmp_path / "missing" / f"x{suffix}"):
        with pytest.raises(FileNotFoundError) as raised:
            mg.write(cpu.ones((4, 2)), path)
        check_names(raised.value, path)


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anywhere")
def test_no_permission_names_the_target(cpu, tmp_path):
    tmp_path.chmod(0o500)
    with pytest.raises(PermissionError) as raised:
        mg.write(cpu.ones((4, 2)), tmp_path / "x.npy")
    check_names(raised.value, tmp_path / "x.npy")


@each_format
def test_a_staging_folder_that_is_removed_names_the_target(ctx, suffix, tmp_path):
    def remove_staging(block):
        for folder in tmp_path.glob(".*.partial"):
            folder.rename(tmp_path / "removed")
        return block

    x = ctx.ones((400, 400), parts=1).map_blocks(remove_staging)
    with pytest.raises(FileNotFoundError) as raised:
        mg.write(x, path := tmp_path / f"x{suffix}")
    check_names(raised.value, path)


def test_an_error_about_another_file_keeps_its_name(ctx, tmp_path):
    np.save(source := tmp_path / "source.npy", np.ones((400, 400)))
    x = ctx.read(source)
    source.unlink()
    with pytest.raises(FileNotFoundError) as raised:
        mg.write(x, tmp_path / "x.npy")
    assert raised.value.filename == str(source)


def test_the_longest_name_can_be_written(cpu, tmp_path):
    mg.write(cpu.ones(3), path := tmp_path / ("\N{GRINNING FACE}" * 62 + ".npy"))
    check(np.load(path), np.ones(3))
