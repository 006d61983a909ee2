"""Text that would lose a value or gain a row is refused, and text like it is read."""

import gzip

import numpy as np
import pytest

import mgdense as mg
from mgdense.io.text import records
from tests.helpers import check
from tests.io.text import test_rows

saved = test_rows.saved


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n17,5,80\n44,9,1\n",
        "1,2,3,4\n17,25,80,93\n",
        "1,2,3,4,5\n3,3,3,3,3\n2,5,1,1,4\n",
        "1,2,3\n0.5,0.3,0.1\n0.1,0.7,0.3\n0.2,0.2,0.9\n",
        "2019,2020\n2001,1950\n2010,2000\n",
        "400,410,420,430\n512,380,977,401\n",
        "0.1,0.2,0.3,0.4\n0.7,0.1,0.5,0.2\n",
    ],
)
def test_even_steps_above_other_numbers_need_the_header_option(cpu, saved, tmp_path, text):
    with pytest.raises(mg.InvalidDataError, match="header=True or False"):
        cpu.read(path := saved(text))
    check(cpu.read(path, header=True), (a := np.loadtxt(path, delimiter=","))[1:], exact=True)
    mg.write(cpu.read(path, header=False), tmp_path / "own.csv")
    check(cpu.read(tmp_path / "own.csv"), a, exact=True)


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n4,5,6\n",
        "1,2,3\n4,,9\n",
        "1,2,3\n10,20,30\n7,1,8\n",
        "1,2,3,4\n",
        "1,2\n7,5\n",
        "3,4,5\n7,1,8\n",
        "5,5,5,5\n7,1,8,2\n",
        "2019,2020\n1990,1991\n",
    ],
)
def test_even_steps_among_rows_like_them_are_data(cpu, saved, text):
    assert len(cpu.read(saved(text))) == text.count("\n")


@pytest.mark.parametrize("cell", ["1e999", "-2.5E+308", "9" * 400, f"{10**400:,}"], ids=range(4))
@pytest.mark.parametrize("dtype", [None, "float64", "float32"])
@pytest.mark.parametrize("wide", [2, 2000])
def test_a_number_beyond_float64_is_refused(cpu, saved, cell, dtype, wide, tune):
    tune(cpu, wide_text_columns=wide)
    path = saved("a;b\n" + "inf;1.5\n" * 500 + f"-inf;{cell}\n")
    options = {"dtype": dtype, "thousands": "," if "," in cell else None}
    with pytest.raises(mg.InvalidDataError, match=r"'b' holds .* does not fit float64"):
        cpu.read(path, **options)
    assert np.isinf(cpu.read(path, columns="a", **options).compute()).all()


def test_infinity_beside_the_largest_numbers_is_read(cpu, saved):
    check(cpu.read(saved("a\ninf\n1.7e308\n"))[:, 0], [np.inf, 1.7e308], exact=True)


def test_checking_large_values_does_not_unpack_a_file_again(cpu, tmp_path, monkeypatch, tune):
    opened, open_text = [], records.open_text
    monkeypatch.setattr(records, "open_text", lambda x: opened.append(x) or open_text(x))
    tune(cpu, text_piece_bytes=100)
    (path := tmp_path / "x.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"inf,1e30\n" * 2000))
    check(cpu.read(path, parts=1), [[np.inf, 1e30]] * 2000, exact=True)
    assert len(opened) < 20
