"""Rows that are no data, such as totals and numeric headers, and data that looks like them."""

import numpy as np
import pandas as pd
import pytest

import mgdense as mg
from tests.helpers import check

BODY = "x,1,20\ny,3,40\nz,8,30\n"
VALUES = np.array([[1.0, 20], [3, 40], [8, 30]])


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (path := tmp_path / "x.csv").write_text(text, encoding="utf-8")
        return path

    return saved


@pytest.mark.parametrize(
    "foot",
    [
        "Total,12,90",
        "TOTAL:,12.0,90.0",
        "Grand Total,12,90",
        "grand_total,12,90",
        "Summe,12,90",
        "合计,12,90",
        "All,12,90",
        ",12,90",
        "Total,12,91",
        "Mean,4,30",
        "Total,12,90\nAverage,4,30\nMax,8,40",
        ",,\nTotal,12,90\n,,\n,,",
        "Total,12,90\nSource: a survey,,",
    ],
)
@pytest.mark.parametrize("head", ["name,a,b\n", ""])
@pytest.mark.parametrize("piece", [1 << 20, 9])
def test_totals_below_a_table_are_left_out(cpu, saved, head, foot, piece, tune):
    tune(cpu, text_piece_bytes=piece)
    check(cpu.read(saved(f"{head}{BODY}{foot}\n"), exclude=0), VALUES, exact=True)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"name,a,b\nTotal,12,90\n{BODY}", {}),
        ("id,a,b\n1,1,20\n2,3,40\n3,8,30\nTotal,12,90\n", {}),
        ("id,a,b\n1,1,20\n2,3,40\n3,8,30\n,12,90\n", {}),
        ("n;a;b\nx;1,0;20\ny;3,0;40\nz;8,0;30\nGesamt;12,0;90\n", {}),
        (f"Größe,a,b\n{BODY}Total,12,90\n", {"thousands": ","}),
    ],
    ids=range(5),
)
def test_totals_in_other_tables(cpu, saved, text, options):
    check(cpu.read(saved(text), exclude=0, **options), VALUES, exact=True)


def test_every_reading_of_a_file_leaves_out_the_same_rows(ctx, tmp_path, tune):
    tune(ctx, text_piece_bytes=2000)
    a = np.random.default_rng(0).random((600, 2))
    frame = pd.DataFrame(a, columns=["a", "b"]).assign(kind=["p", "q"] * 300)
    frame.loc["Total"] = [*a.sum(axis=0), None]
    frame.to_csv(path := tmp_path / "x.csv", float_format="%.2f")
    check(ctx.read(path, columns="b"), a[:, 1].round(2))
    check(ctx.read_labels(path, "kind")[0], [0.0, 1] * 300, exact=True)


@pytest.mark.parametrize(
    ("text", "height"),
    [
        ("firm,a,b\nShell,1,2\nBP,3,5\nTotal,7,1\n", 3),
        (f"name,a,b\n{BODY}w,12,90\n", 4),
        ("name,a,b\nTotal Recall,1,2\nAlien,3,5\nJaws,7,1\n", 3),
        ("smokes,age\nY,40\nN,44\nY,41\nY,43\nN,42\n", 5),
        ("grade,age\nGood,40\nAverage,44\nPoor,41\nGood,43\nAverage,42\n", 5),
        ("sex,a,b\nMen,1,2\nTotal,1,2\nTotal,2,4\n", 3),
        (f"name,a,b\n{BODY},4,30\n", 4),
        ("1,1,1\n2,1,1\n3,1,1\n,3,3\n", 4),
    ],
    ids=range(8),
)
def test_data_that_looks_like_totals_is_kept(cpu, saved, text, height):
    assert cpu.read(saved(text), exclude=0).shape[0] == height


@pytest.mark.parametrize(
    "text",
    [
        "Shell,3\nBP,2\nTotal,5\n",
        "firm,a\nShell,3\nBP,2\nEni,4\nTotal,9\n",
        "firm,a,b\nTotal,5,30\nShell,3,10\nBP,2,20\n",
        "firm,a\nShell,3\nBP,2\nAll,5\n",
        "firm,a\nShell,3\nBP,2\n,5\n",
        "firm,a\nShell,4\nBP,2\nMean,3\n",
        f"name,a,b\n{BODY}Total,,90\n",
        f"name,a,b\n{BODY}Total,12,33.3\n",
        f'"name","a","b"\n{BODY}"Total",12,90\n',
        f'"name","a","b"\n{BODY},12,90\n',
        "word,a,b,c,d\nsea,1,0,2,1\nsky,1,3,0,1\nson,0,1,1,4\nsum,2,0,1,1\n",
    ],
    ids=range(11),
)
def test_totals_that_few_values_back_need_the_totals_option(cpu, saved, text):
    path, height = saved(text), sum(line[-1].isdigit() for line in text.splitlines())
    with pytest.raises(mg.InvalidDataError, match="totals='skip' or 'keep'"):
        cpu.read(path, exclude=0)
    for choice, rows in (("keep", height), ("skip", height - 1)):
        assert len(cpu.read(path, exclude=0, totals=choice)) == rows
        assert len(cpu.read_keys(path, 0, totals=choice)) == rows


def test_rows_that_are_left_out_are_logged(cpu, tmp_path, caplog):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"name,a,b\n{BODY},,\nTotal,12,90\n")
    with caplog.at_level("INFO", "mgdense.read"):
        assert len(cpu.read(tmp_path, exclude=0)) == 6
    assert [record.args for record in caplog.records] == [(tmp_path, 4)]


@pytest.mark.parametrize("labels", [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3, 0]])
@pytest.mark.parametrize("height", [0, 1, 5])
def test_the_header_of_an_unnamed_frame_is_never_a_row(cpu, tmp_path, labels, height):
    a = np.random.default_rng(0).integers(0, 3, (height, len(labels)))
    pd.DataFrame(a, columns=labels).to_csv(path := tmp_path / "x.csv", index=False)
    with pytest.raises(mg.InvalidDataError, match="header=True or False"):
        cpu.read(path)
    check(cpu.read(path, header=True), a.astype(float), exact=True)
    assert len(cpu.read(path, header=False)) == height + 1


@pytest.mark.parametrize("piece", range(2, 8))
def test_no_null_of_a_single_column_is_lost_where_a_piece_ends(cpu, saved, piece, tune):
    tune(cpu, text_piece_bytes=piece)
    x = cpu.read(saved("a\n1\n\n2\n\n\n3\n\n"), columns="a", empty_rows="nan")
    check(x, [1, np.nan, 2, np.nan, np.nan, 3, np.nan], exact=True)


def test_an_empty_row_has_no_key(cpu, saved):
    keys = cpu.read_keys(saved("id,a\nx,1\n,\n"), "id", empty_rows="nan")
    assert keys.compute()["id"].to_pylist() == ["x", None]


def test_whatever_is_written_reads_back_with_no_option(cpu, tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "x.csv"
    firsts = [[0, 1, 2, 3], [1, 2, 3, 4], [2019, 2020, 2021, 2022], [900, 800, 700, 600]]
    for _ in range(200):
        height, width = random.integers(1, 7), random.integers(1, 5)
        a = random.integers(0, 4, (height, width)) / random.choice([1, 7])
        a[0] = firsts[random.integers(4)][:width]
        a[random.random(height) < 0.3] = np.nan
        mg.write(cpu.asarray(a), path, overwrite=True, nulls=random.random() < 0.5)
        check(x := cpu.read(path), a, exact=True)
        assert x.columns is None
    mg.write({"id": ["a", "b", None], "n": cpu.asarray([1, 2, 3])}, path, overwrite=True)
    check(cpu.read(path, columns="n"), [1.0, 2, 3], exact=True)


def test_subtotals_are_refused(cpu, saved):
    path = saved("n,a\nx,1\ny,3\nSubtotal,4\nz,1\nw,2\nSubtotal,3\nTotal,7\n")
    with pytest.raises(mg.InvalidDataError, match=r"line 8 .* subtotals"):
        cpu.read(path, exclude=0)


@pytest.mark.parametrize(
    "text",
    [
        "sample,1100.5,1102.5\ns1,0.1,0.2\ns2,0.3,0.4\n",
        "sample,1100.5,1102.5\n1,0.1,0.2\n2,0.3,0.4\n",
        "Probe,1100.5,1102.5\nOak,0.1,0.2\nAsh,0.3,0.4\n",
        "probe,1100.5,1102.5\ns1,500.1,700.2\ns2,600.3,800.4\n",
        "probe,1100.5\ns1,0.1\ns2,0.3\n",
        ",1100.5,1102.5\nOak,2000,900\nAsh,800,1500\n",
        "drug,0.1,1,10\nA,55,43,12\nB,80,60,33\n",
        "City,2020\nRome,12\nOslo,13\n",
        "Town,2019,2020,2021\nRome,30000,41234,51234\nOslo,12345,32100,70000\n",
        "Oil,1,2,4,5,7,9,12,20\nOlive,3,1,9,2,8,4,30,7\nPalm,0,5,2,9,1,11,3,25\n",
        "2019,2020,2021\n3,4,5\n1,0,7\n",
        "2021,2020,2019\n3,4,5\n",
        "2010,2020\n3,4\n5,6\n",
        "2019,2019,2020,2020\n3,4,5,1\n",
        "201901,201902,201903\n3,4,5\n5,6,1\n",
        "450,532,650\n0.1,0.2,0.3\n0.3,0.4,0.1\n",
        "control,1.5,2.5\nt1,1,3\nt2,2,2\n",
        "1,2,3\n" + "0.5,0.1,0.2\n" * 4,
    ],
    ids=range(18),
)
def test_numbers_that_may_be_names_need_the_header_option(cpu, saved, text):
    path, rows = saved(text), [line.split(",")[1:] for line in text.splitlines()]
    with pytest.raises(mg.InvalidDataError, match=r"line 1 .*header=True or False"):
        cpu.read(path, exclude=0)
    check(x := cpu.read(path, exclude=0, header=True), np.array(rows[1:], float), exact=True)
    assert x.columns == tuple(rows[0])
    check(cpu.read(path, exclude=0, header=False), np.array(rows, float), exact=True)


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n4,5,6\n7,8,9\n",
        "0,0,0\n0.5,0.25,1\n",
        "2019,3,4\n2020,5,1\n",
        "1950,2010\n1962,2001\n1931,1999\n",
        "100,200,300\n10,20,30\n1,2,3\n",
        "a,1,2\nb,3,4\n",
        "s1,0.1,0.2\ns2,0.3,0.4\ns3,0.5,0.6\n",
        "1,2,3\n0.5,1.5,2.5\n",
        "M,0.455,0.365,15\nF,0.53,0.42,9\nM,0.44,0.365,10\n",
    ],
    ids=range(9),
)
def test_an_ordinary_first_row_is_data(cpu, saved, text):
    rows = [line.split(",")[1:] for line in text.splitlines()]
    check(cpu.read(saved(text), exclude=0), np.array(rows, float), exact=True)


def test_random_tables_with_no_header_are_seldom_refused_and_never_misread(cpu, tmp_path):
    random, path, refused = np.random.default_rng(0), tmp_path / "x.txt", 0
    kinds = [
        lambda shape: random.normal(size=shape).round(3),
        lambda shape: random.poisson(3, shape),
        lambda shape: random.integers(0, 5000, shape),
        lambda shape: random.lognormal(0, 3, shape).round(2),
        lambda shape: (random.random(shape) * 10 ** np.arange(shape[1])).round(1),
        lambda shape: np.where(random.random(shape) < 0.2, np.nan, random.random(shape).round(2)),
    ]
    for make in kinds * 50:
        a = make((random.choice([1, 2, 3, 5, 30]), random.integers(1, 8))).astype(float)
        np.savetxt(path, a, "%.12g", random.choice([",", "\t", " "]))
        try:
            check(cpu.read(path), a, exact=True)
        except mg.InvalidDataError as error:
            refused += 1
            assert "header=" in str(error)
            check(cpu.read(path, header=False), a, exact=True)
    assert refused <= 3


@pytest.mark.parametrize("first", [[2010, 2020], [2020, 2019, 2020], [450, 532, 650]])
def test_data_that_looks_like_names_is_written_with_a_header(cpu, tmp_path, first):
    a = np.vstack([first, np.arange(2.0 * len(first)).reshape(2, -1) % 3])
    mg.write(cpu.asarray(a), path := tmp_path / "x.csv")
    check(x := cpu.read(path), a, exact=True)
    assert x.columns is None
