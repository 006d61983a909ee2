"""One Parquet file: columns of lists, and pandas's index."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgdense as mg
from mgdense.io.common.requests import ReadRequest
from mgdense.io.parquet.opening import open_source
from mgdense.io.storage.versions import FileVersion
from tests.helpers import check, each_layout, sample

A = sample(dtype=np.float32)
LISTS = {"fixed": pa.list_(pa.float32(), 9), "plain": pa.list_(pa.float32())}
LISTS["large"] = pa.large_list(pa.float32())
each_list = pytest.mark.parametrize("kind", LISTS.values(), ids=LISTS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.parquet"


@pytest.fixture
def small_batches(own_context, tune):
    tune(own_context, list_batch_values=27, piece_bytes=100)


def save(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=10)
    return path


@each_list
def test_lists_are_columns(ctx, kind, path):
    x = ctx.read(save(path, e=pa.array(A.tolist(), kind)), parts=3)
    check(x, A, exact=True)
    assert x.columns is None


@each_layout
def test_any_part_of_lists_among_plain_columns(embedded, layout, path, small_batches):
    save(path, a=A[:, 0], e=list(A[:, 1:5]), b=A[:, 5], f=list(A[:, 6:]), text=["t"] * len(A))
    x = embedded.read(path, exclude="text", **layout)
    assert x.columns == ("a", "e[0]", "e[1]", "e[2]", "e[3]", "b", "f[0]", "f[1]", "f[2]")
    for index in np.s_[:, :], np.s_[::-1, ::-1], np.s_[21:2:-7, 2::3], np.s_[4:19:2, 7], np.s_[11]:
        check(x[index], A[index], exact=True)


def test_a_list_is_picked_by_its_name(cpu, path):
    save(path, inner=[{"p": 1, "q": 2}] * len(A), e=list(A[:, :8]), y=A[:, 8])
    check(cpu.read(path, columns="e"), A[:, :8], exact=True)
    check(cpu.read(path, columns=["y", "e"]), np.roll(A, 1, axis=1), exact=True)
    check(cpu.read(path, columns="y"), A[:, 8], exact=True)


def test_threads_share_the_batches_of_a_row_group(path, tune):
    pq.write_table(pa.table({"e": list(a := sample((400, 9)))}), path, row_group_size=150)
    with mg.Context(device="cpu", threads=4) as ctx:
        tune(ctx, list_batch_values=27, piece_bytes=100)
        check(ctx.read(path, parts=2), a, exact=True)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([[1, None], [3, 4]], np.array([[1, np.nan], [3, 4]])),
        ([[True], [False]], np.array([[True], [False]])),
        ([[Decimal("1.15"), Decimal("2.50")]], np.array([[1.15, 2.5]])),
        (pa.array([[-1, 2]], pa.list_(pa.int8(), 2)), np.array([[-1, 2]], np.int32)),
        (pa.FixedSizeListArray.from_arrays(np.float16([0.5, 2]), 2), np.float32([[0.5, 2]])),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(A), A),
        (pa.array([], LISTS["fixed"]), A[:0]),
    ],
    ids=["int64", "null", "bool", "decimal", "int8", "float16", "tensor", "empty"],
)
def test_types_within_lists(cpu, path, cells, expected):
    check(cpu.read(save(path, e=cells)), expected, exact=True)


def test_lists_from_pandas_and_polars(cpu, path):
    pd.DataFrame({"e": list(A)}).to_parquet(path)
    check(cpu.read(path), A, exact=True)
    pytest.importorskip("polars").DataFrame({"e": A}).write_parquet(path)
    check(cpu.read(path), A, exact=True)


@pytest.mark.parametrize("kind", ["plain", "large"])
@pytest.mark.parametrize(
    ("lengths", "row"),
    [({17: 8}, 17), ({22: 10}, 22), ({4: 0}, 4), ({0: 0}, 1), ({14: 8, 15: 10}, 14)],
    ids=["short", "long", "empty", "empty first", "same total"],
)
def test_a_ragged_list_is_an_error_with_its_row(cpu, path, kind, lengths, row, small_batches):
    cells = [[1] * lengths.get(n, 9) for n in range(23)]
    save(path, a=A[:, 0], e=pa.array(cells, LISTS[kind]))
    with pytest.raises(mg.InvalidDataError, match=rf"row {row}: .*'e'.*exclude=\['e'\]"):
        cpu.read(path, parts=2).compute()
    check(cpu.read(path, exclude="e"), A[:, :1], exact=True)


@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize("row", [0, 17])
@pytest.mark.parametrize("fixed", [False, True])
def test_a_null_list_is_a_row_of_nan(ctx, path, length, row, fixed):
    expected = np.arange(23.0 * length).reshape(23, length)
    cells = [None if n == row else list(expected[n]) for n in range(23)]
    expected[row] = np.nan
    try:
        save(path, e=pa.array(cells, pa.list_(pa.int32(), length if fixed else -1)))
        pq.read_table(path)
    except pa.ArrowException:
        pytest.skip("this PyArrow cannot keep a null among fixed-size lists")
    check(ctx.read(path), expected, exact=True)


def test_an_empty_first_list_does_not_hide_its_column(cpu, path):
    with pytest.raises(mg.InvalidDataError, match="row 1: the column 'e'"):
        cpu.read(save(path, e=[[], [1.0], [2.0]], a=[1, 2, 3]))


@pytest.mark.parametrize("cells", [[["a"]], [[[1.0]]]], ids=["text", "nested"])
def test_lists_of_other_things_are_named(cpu, path, cells):
    with pytest.raises(mg.InvalidDataError, match=r"'e' holds list.*not numbers"):
        cpu.read(save(path, e=cells))


def test_integers_in_lists_that_a_float_would_round(cpu, path):
    with pytest.raises(mg.InvalidDataError, match="would round"):
        cpu.read(save(path, e=[[1, 2**60 + 1]], a=[0.5])).compute()


def test_a_block_takes_only_its_row_groups_along(path):
    save(path, e=list(A[:, :8]), a=A[:, 8])
    region = (range(12, 18), range(9))
    source = open_source(FileVersion.of(path), ReadRequest()).within(region)
    source = pickle.loads(pickle.dumps(source))
    assert source.edges == (10, 20)
    out = np.empty((6, 9), np.float32)
    with source.reading(region):
        source.read_into((region[0], range(8)), out[:, :8])
        source.read_into((region[0], range(8, 9)), out[:, 8:])
    check(out, A[12:18], exact=True)


INDEXES = {
    "integers": pd.Index([7, 3, 9], name="id"),
    "range": pd.RangeIndex(10, 4, -2, name="id"),
    "text": pd.Index(list("xyz"), name="id"),
    "dates": pd.date_range("2020", periods=3, name="id"),
    "levels": pd.MultiIndex.from_arrays([[7, 3, 9], list("xyz")], names=["id", None]),
}


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_is_left_out_unless_it_is_named(cpu, path, name):
    frame = pd.DataFrame(a := sample((3, 2)), INDEXES[name], ["a", "b"])
    frame.to_parquet(path, row_group_size=2)
    for x in (cpu.read(path), cpu.read(path, exclude="id"), cpu.asarray(frame)):
        check(x, a, exact=True)
        assert x.columns == ("a", "b")
    check(cpu.read(path, columns=-1), a[:, 1], exact=True)
    if (ids := frame.index.get_level_values(0)).dtype == np.int64:
        check(cpu.read(path, columns="id"), ids, exact=True)
        check(cpu.read(path, columns=["id", "b"]), np.c_[ids, a[:, 1]], exact=True)


@pytest.mark.parametrize("name", ["id", "index", "level_0", "__index_level_0__"])
def test_a_column_with_the_name_of_an_index_is_data(cpu, path, name):
    pd.DataFrame({name: [7, 3], "a": [1, 2]}).to_parquet(path)
    assert cpu.read(path).columns == (name, "a")


def test_an_index_that_is_a_column_too_is_read_once(cpu, path):
    pd.DataFrame({"id": [7, 3, 4], "a": [1, 2, 5]}).set_index("id", drop=False).to_parquet(path)
    check(cpu.read(path), [[7, 1], [3, 2], [4, 5]], exact=True)


def test_an_unnamed_index_is_left_out_when_the_metadata_is_gone(cpu, path):
    assert cpu.read(save(path, a=[1.0], __index_level_0__=[7])).columns == ("a",)


UNNAMED = {"ids": pd.Index([7, 3, 9]), "years": pd.RangeIndex(2000, 2003)}


@pytest.mark.parametrize("name", [*INDEXES, *UNNAMED])
@pytest.mark.parametrize("in_folder", [False, True])
def test_replacing_a_table_keeps_its_index_or_is_refused(cpu, path, name, in_folder):
    frame = pd.DataFrame({"a": [1.0, 2, 3]}, (INDEXES | UNNAMED)[name])
    if in_folder:
        path.mkdir()
    frame.to_parquet(path / "part-0.parquet" if in_folder else path)
    with pytest.raises(mg.InvalidDataError, match=r"pandas index.*would lose"):
        mg.write(cpu.read(path) * 2, path, overwrite=True)
    pd.testing.assert_frame_equal(pd.read_parquet(path), frame, check_freq=False)
    index = cpu.read_keys(path, cpu.schema(path).index).as_index()
    mg.write({index.columns[0]: index, None: cpu.read(path) * 2}, path, overwrite=True)
    pd.testing.assert_frame_equal(pd.read_parquet(path), frame * 2, check_freq=False)


@pytest.mark.parametrize("stored", [None, True])
def test_an_index_that_only_counts_rows_may_be_replaced(cpu, path, stored):
    path.mkdir()
    frame = pd.DataFrame({"a": [1.0, 2, 3, 4]})
    for number in (0, 2):
        frame[number : number + 2].to_parquet(path / f"part-{number}.parquet", index=stored)
    mg.write(cpu.read(path) * 2, path, overwrite=True)
    pd.testing.assert_frame_equal(pd.read_parquet(path), frame * 2)


def test_an_index_in_a_later_part_is_noticed(cpu, path):
    path.mkdir()
    save(path / "part-0.parquet", a=[1.0])
    pd.DataFrame({"a": [1.0, 2, 3]}, INDEXES["text"]).to_parquet(path / "part-1.parquet")
    with pytest.raises(mg.InvalidDataError, match="pandas index, 'id'"):
        mg.write(cpu.read(path), path, overwrite=True)
