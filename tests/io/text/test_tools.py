"""What NumPy, R, Spark and Excel write by default."""

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, sample

NAN = np.nan


@pytest.fixture
def read(cpu, tmp_path):
    def read(text, **options):
        (path := tmp_path / "x.txt").write_bytes(text.encode())
        return cpu.read(path, **options)

    return read


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("", None),
        ("Run of 3 May; second try\n\nseed 7", None),
        ('A 5" disc, "spun\nmade by a script of mine', None),
        ("Run 12\nunits are metres\nx{0}y{0}z", ("x", "y", "z")),
        ("note\n" * 500 + "x{0}y{0}z", ("x", "y", "z")),
    ],
    ids=range(5),
)
def test_savetxt(cpu, tmp_path, delimiter, header, names):
    a, path = sample((4, 3)), tmp_path / "x.txt"
    np.savetxt(path, a, delimiter=delimiter, header=header.format(delimiter), footer="the\nend")
    check(x := cpu.read(path), a, exact=True)
    assert x.columns == names


def test_savetxt_of_a_vector_and_twice_to_one_file(cpu, tmp_path):
    with (path := tmp_path / "x.txt").open("w") as file:
        for values in ([1, 2], [3]):
            np.savetxt(file, values, header="a run\nof some length")
    check(cpu.read(path), [[1.0], [2], [3]], exact=True)


@pytest.mark.parametrize("labels", [("# 1", "# 2"), ("# 1", "x"), ("x", "# 2"), ("#1", "#2")])
@pytest.mark.parametrize("head", ["", "rank,a\n", "# rank,a\n", "My results\nrank,a\n"])
def test_a_label_may_look_like_a_comment(read, head, labels):
    check(x := read(head + "{},5\n{},6\n".format(*labels), exclude=0), [[5.0], [6]], exact=True)
    assert x.columns == (("a",) if head else None)


def test_numbers_in_a_commented_header_above_labels(read):
    text = "# sample,400,500\ns1,1,2\ns2,3,4\n"
    with pytest.raises(mg.InvalidDataError, match="header="):
        read(text, exclude=0)
    assert read(text, exclude="sample", header=True).columns == ("400", "500")


@pytest.mark.parametrize(
    "text",
    [
        '"","a","b"\n"1",1.5,NA\n"2",1e-04,-Inf\n',
        '"";"a";"b"\n"1";1,5;NA\n"2";1e-04;-Inf\n',
        '"a" "b"\n"1" 1.5 NA\n"2" 1e-04 -Inf\n',
        '"a" "b"\n"Mazda RX4" 1.5 NA\n"Fiat \\"128\\"" 1e-04 -Inf\n',
        '"a"\t"b"\n"g1"\t1.5\tNA\n"g2"\t1e-04\t-Inf\n',
        '"a","b"\n1.5,NA\n1e-04,-Inf\n',
    ],
    ids=["csv", "csv2", "table", "escapes", "tabs", "no row names"],
)
def test_r(read, text):
    check(x := read(text), [[1.5, NAN], [1e-4, -np.inf]], exact=True)
    assert x.columns == ("a", "b")


def test_the_row_names_of_r_can_be_asked_for(read):
    text = '"","a"\n"7",1.5\n"9",2\n'
    check(read(text, columns=[0, "a"]), [[7, 1.5], [9, 2]], exact=True)
    check(read(text, exclude=0), [[1.5], [2]], exact=True)


def test_a_short_header_with_no_quotes_needs_options(read):
    text = "a b\ng1 1.5 2\ng2 3 4\n"
    with pytest.raises(mg.InvalidDataError, match="header=True"):
        read(text)
    check(x := read(text, header=True), [[1.5, 2], [3, 4]], exact=True)
    assert x.columns == ("a", "b")


def spark_folder(folder, parts):
    for number, text in enumerate(parts):
        (folder / f"part-{number:05}-5f0c1e2a-c000.csv").write_text(text)
    (folder / "_SUCCESS").touch()
    (folder / ".part-00000-5f0c1e2a-c000.csv.crc").write_bytes(b"crc\0")
    return folder


@pytest.mark.parametrize("head", ["", "a,b,c\n"])
def test_spark(cpu, tmp_path, head):
    parts = ["1.0E-5,true,\n-Infinity,false,\n", "", 'NaN,"",2.5\n']
    x = cpu.read(spark_folder(tmp_path, [head + part for part in parts]))
    check(x, [[1e-5, 1, NAN], [-np.inf, 0, NAN], [NAN, NAN, 2.5]], exact=True)
    assert x.columns == (("a", "b", "c") if head else None)


def test_a_row_of_nulls_at_the_end_of_a_part_is_not_dropped(cpu, tmp_path):
    folder = spark_folder(tmp_path, ["1.5,2\n,\n", "3,4\n"])
    with pytest.raises(mg.InvalidDataError, match="empty_rows="):
        cpu.read(folder)
    check(cpu.read(folder, empty_rows="nan"), [[1.5, 2], [NAN, NAN], [3, 4]], exact=True)


@pytest.mark.parametrize("note", [r'"say \"hi, you\""', r'"5\" nail"', '"C:\\"', '"a ""b"""'])
def test_quotes_may_be_escaped_with_a_backslash(read, note):
    check(read(f"1,{note},2\n3,x,4\n", exclude=1), [[1.0, 2], [3, 4]], exact=True)


@pytest.mark.parametrize("piece", [1 << 20, 6])
@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,2\n3,4\n,\n,\n",
        "\ufeffa,b,,\r\n1,2,,\r\n3,4,,\r\n,,,\r\n,,,",
        "a;b;\n1;2;\n3;4;\n" + ";;\n" * 30,
        "1\t2\n3\t4\n\t\n",
    ],
    ids=range(4),
)
def test_empty_rows_below_a_table_may_be_excels_or_missing_values(cpu, read, text, piece, tune):
    tune(cpu, text_piece_bytes=piece)
    with pytest.raises(mg.InvalidDataError, match="empty_rows='skip' or 'nan'"):
        read(text)
    check(read(text, empty_rows="skip"), [[1.0, 2], [3, 4]], exact=True)
    assert read(text, empty_rows="nan").shape[0] == len(text.splitlines()) - ("a" in text)


@pytest.mark.parametrize(
    "names", ["inf,sup,mid", "k,na,ca", "Na,NaN,K", "null,alt,None", "true,pred,infinity"]
)
def test_names_that_spell_a_value(read, names):
    check(x := read(f"{names}\n1,2,3\n"), [[1.0, 2, 3]], exact=True)
    assert x.columns == tuple(names.split(","))


def test_names_that_spell_a_value_beside_labels(read):
    assert read("id,inf,na\nx,1,2\ny,3,4\n", exclude="id").columns == ("inf", "na")
    check(read("x,inf,NA\ny,3,4\n", exclude=0), [[np.inf, NAN], [3, 4]], exact=True)
