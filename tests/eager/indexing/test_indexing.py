import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import mgdense as mg
from mgdense.testing import assert_allclose
from tests.helpers import LAYOUTS, check, check_all, each_layout, examples, layouts, sample, shapes


@each_layout
def test_slices(ctx, layout):
    a = sample()
    x = ctx.asarray(a, **layout)
    s = np.s_
    keys = [
        s[3:20, 2:7],
        s[:, 4],
        s[-1],
        s[5, -2],
        s[::-1],
        s[20:2:-3, ::2],
        s[9:9],
        s[..., None, 0],
    ]
    check_all(
        [*((x[key], a[key]) for key in keys), (x.T[2:, 1:][:, 3], a.T[2:, 1:][:, 3])], exact=True
    )
    assert x.T.order != x.order


def test_any_basic_index(ctx):
    @settings(max_examples=examples(ctx, 200))
    @given(shapes, st.data())
    def run(shape, data):
        a = sample(shape)
        x = ctx.asarray(a, **data.draw(layouts(shape))) + 1
        key = data.draw(basic_indices(shape, max_dims=2, allow_newaxis=True))
        check(x[key].persist(), (a + 1)[key], exact=True)

    run()


@each_layout
def test_lists_of_rows_and_columns(ctx, layout):
    a = sample()
    x, s = ctx.asarray(a, **layout) * 2, np.s_
    keys = [
        s[:, [1, 4, 4, 8]],
        s[:, [7, -9, 3, 7]],
        s[[22, 0, 9]],
        s[[3, 8], 2:],
        s[:, []],
        s[4, [5, 1]],
    ]
    pairs = [(x[key], (2 * a)[key]) for key in keys]
    rising = np.flatnonzero(a[:, 0] > 0)
    pairs += [(x[mg.flatnonzero(x[:, 0] > 0)], 2 * a[rising]), (x[:, 0][[9, 2]], 2 * a[[9, 2], 0])]
    check_all([*pairs, (x[x[:, 0].argmax()], 2 * a[a[:, 0].argmax()])], exact=True)


@each_layout
def test_concatenate(ctx, layout):
    a, b = sample(), sample(dtype=np.float32, seed=1)
    x = ctx.asarray(a, **layout)
    for other in LAYOUTS.values():
        y = ctx.asarray(b, **other)
        for axis in (0, 1):
            assert_allclose(
                mg.concatenate([x, y, b], axis), np.concatenate([a, b, b], axis), rtol=0
            )
    calls = [
        lambda v: np.concatenate([v[:, 0], v[0], v[:0, 1]]),
        lambda v: np.vstack([v, v[0]]),
        lambda v: np.hstack([v[:, :2], v]).sum(axis=0),
        lambda v: np.column_stack([np.ones(23), v]),
    ]
    check_all([(call(x), call(a)) for call in calls], scale=10)
    with pytest.raises(mg.ShapeError, match=r"\(23, 9\), \(9, 23\)"):
        mg.concatenate([x, x.T])


def test_a_slice_of_a_lazy_source_touches_only_what_it_needs(ctx, tmp_path):
    path = tmp_path / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (1 << 28, 1024))[-2, 3] = 7  # a terabyte
    for x in (ctx.read(path, parts=3), ctx.random((1 << 40, 1024), seed=0, parts=3)):
        assert (x + 1)[-3:, 2:5].compute().shape == (3, 3)
        assert x[:: len(x) // 4, [5, 1]].persist().shape == (4, 2)
        assert str(x).count("...") == 7
    assert float(ctx.read(path)[-2, 3]) == 7


def test_column_names_follow_the_columns(cpu):
    x = cpu.asarray(pd.DataFrame(sample((4, 3)), columns=list("abc")))
    found = [
        x[1:].columns,
        x[:, ::-2].columns,
        x[:, [1]].columns,
        x.col_slice(0, 2).columns,
        x[0].columns,
    ]
    assert found == [("a", "b", "c"), ("c", "a"), ("b",), ("a", "b"), None]


def test_bad_indices(cpu):
    x = cpu.ones((4, 3))
    with pytest.raises(IndexError, match=r"index 4 .*\(4, 3\)"):
        x[4]
    with pytest.raises(IndexError, match=r"index -4 .*axis 1"):
        x[:, [0, -4]]
    with pytest.raises(IndexError, match="one axis at a time"):
        x[[0], [1]]
    with pytest.raises(IndexError, match="too many"):
        x[0, 0, 0]
    with pytest.raises(IndexError, match=r"1\.5"):
        x[1.5]
    with pytest.raises(mg.ShapeError, match="at most 2"):
        x[None]


def test_a_list_that_is_parted_from_an_integer_comes_first(cpu):
    x, s = cpu.asarray(a := sample((4, 5)), parts=2), np.s_
    mask = np.arange(5) % 2 == 0
    for key in [
        s[1, None, [2, 0, 4]],
        s[1, None, mask],
        s[[2, 0, 3], None, 1],
        s[None, 1, ..., [2, 0, 4]],
        s[None, [2, 0, 3], ..., 1],
        s[None, 1, [2, 0, 4]],
        s[..., 1, [2, 0, 4], None],
    ]:
        check(x[key], a[key])
        x[key] = a[key] = np.arange(3.0).reshape(a[key].shape)
        check(x, a)
