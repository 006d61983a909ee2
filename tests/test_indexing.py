import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import mgdense as mg
from tests.helpers import check, check_all, each_layout, examples, layouts, sample, shapes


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


def test_bad_indices(cpu):
    x = cpu.ones((4, 3))
    with pytest.raises(IndexError, match=r"index 4 .*\(4, 3\)"):
        x[4]
    with pytest.raises(IndexError, match="too many"):
        x[0, 0, 0]
    with pytest.raises(IndexError, match=r"1\.5"):
        x[1.5]
    with pytest.raises(mg.ShapeError, match="at most 2"):
        x[None]
