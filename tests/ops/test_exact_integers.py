"""Work on integers that float64 would round is exact wherever NumPy's is, or is refused."""

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, check_all

BIG = 2**62 + 1
IDS = BIG + np.random.default_rng(0).integers(0, 9, (12, 3))
LABELS = np.arange(12) % 4
UNSIGNED = IDS[::-1].astype(np.uint64)


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


WORK = [
    *(
        lambda x, m=method: np.quantile(x, [0.3, 1], axis=0, method=m)
        for method in ("lower", "higher", "nearest")
    ),
    lambda x: np.nanpercentile(x, 40, method="nearest"),
    lambda x: np.isin(x, [BIG, BIG + 3]),
    lambda x: np.searchsorted(np.sort(x[:, 0]), x[:, 1]),
    lambda x: np.searchsorted(np.sort(x[:, 0]), BIG + 4),
    lambda x: np.digitize(x, BIG + np.arange(0, 9, 2)),
    lambda x: np.histogram(x, BIG + np.arange(0, 9, 2))[0],
    lambda x: np.histogram(x, [BIG, BIG + 2, BIG + 5], weights=x // 64)[0],
    lambda x: np.bincount(x[:, 0] - BIG),
    lambda x: np.unique(x),
    lambda x: np.sort(x, axis=0),
    lambda x: np.argsort(x, axis=0, kind="stable"),
    lambda x: np.clip(x, BIG + 2, BIG + 5),
    lambda x: np.where(x > BIG + 3, x, BIG),
    lambda x: np.full_like(x, BIG),
    lambda x: assigned(x, np.s_[1:3], BIG),
    lambda x: assigned(x, [4, 2], [BIG, 1, 2]),
    lambda x: assigned(x, x > BIG + 3, BIG),
    lambda x: np.nanmax(x, axis=0),
    lambda x: np.nanargmin(x, axis=0),
    lambda x: np.nansum(x // 64, axis=0),
    lambda x: np.nanprod(x[:1], axis=0),
    lambda x: np.nancumsum(x // 64, axis=0),
    lambda x: np.cumprod(x, axis=0),
    lambda x: np.nan_to_num(x),
    lambda x: np.diff(x, axis=0, prepend=BIG),
    lambda x: x @ np.array([1, -1, 1]),
    lambda x: x.T @ (x - BIG),
    lambda x: np.vdot(x, x),
    lambda x: np.outer(x[0], [1, -1]),
    lambda x: np.diagonal(x),
    lambda x: np.trace(x),
    lambda x: np.triu(x),
]


@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_operations_match_numpy_exactly(embedded, partition):
    x = embedded.asarray(IDS, partition=partition, parts=2)
    for work in WORK:
        check(work(x), work(IDS), exact=True)
    check(mg.topk(x, 4, axis=0)[0], np.sort(IDS, axis=0)[:-5:-1])


def test_uint64_operands_count_as_int64(cpu):
    x, signed = cpu.asarray(IDS, parts=2), IDS[::-1]
    for work in [
        lambda x, y: x - y,
        lambda x, y: x - y[0, 0],
        lambda x, y: np.maximum(y, x),
        lambda x, y: np.where(x > y, x, y),
        lambda x, y: np.concatenate([x, y]),
        lambda x, y: np.clip(x, y[0, 0], None),
        lambda x, y: np.isin(x, y[0]),
        lambda x, y: np.searchsorted(np.sort(y[:, 0]), x),
        lambda x, y: np.histogram(x, np.unique(y))[0],
        lambda x, y: x @ y.T,
        lambda x, y: np.vdot(x, y),
    ]:
        check(work(x, UNSIGNED), work(IDS, signed))
    with pytest.raises(mg.InvalidDataError, match=str(2**63)):
        x - np.uint64(2**63)


def test_rounding_to_tens_is_exact(embedded):
    values = [sign * (BIG // 100 * 100 + n) for n in (0, 5, 15, 49, 50, 150) for sign in (1, -1)]
    x = embedded.asarray(values)
    check_all([(x.round(-d), [round(value, -d) for value in values]) for d in (1, 2, 9, 18)])


@pytest.mark.parametrize("op", ["min", "max"])
def test_extremes_of_groups_are_exact(ctx, op):
    x = ctx.asarray(IDS, parts=2)
    expected = np.array([getattr(IDS[label::4], op)(axis=0) for label in range(4)])
    check(mg.group_reduce(x, LABELS, op), expected)
    check(mg.group_reduce(x[:, 0], LABELS, op), expected[:, 0])
    with pytest.raises(mg.InvalidDataError, match=r"empty group.*round 46116.*np\.unique"):
        mg.group_reduce(x, LABELS, op, n_groups=5).compute()
    with_gap = mg.group_reduce(x - BIG, LABELS, op, n_groups=5)
    check(with_gap, np.vstack([expected - BIG, np.full(3, np.nan)]), exact=True)


def test_a_negative_power_is_refused_wherever_it_is_held(ctx):
    x = ctx.arange(4, parts=2)
    check(x ** x[::-1], [0, 1, 2, 1])
    check(2.0 ** (x - 1), [0.5, 1, 2, 4])
    for power in (lambda: x ** [1, 2, -1, 0], lambda: 2 ** (x - 1), lambda: x ** (x.min() - 1)):
        with pytest.raises(ValueError, match="negative power -1"):
            power().compute()


@pytest.mark.parametrize("value", [np.nan, np.inf, 2.0**31])
def test_an_assigned_real_must_fit_the_integers(ctx, value):
    x, reals = ctx.zeros(3, dtype=np.int32, parts=2), ctx.asarray([-1.9, 2.5, value], parts=2)
    check(assigned(x, np.s_[:2], reals[:2]), np.array([-1, 2, 0], np.int32))
    with pytest.raises(mg.InvalidDataError, match="does not fit int32"):
        assigned(x, ..., reals).compute()
    with pytest.raises(mg.InvalidDataError, match="does not fit int32"):
        x.fill(reals[2])
        x.compute()


def test_an_assigned_array_does_not_wrap_around(ctx):
    x, wide = ctx.zeros(2, dtype="int32", parts=2), ctx.asarray(np.array([7, BIG + 1]), parts=2)
    x[:1] = wide[:1]
    check(x, np.array([7, 0], "int32"), exact=True)
    x[:] = wide
    with pytest.raises(mg.InvalidDataError, match=str(BIG + 1)):
        x.compute()
