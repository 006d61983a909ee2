"""Compressed text."""

import gzip

import numpy as np
import pyarrow as pa
import pytest

import mgdense as mg
from tests.helpers import check

VALUES = np.arange(400.0).reshape(-1, 2) / 4
TEXT = ("a,b,kind\n" + "".join(f'{a},{b},"x\n{int(a) % 2}"\n' for a, b in VALUES)).encode()
CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4", "br": "brotli"}


@pytest.fixture(params=CODECS)
def packed(request, tmp_path):
    path = tmp_path / f"x.csv.{request.param}"
    with pa.output_stream(path, compression=CODECS[request.param]) as file:
        file.write(TEXT)
    return path


def test_each_compression_is_read(cpu, packed):
    check(x := cpu.read(packed, exclude="kind"), VALUES, exact=True)
    assert x.columns == ("a", "b")


def test_a_file_that_was_cut_short_is_refused(cpu, packed):
    packed.write_bytes(packed.read_bytes()[:-3])
    with pytest.raises(mg.InvalidDataError, match=f"{packed.name} is damaged"):
        cpu.read(packed, exclude="kind")


def test_pieces_are_read_in_any_order(ctx, tmp_path, tune):
    tune(ctx, text_piece_bytes=301, parsed_share=0)
    (path := tmp_path / "x.csv.gz").write_bytes(gzip.compress(TEXT))
    x = ctx.read(path, exclude="kind", parts=(70, 0, 130))
    check(x, VALUES, exact=True)
    check(x[::-7], VALUES[::-7], exact=True)
    check(ctx.read_labels(path, "kind")[0], VALUES[:, 0] // 1 % 2, exact=True)


def test_a_file_that_was_appended_to_is_read_to_its_end(cpu, tmp_path):
    (path := tmp_path / "X.TSV.GZ").write_bytes(gzip.compress(b"1\t2\n") + gzip.compress(b"3\t4"))
    check(cpu.read(path), [[1.0, 2], [3, 4]], exact=True)


def test_format_settles_another_suffix(cpu, tmp_path):
    np.savetxt(path := tmp_path / "x.dat.gz", VALUES)
    with pytest.raises(mg.InvalidDataError, match="format="):
        cpu.read(path)
    check(cpu.read(path, format="csv"), VALUES, exact=True)


@pytest.mark.parametrize("suffix", [*CODECS, "GZ"])
def test_an_empty_part_is_passed_over(cpu, tmp_path, suffix):
    for name, text in (("a", b""), ("b", b"x,y\n1,2\n")):
        with pa.output_stream(tmp_path / f"{name}.csv.{suffix}", CODECS[suffix.lower()]) as file:
            file.write(text)
    assert cpu.read(tmp_path / f"*.csv.{suffix}").compute().tolist() == [[1, 2]]
