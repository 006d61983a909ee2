import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, check_all, each_layout, sample


@each_layout
def test_whole_rows_of_each_operand_on_any_layout(ctx, layout):
    a, b, c = sample(), sample(23, seed=1), sample((23, 2), seed=2)
    x, y = ctx.asarray(a, **layout), ctx.asarray(b, parts=(3, 20))
    mixed = x.map_rows(lambda v, w, u: v.max(axis=1) - w * u[:, 1], y, c)
    least = x.map_rows(lambda v: v.argsort(axis=1)[:, :2], width=2, dtype=int)
    pairs = [
        (x.map_rows(lambda v: v.cumsum(axis=1), width=9), a.cumsum(axis=1)),
        (mixed, a.max(axis=1) - b * c[:, 1]),
        (least, a.argsort(axis=1)[:, :2]),
        (y.map_rows(lambda w, v: w[:, None] * v[:, :3], x, width=3).sum(axis=0), b @ a[:, :3]),
    ]
    check_all(pairs, scale=10)
    mg.testing.assert_allclose(x.map_rows(lambda v: v[:, ::-2], width=5), a[:, ::-2])


def test_it_is_lazy_and_never_sees_an_empty_block(ctx):
    def first(rows):
        return rows[:, 0] + 1 // len(rows) * 0

    ctx.ones((4, 3)).map_rows(lambda rows: 1 // 0).explain()
    check(ctx.ones((2, 6), partition="cols", parts=5).map_rows(first), np.ones(2))
    check(ctx.ones((0, 6)).map_rows(first), np.ones(0))
    check(ctx.ones((5, 0)).map_rows(lambda rows: rows.sum(axis=1) + 2), np.full(5, 2.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.map_rows(x), TypeError, "function first"),
        (lambda x: x.map_rows(np.add, np.ones(3)), mg.ShapeError, r"\(4, 3\), \(3,\)"),
        (lambda x: x.sum().map_rows(abs), mg.ShapeError, "rows"),
        (lambda x: x.map_rows(abs, width=-1), mg.ShapeError, "width"),
        (lambda x: x.map_rows(abs, width=1.5), mg.ShapeError, "1.5"),
        (lambda x: x.map_rows(abs).compute(), mg.ShapeError, r"\(4, 3\).*width="),
        (lambda x: x.map_rows(lambda v: v[1:], width=3).compute(), mg.ShapeError, "keep the rows"),
        (lambda x: x.map_rows(lambda v: v > 0, width=3).compute(), TypeError, "dtype=np.bool"),
        (lambda x: x.map_rows(lambda v: 1).compute(), TypeError, "map_rows function must return"),
        (lambda x: x.map_rows(lambda v, w: w.fill(0), x).compute(), ValueError, "read-only"),
    ],
)
def test_mistakes(cpu, call, error, message):
    with pytest.raises(error, match=message):
        call(cpu.ones((4, 3)))
