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
def test_codes_are_places_among_the_sorted_labels(ctx, tmp_path, monkeypatch, form):
    monkeypatch.setattr("mgdense.io.text.records.PIECE_BYTES", 200)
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
def test_a_file_of_words_alone_loses_no_row(cpu, tmp_path, header):
    (path := tmp_path / "y.csv").write_text("y\n" * header + "b\na\nb \nNA\na\n")
    with pytest.raises(mg.InvalidDataError, match="header=True or False"):
        cpu.read_labels(path)
    codes, labels = cpu.read_labels(path, header=header)
    check(codes, np.array([1, 0, 1, np.nan, 0]), exact=True)
    assert labels.tolist() == ["a", "b"]


@pytest.mark.parametrize("end", ["\n", ",\n"])
def test_a_file_of_words_alone_is_no_empty_matrix(cpu, tmp_path, end):
    (path := tmp_path / "y.csv").write_text(end.join(["kind", "red", "white", "red", ""]))
    with pytest.raises(mg.InvalidDataError, match=r"column .*: '(kind|red)' is not a number"):
        cpu.read(path)


def test_what_is_no_column_of_labels(cpu, tmp_path):
    frame = pd.DataFrame({"x": np.arange(1001), "id": [f"n{n}" for n in range(1001)]})
    frame.to_csv(tmp_path / "t.csv", index=False), frame.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "short.csv").write_text("x,y\n1,a\n2\n3,b\n")
    for name, column, message in [
        ("t.csv", "id", "over 1,000 different labels"),
        ("t.csv", None, "gives 2 columns"),
        ("t.parquet", "x", "holds int64, not text"),
        ("short.csv", "y", "line 3: 1 fields"),
        ("t.npy", None, "from CSV and Parquet"),
    ]:
        with pytest.raises(mg.InvalidDataError, match=message):
            cpu.read_labels(tmp_path / name, column)
