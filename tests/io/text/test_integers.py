"""An integer in text is exact, or the error says why."""

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check

LONG = 2**53 + 1


@pytest.fixture
def saved(tmp_path):
    def saved(*lines, name="x.csv"):
        (path := tmp_path / name).write_text("\n".join([*lines, ""]))
        return path

    return saved


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (f"{LONG}", {}),
        (f" -{LONG}", {}),
        (f"+{LONG}.0", {}),
        (f"{LONG},00", {"decimal": ","}),
        (f"{LONG:,}", {"thousands": ","}),
        (f"{2**64 - 1}", {}),
        (f"{10**30 + 1}", {}),
        ("1750000000000001000", {}),  # a time in nanoseconds, and also a float's shortest digits
    ],
)
@pytest.mark.parametrize("above", [0, 500])
@pytest.mark.parametrize("wide", [2, 2000])
def test_a_long_integer_is_refused_in_any_row(cpu, saved, cell, options, above, wide, tune):
    tune(cpu, wide_text_columns=wide)
    path = saved("x;id", *["1e300;7"] * above, f"inf;{cell}", "NA;")
    with pytest.raises(mg.InvalidDataError, match=r"'id' holds .*float64 would round"):
        cpu.read(path, **options)
    assert cpu.read(path, dtype="float64", **options).shape == (above + 2, 2)
    assert cpu.read(path, exclude="id", **options).shape == (above + 2, 1)


@pytest.mark.parametrize("first", [1, LONG])
def test_a_long_integer_in_any_part_is_exact_or_refused(ctx, saved, first):
    saved("id", *[f"{first}"] * 500, name="a.csv")
    folder = saved("id", *["2"] * 500, f"{LONG}", name="b.csv").parent
    with pytest.raises(mg.InvalidDataError, match="float64 would round"):
        ctx.read(folder)
    check(ctx.read(folder, dtype="int64")[:, 0], [first] * 500 + [2] * 500 + [LONG], exact=True)


def test_a_table_of_long_integers_is_int64(cpu, saved, tmp_path):
    a = np.array([[2**63 - 1, 1], [-(2**63), 1_750_000_000_000_001_000]])
    mg.write(cpu.asarray(a), tmp_path / "own.csv")
    check(cpu.read(tmp_path / "own.csv"), a, exact=True)
    check(cpu.read(saved("a;b", f"{LONG:,};1"), thousands=","), [[LONG, 1]], exact=True)


@pytest.mark.parametrize("cell", ["0.5", "NA", f"{2**63}"])
def test_what_int64_cannot_hold_is_located(cpu, saved, cell):
    with pytest.raises(mg.InvalidDataError, match=r"line 502, .* does not fit int64; .*float64"):
        cpu.read(saved("id", *[f"{LONG}"] * 500, cell))


@pytest.mark.parametrize(
    "cells",
    [
        ["0.5", f"{2**60}", "1.2345678901234567e+18"],
        ["0.5", "1234567890123456800"],
        ["1", "123456789012300000000000"],
    ],
)
def test_large_reals_are_not_taken_for_rounded_integers(cpu, saved, cells):
    check(cpu.read(saved("x", *cells), columns="x"), np.array(cells, float), exact=True)
