"""Text tables as people save them: the clean file's result, or a message with the remedy."""

import gzip

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check

CLEAN = "a,b,c\n1.5,-2,3e2\n4,,0.25\n7,8,9\n"
VALUES = np.array([[1.5, -2, 300], [4, np.nan, 0.25], [7, 8, 9]])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(params=["plain", "packed and wide"])
def read(request, cpu, tmp_path, tune):
    if packed := request.param != "plain":
        tune(cpu, wide_text_columns=2)

    def read(content, **options):
        path = tmp_path / ("x.csv.gz" if packed else "x.csv")
        content = content if isinstance(content, bytes) else content.encode()
        path.write_bytes(gzip.compress(content) if packed else content)
        return cpu.read(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n  \r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace(",,", ",#N/A,"),
        CLEAN.replace("7", "+7"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", ",,\n"),
        "Title\n" + CLEAN.replace("\n", "\r\r\n"),
        "\ufeff" + CLEAN,
        "# " + CLEAN,
        "\nResults, 2020\n\n" + CLEAN,
        "Results,,\n,,\n" + CLEAN,
        "sep=;\n" + GERMAN,
        "\ufeffMessung vom 1.2.2020\r\n" + GERMAN.replace("\n", "\r\n"),
        '"a","b","c"\n"1,5","-2","3e2"\n"4","","0,25"\n"7","8","9"\n',
    ],
)
@pytest.mark.parametrize("piece", [1 << 20, 5])
def test_the_same_table(cpu, read, content, piece, tune):
    tune(cpu, text_piece_bytes=piece)
    x = read(content)
    check(x, VALUES, exact=True)
    assert x.columns == ("a", "b", "c")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CLEAN[6:], VALUES),
        ("\ufeff" + GERMAN[6:], VALUES),
        ("NA,1\n2,3\n", [[np.nan, 1], [2, 3]]),
        ("1 2\n3 4\n", [[1.0, 2], [3, 4]]),
        ("  1.0   2.5 \n 30.0  -4.0\n", [[1, 2.5], [30, -4]]),
        ('"1,5","2,5"\n3,4\n', [[1.5, 2.5], [3, 4]]),
        ("1\n2\n", [[1.0], [2]]),
        ("0,2\n2,3\n", [[0.0, 2], [2, 3]]),
        ("1,2\n" + "1.5,2.5\n" * 9, [[1, 2]] + [[1.5, 2.5]] * 9),
        (",2\n3,4\n", [[np.nan, 2], [3, 4]]),
        ("1,True\n2,False\n", [[1.0, 1], [2, 0]]),
        ("1,2\n" * 3000 + "1.5,inf\n", [[1, 2]] * 3000 + [[1.5, np.inf]]),
    ],
    ids=range(12),
)
def test_with_no_header_the_first_row_is_kept(read, content, expected):
    x = read(content)
    check(x, expected, exact=True)
    assert x.columns is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3: 2 fields"),
        ("a;b;c\n1;2\n4;5;6\n6;7;8\n", "line 2: 2 fields"),
        ("1,2\n3,4,5\n6,7,8\n", "line 2: 3 fields"),
        ("a,b\n1,2\n\n3,abc\n", "line 4, column 'b': 'abc' is not a number"),
        ("1,2\n" * 3000 + "3,abc\n", "line 3001, column '1'"),
        ("a,b\n1,2\nTotal\n", "line 3"),
        ("a;b\n1,5;2,5\n3.5;4\n", "line 3, column 'a'.*decimal="),
        ('a,b\n1,"1,234.5"\n', "line 2, column 'b'"),
        ("", "no table"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("piece", [1 << 20, 1000])
def test_a_fault_is_located(cpu, read, content, message, piece, tune):
    tune(cpu, text_piece_bytes=piece)
    with pytest.raises(mg.InvalidDataError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a;b\n1,234;5\n", {"decimal": ","}, [[1.234, 5]]),
        ("a;b\n1.234;5\n", {"decimal": "."}, [[1.234, 5]]),
        ("id,2020\n1,2\n", {"header": True}, [[1.0, 2]]),
        ("0,1\n0.5,2\n", {"header": True}, [[0.5, 2]]),
        ("0,1\n0.5,2\n", {"header": False}, [[0, 1], [0.5, 2]]),
        ("Title\n1,2\n3,4\n", {"skip_rows": 1}, [[1.0, 2], [3, 4]]),
        ("x\n1,5e0\n2,5\n", {"delimiter": ";"}, [[1.5], [2.5]]),
        ("a,b\n1,2\n,\n3,4\n", {"empty_rows": "skip"}, [[1.0, 2], [3, 4]]),
        ("a,b\n,\n1,2\n,\n", {"empty_rows": "nan"}, [[np.nan] * 2, [1, 2], [np.nan] * 2]),
        ("a\n1\n\n3\n", {"empty_rows": "nan"}, [[1], [np.nan], [3]]),
        ("größe,b\n1,2\n".encode("cp1252"), {"encoding": "cp1252"}, [[1.0, 2]]),
        ("a\tb\r\n1\t2\r\n".encode("utf-16"), {"encoding": "utf-16"}, [[1.0, 2]]),
        ("name,b\nAda,2\n", {"exclude": ["name"]}, [[2.0]]),
        ("n,a\nx;y,1\nz;w,2\n", {"exclude": "n"}, [[1.0], [2]]),
        (",0,1\n0,0.5,2\n", {"exclude": 0}, [[0.5, 2]]),
        ("0\n1.5\n", {"header": True}, [[1.5]]),
        ("n,2019,2020\na,1,3\n", {"header": True, "exclude": "n"}, [[1.0, 3]]),
        ("#DIV/0!,NA\n1,2\n", {"header": True}, [[1.0, 2]]),
        ("a\tb\ng\t1\t2\nh\t3\t4\n", {"skip_rows": 1, "exclude": 0}, [[1.0, 2], [3, 4]]),
        ("a\tb\n\t\n1\t2\n", {"empty_rows": "nan"}, [[np.nan, np.nan], [1, 2]]),
        ("a\n1\n\n", {"empty_rows": "nan"}, [[1], [np.nan]]),
        ("n,1990,2000\nFR,0.5,2.5\n", {"header": True, "exclude": "n"}, [[0.5, 2.5]]),
        ("4,5,7,8,9\n" + ".5,.5,.5,.5,.5\n" * 4, {"header": True}, [[0.5] * 5] * 4),
        (",2\n0,0.5\n1,7\n", {"header": True, "exclude": 0}, [[0.5], [7]]),
        ("-,-\n1,2\n", {"header": True}, [[1.0, 2]]),
        ("\u22121.5,5%\n1,2\n", {"header": True}, [[1.0, 2]]),
        ("1.0D+00,2.0D+00\n1,2\n", {"header": True}, [[1.0, 2]]),
        ('"x"\n1,5\n2,25\n', {"decimal": ","}, [[1.5], [2.25]]),
        ("Title\nx\n1\n2\n", {"skip_rows": 1}, [[1.0], [2]]),
        ("Title, 2020\nx\n1\n2\n", {"skip_rows": 1}, [[1.0], [2]]),
    ],
    ids=range(30),
)
def test_a_doubt_names_the_option_that_settles_it(read, content, options, expected):
    with pytest.raises(mg.InvalidDataError, match=f"{next(iter(options))}="):
        read(content)
    check(read(content, **options), expected, exact=True)


@pytest.mark.parametrize(
    ("content", "thousands", "expected"),
    [
        ('a,b\n"1,234.5",2\n"-12,345,678",\n', ",", [[1234.5, 2], [-12345678, np.nan]]),
        ("a;b\n1.234,5;2\n3;0,25\n", ".", [[1234.5, 2], [3, 0.25]]),
        ("a;b\n1.234;2\n", ".", [[1234.0, 2]]),
        ("a\tb\n1,234\t2\n", ",", [[1234.0, 2]]),
        ("a;b\n1\u202f234,5;2 000\n", " ", [[1234.5, 2000]]),
        ("a;b\n1'234.5;2\u2019000\n", "'", [[1234.5, 2000]]),
        ('a,b\n"12,34,567.5",True\n', ",", [[1234567.5, 1]]),
        ('"1,234.5",2\n3,4\n', ",", [[1234.5, 2], [3, 4]]),
        ("x\n1.234,5\n2.345,6\n", ".", [[1234.5], [2345.6]]),
        ("a,b\n" + "1,2\n" * 500 + '"1,000",2\n', ",", [[1.0, 2]] * 500 + [[1000, 2]]),
    ],
    ids=range(10),
)
def test_the_error_names_thousands_which_reads_them(read, content, thousands, expected):
    with pytest.raises(mg.InvalidDataError, match="thousands="):
        read(content)
    check(read(content, thousands=thousands), expected, exact=True)


@pytest.mark.parametrize("cell", ["1,5", "1,2345", "0,123", ",123", "1.234,5"])
def test_a_separator_counts_only_between_groups_of_digits(read, cell):
    with pytest.raises(mg.InvalidDataError, match="line 3, column 'a'"):
        read(f"a;b\n1,000;1\n{cell};2\n", thousands=",")


@pytest.mark.parametrize("options", [{"thousands": "_"}, {"thousands": ",", "decimal": ","}])
def test_an_impossible_separator_is_refused(read, options):
    with pytest.raises(mg.InvalidDataError, match="thousands must"):
        read(CLEAN, **options)


@pytest.mark.parametrize("note", ['"two\nlines, ""quoted"""', '5" nail', '5" nail\n\n4,6" x'])
def test_quotes_in_a_column_that_is_left_out(cpu, read, note, tune):
    tune(cpu, text_piece_bytes=4)
    check(read(f"a,note\n1,x\n2,{note}\n3,y\n", columns="a")[[0, 1, -1]], [1.0, 2, 3], exact=True)


def test_quotes_within_a_cell_do_not_make_its_row_a_header(read):
    check(read('"He said ""hi""",1.5\nb,2.5\n', columns=1), [1.5, 2.5], exact=True)


def test_dates_are_names(read):
    assert read("2020.01.01,2020-02-01\n1,2\n").columns == ("2020.01.01", "2020-02-01")


def test_no_rows_under_numbered_names(cpu, tmp_path):
    mg.write(cpu.zeros((0, 2)).with_columns(["0", "1"]), tmp_path / "x.csv")
    assert cpu.read(tmp_path / "x.csv").shape == (0, 2)


def test_one_column_with_a_decimal_comma(read):
    check(read("1,5\n2,25\n", decimal=","), [[1.5], [2.25]], exact=True)


def test_workers_parse_their_own_rows(cluster, tmp_path, monkeypatch, tune):
    tune(cluster, text_piece_bytes=8)
    monkeypatch.setattr("mgdense.io.text.records.text_of", None)
    (path := tmp_path / "x.csv").write_text(GERMAN)
    check(cluster.read(path, parts=(1, 0, 2)), VALUES, exact=True)


@pytest.mark.parametrize("first", [[0, 1], [1990, 2000]])
@pytest.mark.parametrize("names", [None, ("400.5", "410.5"), ("25%", "-")])
def test_a_first_row_or_names_that_look_like_the_other_survive_a_round_trip(
    cpu, tmp_path, first, names
):
    a = [first, *[[0.5, 2.5]] * 5]
    mg.write(cpu.asarray(a, parts=(0, 2, 4)).with_columns(names), tmp_path / "x.csv")
    check(x := cpu.read(tmp_path / "x.csv"), a, exact=True)
    assert x.columns == names
