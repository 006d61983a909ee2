"""An expression may be deeper than Python's stack."""

import inspect
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr.recursion import nested
from tests.helpers import check, sample

A, ORDER = sample((6, 6)), np.array([3, 1, 2, 5, 0, 4])


@contextmanager
def short_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 130)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def assigned(y, key, values):
    y = y.copy()
    y[key] = values
    return y


def ours(method, *args):
    return lambda y: getattr(y, method)(*args) if isinstance(y, mg.Array) else y


STEPS = {
    "slice": lambda y: y[::-1],
    "transpose": lambda y: y.T,
    "cast": lambda y: y.astype(np.float32).astype(np.float64),
    "join": lambda y: np.concatenate([y[1:], y[:1]]),
    "reshape": lambda y: y.reshape(4, 9).reshape(6, 6),
    "sliced reshape": lambda y: y.ravel()[::-1].reshape(6, 6),
    "reduction": lambda y: y - y.max(axis=1, keepdims=True),
    "gather": lambda y: y[ORDER],
    "ascending list": lambda y: y[[0, 1, 1, 3, 4, 5]],
    "product": lambda y: y @ np.eye(6)[ORDER],
    "sort": lambda y: np.sort(y, axis=0).T,
    "assignment": lambda y: assigned(y, np.s_[1:3], y[2:4]),
    "listed assignment": lambda y: assigned(y, [4, 1], y[:2]),
    "roll": lambda y: np.roll(y, 1),
    "map_blocks": ours("map_blocks", np.positive),
    "repartition": lambda y: ours("repartition", "cols", 2)(y.T),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("partition", ["rows", "replicated"])
def test_a_chain_of_each_kind_on_a_short_stack(cpu, step, partition):
    y = cpu.asarray(A, partition=partition, parts=2 if partition == "rows" else None)
    expected = A
    with short_stack():
        for _ in range(220):
            y, expected = step(y), step(expected)
        assert "Passes" in y.explain() and "shape=(6, 6)" in repr(y) and str(y)
        values = y.compute()
    check(values, expected, exact=True)


def test_a_chain_of_all_kinds_reaches_the_workers(ctx):
    y, expected = ctx.asarray(A, parts=2), A
    for step in [*STEPS.values()] * 4:
        y, expected = step(y), step(expected)
    check(y.persist(), expected, exact=True)


def test_differences_of_high_order(cpu):
    a = np.random.default_rng(0).integers(-9, 9, 400)
    with short_stack():
        zeros, wrapped = mg.compute(
            np.diff(cpu.arange(2000), 300), np.diff(cpu.asarray(a, parts=2), 300)
        )
    check(zeros, np.zeros(1700, int))
    check(wrapped, np.diff(a, 300))


def test_many_shifts_and_nested_column_views(cpu):
    x = view = cpu.asarray(A, parts=2)
    with short_stack():
        rolled = np.roll(x, [1] * 2002, [0, 1] * 1001).compute()
        for _ in range(2000):
            view = view.col_slice(0, 3)
        view.col_ref(2).fill(7)
    check(rolled, np.roll(A, (1001, 1001), (0, 1)))
    check(x, assigned(A, np.s_[:, 2], 7))


def test_a_chain_that_streams_from_a_file(cpu, tmp_path, tune):
    np.save(tmp_path / "a.npy", A)
    tune(cpu, free_bytes=0)
    y = cpu.read(tmp_path / "a.npy", parts=2)
    with short_stack():
        for _ in range(200):
            y = y[::-1, ::-1] + 1
        total = y.sum().compute()
    check(total, (A + 200).sum())


def test_a_long_chain_is_dropped(cpu):
    y = cpu.zeros((6, 6), parts=2)
    with short_stack():
        for _ in range(20_000):
            y = y.T
        assert not y.reads_files
        del y


def test_an_error_deep_in_a_nested_recursion_reaches_the_caller():
    def descend(levels):
        return nested(descend, levels - 1) if levels else 1 // levels

    with short_stack(), pytest.raises(ZeroDivisionError):
        descend(200)


def test_a_nested_recursion_keeps_the_callers_context():
    def descend(levels):
        return nested(descend, levels - 1) if levels else np.geterr()["over"]

    with np.errstate(over="raise"):
        assert descend(200) == "raise"
