"""arange, eye, roll and stack."""

import numpy as np
import pytest

import mgdense as mg
from mgdense.testing import assert_allclose
from tests.helpers import SHAPE, check, check_all, each_layout, sample

RANGES = [
    (7,), (0,), (3, 3), (5, 2), (2, 30, 7), (9, -9, -4), (np.int32(4),), (2**62, 2**62 + 3),
    (0.5, 9), (0, 1, 0.125), (1, 1.3, 0.1), (5, 0, -0.75),
]  # fmt: skip


@pytest.mark.parametrize("layout", [{"parts": 3}, {"partition": "replicated"}])
def test_arange(ctx, layout):
    check_all((ctx.arange(*x, **layout), np.arange(*x)) for x in RANGES)
    for dtype in (np.float32, np.int32):
        check(ctx.arange(-3, 40, 2.5, dtype, **layout), np.arange(-3, 40, 2.5, dtype), exact=True)
    check(ctx.arange(1 << 40, **layout)[-2:], [(1 << 40) - 2, (1 << 40) - 1])


@each_layout
def test_eye(ctx, layout):
    check_all((ctx.eye(*SHAPE, k, **layout), np.eye(*SHAPE, k)) for k in (0, 2, -5, 9, -99))
    assert_allclose(ctx.eye(*SHAPE, dtype=bool, **layout), np.eye(*SHAPE, dtype=bool))


def test_a_huge_or_empty_eye(cpu):
    check(cpu.eye(10**7)[-2:, -3:], [[0.0, 1, 0], [0, 0, 1]])
    check(cpu.eye(0, 3), np.eye(0, 3))


@each_layout
def test_roll(ctx, layout):
    x = ctx.asarray(a := sample(), **layout)
    calls = [
        (3, 0),
        (-4, -1),
        (23, 0),
        (5,),
        (-100,),
        (9,),
        ((1, 2), (0, 1)),
        (2, (0, 0)),
        ((4, 7),),
    ]
    pairs = [(np.roll(x, *call), np.roll(a, *call)) for call in calls]
    assert {(ours.partition, ours.parts) for ours, _ in pairs} == {(x.partition, x.parts)}
    for part in (np.s_[:, 2], np.s_[:0], np.s_[1, 1]):
        pairs.append((np.roll(x[part], 4), np.roll(a[part], 4)))
    check_all(pairs, exact=True)


@each_layout
def test_stack(ctx, layout):
    def stacks(v):
        yield from (np.stack([v[:, 0], np.arange(23), v[:, 3] > 0], axis) for axis in (0, 1, -1))
        yield np.stack((v.max(), v[0, 0], 3))

    check_all(zip(stacks(ctx.asarray(sample(), **layout)), stacks(sample()), strict=True))


def test_names_follow_their_columns(cpu):
    x = cpu.ones((4, 3)).with_columns(["a", "b", "c"])
    assert np.roll(x, 1, 0).columns == np.stack([x[0], x[1]]).columns == ("a", "b", "c")
    assert np.roll(x, (5, 1), (0, -1)).columns == ("c", "a", "b")
    assert np.roll(x, 1).columns is np.stack([x[0], x[1]], 1).columns is None
    assert np.stack([x.sum(), x.max()]).columns is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ctx: ctx.arange(0, 5, 0), ValueError, "step=0"),
        (lambda ctx: ctx.arange(np.inf), ValueError, "stop=inf"),
        (lambda ctx: ctx.arange("5"), TypeError, "'5'"),
        (lambda ctx: ctx.arange(2**31 + 1, dtype=np.int32), mg.InvalidDataError, "2147483648"),
        (lambda ctx: ctx.eye(-1), mg.ShapeError, "negative"),
        (lambda ctx: ctx.eye(3, k=1.5), TypeError, "k must be an integer, got 1.5"),
        (lambda ctx: np.roll(ctx.ones(3), 1, 1), mg.ShapeError, "axis 1"),
        (lambda ctx: np.roll(ctx.ones(3), 0.5), TypeError, "float"),
        (lambda ctx: np.stack([ctx.ones(3), ctx.ones(4)]), mg.ShapeError, r"\(3,\), \(4,\)"),
        (lambda ctx: np.stack(ctx.ones((3, 3))), TypeError, "list of arrays"),
        (lambda ctx: np.stack([ctx.ones(6)] * 2, 2), mg.ShapeError, r"axis 2 .* \(6,\)"),
        (lambda ctx: ctx.arange(), TypeError, "stop=None"),
        (lambda ctx: np.stack([ctx.ones((3, 3))] * 2), mg.ShapeError, "2 dimensions"),
    ],
)
def test_mistakes(cpu, call, error, message):
    with pytest.raises(error, match=message):
        call(cpu)


def test_numbers_may_be_narrow_or_arrays_of_no_dimensions(cpu):
    four = cpu.arange(5).argmax()
    for found in (cpu.arange(np.array(4)), cpu.arange(four), cpu.arange(stop=4)):
        check(found, np.arange(4))
    check(cpu.arange(np.uint8(250), np.uint8(3), -100), [250, 150, 50])
    check(cpu.arange(0, 1, 1e39, dtype=np.float32), np.zeros(1, np.float32))
    x = cpu.asarray(a := sample((7, 5))).with_columns(list("abcde"))
    check(np.roll(x, (four, 1), (0, 1)), np.roll(a, (4, 1), (0, 1)))
    assert np.roll(x, four, 1).columns == tuple("bcdea")


@pytest.mark.parametrize("stack", [np.hstack, np.vstack, np.column_stack])
def test_single_values_stack(cpu, stack):
    a = np.arange(6.0).reshape(2, 3)
    x = cpu.asarray(a).with_columns(list("abc"))
    check(stack([x[0, 1], x.sum(), 7.0]), stack([a[0, 1], a.sum(), 7.0]))
    check(stack([x[1, :1], 7.0]), stack([a[1, :1], 7.0]))
