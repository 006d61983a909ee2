import operator
import tracemalloc

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr import work
from mgdense.testing import assert_allclose
from tests.helpers import LAYOUTS, check, check_all, each_layout, passes_of, sample, steps_of


def facts(x):
    return x.shape, x.dtype, x.partition, x.parts, x.order


@each_layout
def test_blas_style_updates_keep_the_targets_layout(ctx, layout):
    a, b = sample(seed=1), sample(seed=2)
    x, y = ctx.asarray(a, **LAYOUTS["cols-F"]), ctx.asarray(b, **LAYOUTS["rows-C"])
    old = sample(dtype=np.float32)
    target = ctx.asarray(old, **layout)
    for update, expected in [
        (lambda z: z.ax(2, x), 2 * a),
        (lambda z: z.axpy(x.max(), x, y), a.max() * a + b),
        (lambda z: z.axpy(-1, x, z), old - a),
        (lambda z: z.assign(np.exp, z), np.exp(old)),
        (lambda z: z.assign(lambda p, q, r, s: p * q + r - s, x, y, z, a), a * b + old - a),
        (lambda z: z.fill(7), np.full_like(a, 7)),
        (lambda z: z.fill(y.min()), np.full_like(a, b.min())),
        (lambda z: z.copy_from(y), b),
        (lambda z: z.copy_from(a[0]), np.broadcast_to(a[0], a.shape)),
        (lambda z: np.subtract(x, z, out=z), a - old),
        (lambda z: np.clip(z, 0, 1, out=z), old.clip(0, 1)),
    ]:
        z = target.copy()
        update(z)
        assert facts(z) == facts(target)
        assert_allclose(z, expected, atol=1e-6)
    check(target, old, exact=True)


def test_in_place_operators(embedded):
    for a, names in [
        (np.abs(sample()), "iadd isub imul itruediv ifloordiv imod ipow"),
        (sample(dtype=np.int32), "iand ior ixor ilshift irshift"),
    ]:
        for apply in (getattr(operator, name) for name in names.split()):
            x = embedded.asarray(a)
            assert apply(x, 3) is x
            check(x, apply(a.copy(), 3))


def test_earlier_expressions_and_slices_keep_the_old_value(ctx):
    a = sample((6, 6))
    x = ctx.asarray(a, parts=2)
    before = [x + 0, x.T, x[:, 1:3]]
    x += x.T
    x @= np.eye(6)[::-1]
    check_all(zip([*before, x], [a, a.T, a[:, 1:3], (a + a.T)[:, ::-1]], strict=True))


def test_fill_reads_nothing(ctx):
    x = ctx.ones((4, 3)).map_blocks(lambda block: 1 // 0)
    x.fill(2)
    check(x, np.full((4, 3), 2.0))


def test_a_bad_update_changes_nothing(cpu):
    x, labels = cpu.ones((4, 3)), cpu.asarray([1, 2])
    with pytest.raises(mg.ShapeError, match=r"\(3, 4\).*\(4, 3\)"):
        x.copy_from(x.T)
    with pytest.raises(mg.ShapeError, match="one number"):
        x.axpy(x, x, x)
    with pytest.raises(mg.ShapeError, match=r"\(2,\).*\(4,\)"):
        x[:, 0] = labels
    with pytest.raises(mg.ShapeError, match=r"np\.where"):
        x[x > 0] = np.ones(12)
    with pytest.raises(mg.ShapeError, match="product"):
        x @= np.ones((3, 1))
    for too_large in (2**40, np.int64(2**40), [2**40] * 2):
        with pytest.raises((OverflowError, mg.InvalidDataError)):
            labels.astype(np.int32)[:] = too_large
    with pytest.raises(TypeError, match=r"float64.*int64"):
        labels += 0.5
    with mg.Context(device="cpu") as other, pytest.raises(mg.ContextError):
        x.copy_from(other.ones((4, 3)))
    check_all([(x, np.ones((4, 3))), (labels, [1, 2])])


@each_layout
def test_item_assignment(ctx, layout):
    a, s = sample(), np.s_
    x = ctx.asarray(a, **layout)
    before = facts(x)
    for key, value in [
        (s[2:19, 3:6], lambda v: 5),
        (s[::-3, 1::2], lambda v: v[:8, :4]),
        (s[1:], lambda v: v[:-1]),
        (s[:, -1], lambda v: v.sum(axis=1)),
        (s[4], lambda v: np.arange(9)),
        (s[7, 7], lambda v: v.max()),
        (s[5:5], lambda v: 1),
        (s[:, [6, 0]], lambda v: v[:, :2]),
        (s[[3, 20, 4]], lambda v: v[0]),
        (a[:, 0] > 0, lambda v: -1),
        (s[:, np.arange(9) % 3 > 0], lambda v: v[:, :6] * 2),
    ]:
        x[key], a[key] = value(x), np.copy(value(a))
        assert_allclose(x, a, atol=1e-13)
    x[x > 1], a[a > 1] = 0, 0
    x[x[:, 1] > 0] *= 3
    a[a[:, 1] > 0] *= 3
    assert_allclose(x, a, atol=1e-13)
    assert facts(x) == before


@each_layout
def test_column_views_follow_and_write_through(ctx, layout):
    a = sample()
    x = ctx.asarray(a, **layout)
    before, column, middle = facts(x), x.col_ref(-1), x.col_slice(2, 6)
    x *= 2
    a *= 2
    check_all([(column, a[:, -1]), (middle, a[:, 2:6])])
    column.axpy(3, x.col_ref(0), column)
    a[:, -1] += 3 * a[:, 0]
    middle += 1
    a[:, 2:6] += 1
    middle.col_ref(1).fill(9)
    a[:, 3] = 9
    column[::2] = 0
    a[::2, -1] = 0
    check_all([(x, a), (middle, a[:, 2:6]), (mg.dot(column, column), a[:, -1] @ a[:, -1])])
    assert facts(x) == before


def test_gram_schmidt_through_column_views(ctx):
    q = ctx.asarray(sample((40, 12)), parts=2)
    for j in range(12):
        column = q.col_ref(j)
        if j:
            done = q.col_slice(0, j)
            column -= done @ (done.T @ column)
        column.ax(1 / mg.nrm2(column), column)
    check(q.T @ q, np.eye(12))


@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_reading_a_column_view_copies_nothing(cpu, partition):
    x = cpu.ones((1000, 50), partition=partition, parts=2).persist()
    x.col_ref(3).fill(2)
    for view in (x.col_ref(7), x.col_slice(5, 9)):
        assert not steps_of(mg.nrm2(view), kind=work.Assemble) and passes_of(mg.nrm2(view)) == 1


def test_bad_column_bounds(cpu):
    x = cpu.ones((4, 3))
    for bounds in [(2, 1), (0, 4), (-4, 2)]:
        with pytest.raises(IndexError, match=r"\(4, 3\)"):
            x.col_slice(*bounds)
    with pytest.raises(IndexError, match="index 3"):
        x.col_ref(3)
    with pytest.raises(mg.ShapeError, match="matrix"):
        x.col_ref(0).col_ref(0)


@each_layout
@pytest.mark.parametrize("flags_per_tile", [0, 2, 4096], ids=["tiles", "span", "mask"])
def test_listed_assignment_by_each_method(ctx, layout, flags_per_tile, tune):
    tune(ctx, flags_per_tile=flags_per_tile)
    source, s, pairs = sample(seed=1), np.s_, []
    x, y = ctx.asarray(sample(), **layout), ctx.asarray(source, parts=3)
    for key, value in [
        (s[[3]], lambda v: 1),
        (s[[8, 5, 6]], lambda v: v[:3]),
        (s[[-1, 0, 7, 22, 6]], lambda v: source[:5]),
        (s[[20, 2], ::-2], lambda v: v[1, :5]),
        (s[::-1, [4, 2]], lambda v: v[:, :2]),
        (s[4, [8, 0, 1]], lambda v: v[0, :3]),
        (s[:, [1, 7]], lambda v: v[:, :1]),
        (s[5:5, [1, 7]], lambda v: 2),
        (s[[]], lambda v: 2),
    ]:
        pairs.append((x.copy(), sample()))
        pairs[-1][0][key], pairs[-1][1][key] = value(y), value(source)
        assert facts(pairs[-1][0]) == facts(x)
    check_all(pairs, exact=True)
    check_all([(z.sum(axis=0), a.sum(axis=0)) for z, a in pairs[:3]], scale=10)


def test_listed_assignment_takes_memory_for_the_index_alone(cpu):
    x = cpu.zeros((length := 10**11, 2), parts=4)
    rows, values = np.linspace(length - 1, 9, 300, dtype=int), sample((300, 2))
    tracemalloc.start()
    try:
        x[[3]] = 1
        x[rows] = values
        x[cpu.asarray([5, 7]), 1] = [2, 3]
        x[[3, 4]] += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20
    check(x[3:8], np.array([[2.0, 2], [1, 1], [0, 2], [0, 0], [0, 3]]))
    check_all([(x[row], values[n]) for n, row in enumerate(rows) if n % 50 == 0])
