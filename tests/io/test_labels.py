"""Columns of text as codes and labels."""

import numpy as np
import pandas as pd
import pytest

import mgdense as mg
from tests.helpers import check

WORDS = ["b c", "a", None, "None", 'é,"', "a"] * 50
LABELS = ["None", "a", "b c", 'é,"']
CODES = np.array([2, 1, np.nan, 0, 3, 1] * 50)


@pytest.mark.parametrize("form", ["csv", "semicolons", "parquet", "categories"])
def test_codes_are_places_among_the_sorted_labels(ctx, tmp_path, form, tune):
    tune(ctx, text_piece_bytes=200)
    frame = pd.DataFrame({"x": np.arange(300) / 4, "y": WORDS})
    if form in ("csv", "semicolons"):
        german = {"sep": ";", "decimal": ",", "na_rep": "NA"} if form == "semicolons" else {}
        frame.to_csv(path := tmp_path / "t.csv", index=False, **german)
    else:
        frame = frame.astype({"y": "category"}) if form == "categories" else frame
        frame.to_parquet(path := tmp_path / "t.parquet", row_group_size=4)
    codes, labels = ctx.read_labels(path, "y", parts=(7, 0, 293))
    check(codes, CODES, exact=True)
    assert labels.tolist() == LABELS and codes.parts == (7, 0, 293)


def test_labels_in_the_names_of_folders(cpu, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2, 3], "y": ["b", "a", "b"]})
    frame.to_parquet(path := tmp_path / "t.parquet", partition_cols=["y"])
    codes, labels = cpu.read_labels(path, "y")
    check(cpu.read(path, columns="x"), np.array([2.0, 1, 3]))
    assert labels[codes.compute().astype(int)].tolist() == ["a", "b", "b"]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "cells",
    [
        ["b", "a", "b ", "NA", "a"],
        ["cat", "dog", "bird", "nan", "cat"],
        ["K", "PK", "K", "1", "2", "K"],
        ["cat", "dog", "None", "cat", "NA"],
        ["Iris setosa", "Iris virginica"] * 9,
    ],
)
def test_a_file_of_labels_alone_loses_no_row(cpu, tmp_path, header, cells):
    (path := tmp_path / "y.csv").write_text("\n".join(["y"] * header + cells))
    with pytest.raises(mg.InvalidDataError, match="header=True or False"):
        cpu.read_labels(path)
    codes, labels = cpu.read_labels(path, header=header)
    found = [None if np.isnan(code) else labels[int(code)] for code in codes.compute()]
    assert found == [None if cell in ("NA", "nan") else cell.strip() for cell in cells]


@pytest.mark.parametrize("end", ["\n", ",\n"])
@pytest.mark.parametrize("last", ["red", "NA", "1", "red, dry"])
@pytest.mark.parametrize("header", [None, True])
def test_words_in_a_single_column_are_never_skipped(cpu, tmp_path, end, last, header):
    (path := tmp_path / "y.csv").write_text(end.join(["kind", "red", "white", last, ""]))
    with pytest.raises(mg.InvalidDataError, match=r"is not a number|fields"):
        cpu.read(path, header=header)


def test_a_name_beside_numbered_columns_is_not_taken_for_a_label(cpu, tmp_path):
    (path := tmp_path / "t.csv").write_text("400.5,401.0,kind\n0.1,0.2,a\n0.9,0.8,b\n0.2,0.1,a\n")
    with pytest.raises(mg.InvalidDataError, match=r"'kind'.*header=True or False"):
        cpu.read_labels(path, -1)
    check(cpu.read_labels(path, -1, header=True)[0], [0.0, 1, 0], exact=True)
    check(cpu.read_labels(path, -1, skip_rows=1)[0], [0.0, 1, 0], exact=True)


def test_labels_under_a_title_beside_truth_values(cpu, tmp_path):
    (path := tmp_path / "t.csv").write_text("Survey\na,b,y\nTrue,False,yes\nFalse,False,no\n")
    check(cpu.read_labels(path, "y")[0], [1.0, 0], exact=True)


def test_the_marks_for_a_missing_label_can_be_chosen(cpu, tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n1,NA\n2,EU\n3,?\n4,\n")
    codes, labels = cpu.read_labels(path, "y", missing=["", "?"])
    check(codes, [1, 0, np.nan, np.nan], exact=True)
    assert labels.tolist() == ["EU", "NA"]


def test_what_is_no_column_of_labels(cpu, tmp_path):
    frame = pd.DataFrame({"x": np.arange(1001), "id": [f"n{n}" for n in range(1001)]})
    frame.to_csv(tmp_path / "t.csv", index=False), frame.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "short.csv").write_text("x,y\n1,a\n2\n3,b\n")
    (tmp_path / "late.csv").write_bytes(b"x,y\n" + b"1,red\n" * 400_000 + b"2,ros\xe9\n")
    for name, column, message in [
        ("t.csv", "id", "over 1,000 different labels"),
        ("t.csv", None, "gives 2 columns"),
        ("t.parquet", "x", "holds int64, not text"),
        ("short.csv", "y", "line 3: 1 fields"),
        ("late.csv", "y", "encoding="),
        ("t.npy", None, "from CSV and Parquet"),
    ]:
        with pytest.raises(mg.InvalidDataError, match=message):
            cpu.read_labels(tmp_path / name, column)
