"""Column names follow their columns. Each column's values tell which name it should bear."""

import numpy as np
import pandas as pd
import pytest

import mgdense as mg
from mgdense.estimators import LinearRegression
from tests.helpers import sample

ABC, CBA = tuple("abc"), tuple("cba")
VALUES = np.arange(3) + np.linspace(0.1, 0.4, 3)[:, None]  # square, so that no shape gives a hint
s = np.s_


def named(ctx, **layout):
    return ctx.asarray(VALUES, **layout).with_columns(ABC)


def check_follow(x):
    assert x.columns == tuple(ABC[int(value)] for value in x.compute()[0])


@pytest.mark.parametrize("partition", ["rows", "cols", "replicated"])
def test_every_index_form(ctx, partition):
    x = named(ctx, partition=partition, parts=None if partition == "replicated" else 2)
    mask = np.array([True, False, True])
    for key in [
        s[:, ::-1, ...],
        s[..., ::-1],
        s[..., :, ::-1],
        s[:, ..., [2, 0]],
        s[:, (2, -2)],
        s[:, range(2, 0, -1), ...],
        s[::-1, ...],
        s[...],
        (),
        s[[2, 0]],
        s[mask],
        s[:, mask],
        s[:, list(mask)],
        s[:, pd.Series([2, 1])],
        s[:, np.array([2, 1], np.uint8)],
        s[:, ctx.asarray(mask, parts=2)],
        s[:, x.mean(axis=0) > 1, ...],
        s[:, ctx.asarray([2, 2, 0])],
        s[ctx.asarray(mask), ::-1],
        s[:, x[0].argmax() :],
        s[1, None],
        s[None, 1, ::-1],
        s[None, 1, [2, 1]],
        s[:, 2, None],
        s[:, None, 1],
    ]:
        check_follow(x[key])
    assert x[:, :0].columns == x[:, 1:0:2].columns == x[:, []].columns == ()
    for key in [s[0], s[:, 0], s[0, :, None], s[None, :, 0], s[0, 0, None, None], x > 1]:
        assert x[key].columns is None


def test_transposes_rows_and_single_columns(cpu):
    x, mask = named(cpu), np.array([False, True, True])
    for same in [
        x.T.T,
        np.transpose(np.transpose(x), (1, 0)),
        np.transpose(x, (0, 1)),
        x.T[::-1].T,
        x.T[:, ::-1].T,
        x.T[mask].T,
        (x.T.persist() + 0.1).T,
        x[0][::-1][None],
        x[:, 1][:, None],
        x.T[2][None].T,
        x.col_slice(1, 3).col_slice(1, 2),
        x.mean(axis=0, keepdims=True),
        x.T.max(1)[None],
        np.linalg.norm(x[:1], axis=0, keepdims=True),
    ]:
        check_follow(same)
    for other in [
        x.T,
        x + x.T,
        mg.compress(mask, x.T).T,
        x.sum(axis=1, keepdims=True),
        x.sum(1)[None],
    ]:
        assert other.columns is None


def test_work_that_keeps_columns(cpu):
    x, plain = named(cpu)[:, ::-1], cpu.asarray(VALUES)
    means = x.with_columns(list("xyz")).mean(axis=0)
    for kept in [
        x - 1,
        2**x,
        -x,
        x > 0,
        x * x,
        plain + x,
        VALUES + x,
        x + pd.DataFrame(VALUES),
        x - means,
        x - means[None],
        x / x[:, :1],
        np.exp(x),
        np.maximum(0, x),
        *divmod(x, 2),
        *np.modf(x),
        np.where(np.isnan(x), means, x),
        np.where(x.with_columns(list("xyz")) > 0, x, 0),
        np.where(x > 0, 1, 0),
        np.clip(x, 0, 1),
        x.clip(max=means),
        x.round(1),
        np.round(a=x),
        np.nan_to_num(x),
        np.isclose(x, 1),
        np.copy(x),
        x.dot(2),
        mg.sigmoid(x),
        x.astype("uint8"),
        x.copy(),
        x.persist(),
        x.repartition("cols", 2),
        cpu.asarray(x, dtype=np.float32),
        mg.drop_nonfinite(x),
        mg.compress(x[:, 0] > 0, x),
    ]:
        assert kept.columns == CBA


def test_work_that_mixes_columns_gives_no_names(cpu):
    x = named(cpu)
    for mixed in [
        x[:, 1:] - x[:, :-1],
        x - pd.DataFrame(VALUES, columns=list("xyz")),
        np.where(x > 1, x, x.with_columns(list("xyz"))),
        x[:, :1] + VALUES,
        VALUES - x.mean(axis=0),
        x @ VALUES,
        np.matmul(x, x),
        x.dot(x),
        x.map_blocks(lambda block: block[:, ::-1]),
    ]:
        assert mixed.columns is None


def test_joins(cpu):
    x = named(cpu)
    for joined in [
        mg.concatenate([x, x[1:]]),
        mg.concatenate([VALUES, x], axis=-2),
        mg.concatenate([x[:, 2:], x[:, :2], VALUES[:, :0]], axis=1),
        np.concatenate((x[:, 1:], x[:, :1]), -1),
        np.concatenate([x.T[2:], x.T[:1]]).T,
        np.hstack([x[:, 2:], pd.DataFrame(VALUES[:, :1], columns=["a"])]),
        np.hstack([x[0, 2:], x[0, :2]])[None],
        np.vstack([x[1], x]),
        np.vstack([x[:, 2], x[:, 0]]).T,
        np.column_stack([x[:, 2], x[:, :2]]),
    ]:
        check_follow(joined)
    for doubtful in [
        mg.concatenate([x, x.with_columns(list("abz"))]),
        mg.concatenate([x, VALUES], axis=1),
        np.hstack([x, x**2]),
        np.hstack([x, x.T]),
        np.vstack([x[:, 0], x[:, 1]]),
        np.column_stack([x[0], x[1]]),
        np.concatenate([x[:, 0], x[:, 1]])[:, None],
    ]:
        assert doubtful.columns is None


def test_updates(cpu):
    other = named(cpu).with_columns(list("xyz"))
    for update, expected in [
        (lambda x: x.__iadd__(1), ABC),
        (lambda x: x.__isub__(other), ABC),
        (lambda x: x.fill(0), ABC),
        (lambda x: x.copy_from(other), ABC),
        (lambda x: x.__setitem__(s[:, 0], x[:, 1]), ABC),
        (lambda x: x.col_slice(0, 2).copy_from(x[:, 1:]), ABC),
        (lambda x: np.exp(VALUES, out=x), ABC),
        (lambda x: x.copy_from(x[:, ::-1]), CBA),
        (lambda x: x.__setitem__(s[:], x[:, ::-1]), CBA),
        (lambda x: x.assign(lambda v: v[:, ::-1] + 1, x), CBA),
        (lambda x: x.axpy(2, x[:, ::-1], 1), CBA),
        (lambda x: np.abs(x[:, ::-1], out=x), CBA),
        (lambda x: np.clip(x[:, ::-1], 0, 9, out=x), CBA),
        (lambda x: x.__imatmul__(np.eye(3)[::-1]), None),
        (lambda x: x.assign_gemm(x, np.eye(3)[::-1]), None),
    ]:
        x = named(cpu)
        view = x.col_slice(0, 2)
        update(x)
        assert (x.columns, view.columns) == (expected, expected and expected[:2])
    total = cpu.zeros((3, 3))
    total += named(cpu)
    check_follow(total)


def test_swapped_columns_are_saved_and_refused_as_such(cpu, tmp_path):
    x = cpu.asarray(a := sample((20, 3))).with_columns(ABC)
    model, swapped = LinearRegression().fit(x, a[:, 0]), x[:, ::-1, ...]
    mg.write(swapped, tmp_path / "x.parquet")
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "x.parquet")["a"], a[:, 0])
    for features in (swapped - 1, np.where(np.isnan(swapped), swapped.mean(axis=0), swapped)):
        with pytest.raises(mg.InvalidDataError, match="'c' where the fit had 'a'"):
            model.predict(features)


def test_columns_are_read_and_set_by_name(cpu):
    x = cpu.asarray(a := np.arange(12.0).reshape(4, 3), parts=2).with_columns(["a", "b", "c"])
    assert x["b"].compute().tolist() == a[:, 1].tolist()
    assert x[["c", "a"]].columns == ("c", "a") and x[2, ["c", "a"]].compute().tolist() == [8, 6]
    assert x[x.columns[1:]].columns == x[pd.Index(["b", "c"])].columns == ("b", "c")
    with pytest.raises((TypeError, IndexError)):
        x[None, "b"]
    x["a"] = x["b"] + x["c"]
    assert x[1:, "a"].compute().tolist() == [9, 15, 21] and x.columns == ("a", "b", "c")
    with pytest.raises(KeyError, match="no columns are named 'd', among 'a', 'b', 'c'"):
        x[["a", "d"]]
    with pytest.raises(KeyError, match="with_columns"):
        x.with_columns(None)["a"]


def test_axes_may_be_listed(cpu):
    a = np.arange(12.0).reshape(4, 3)
    medians = np.median(cpu.asarray(a).with_columns(list("abc")), axis=[0], keepdims=True)
    assert (medians.compute().tolist(), [*medians.columns]) == ([[4.5, 5.5, 6.5]], list("abc"))


def test_a_scalar_type_among_the_arguments_is_not_taken_for_a_frame(cpu):
    x = np.astype(cpu.ones((3, 2)).with_columns(["a", "b"]), np.float32)
    assert x.dtype == np.float32 and x.columns == ("a", "b")
