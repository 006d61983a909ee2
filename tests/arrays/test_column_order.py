"""Tables whose names show another order of the columns are not paired by position."""

import numpy as np
import pandas as pd
import pytest

import mgdense as mg
from tests.helpers import check

A = np.array([[30.0, 5000], [40, 7000]])
FRAME = pd.DataFrame(A[:, ::-1], columns=["pay", "age"])
s = np.s_

PAIRINGS = {
    "concatenate": lambda x, y: np.concatenate([x, A, y]),
    "mg.concatenate": lambda x, y: mg.concatenate([x, y]),
    "vstack": lambda x, y: np.vstack([x, y]),
    "vstack of a row": lambda x, y: np.vstack([x, y[0]]),
    "stack": lambda x, y: np.stack([x[0], y[0]], axis=1),
    "hstack": lambda x, y: np.hstack([x.T, y.T]),
    "column_stack": lambda x, y: np.column_stack([x.T, y[0]]),
    "diff": lambda x, y: np.diff(x, axis=0, prepend=y[:1]),
    "operator": lambda x, y: x - y,
    "comparison": lambda x, y: x == y,
    "ufunc": np.maximum,
    "means": lambda x, y: x - y.mean(axis=0),
    "where": lambda x, y: np.where(x > 35, x, y),
    "condition": lambda x, y: np.where(y > 35, x, 0),
    "clip": lambda x, y: np.clip(x, a_min=y.min(axis=0), a_max=None),
    "clip method": lambda x, y: x.clip(y),
    "allclose": np.allclose,
    "average": lambda x, y: np.average(x, 1, y[0]),
    "cov": np.cov,
    "corrcoef": lambda x, y: np.corrcoef(x=x.T, y=y[0], rowvar=False),
    "product": lambda x, y: x @ y.T,
    "matmul": lambda x, y: np.matmul(x, y[0]),
    "dot": lambda x, y: x.dot(y.T),
    "mg.dot": lambda x, y: mg.dot(x[0], y[0]),
    "vdot": mg.vdot,
    "gemm": lambda x, y: mg.gemm(x, y, trans_b=True),
    "gemv": lambda x, y: mg.gemv(x, y[0]),
    "column mask": lambda x, y: x[:, y.max(axis=0) > 100],
    "matrix mask": lambda x, y: x[y > 100],
    "+=": lambda x, y: x.__iadd__(y),
    "out": lambda x, y: np.add(x, y, out=x),
    "axpy": lambda x, y: x.axpy(2, y, x),
    "rows": lambda x, y: x.__setitem__(s[:1], y[:1]),
    "row": lambda x, y: x.__setitem__(0, y[0]),
    "listed rows": lambda x, y: x.__setitem__([1, 0], y),
    "listed names": lambda x, y: x.__setitem__(["age", "pay"], y),
    "broadcast": lambda x, y: x.__setitem__(..., y.mean(axis=0)),
    "column view": lambda x, y: x.col_slice(0, 2).copy_from(y),
}


def refused():
    return pytest.raises(mg.InvalidDataError, match=r"another order.*'age'.*Y\[list\(X.columns")


@pytest.fixture
def x(cpu):
    return cpu.asarray(A).with_columns(["age", "pay"])


@pytest.mark.parametrize("pair", PAIRINGS.values(), ids=PAIRINGS)
def test_another_order_is_refused_and_both_remedies_work(cpu, x, pair):
    y = cpu.asarray(FRAME)
    with refused():
        pair(x, y)
    check(x, A, exact=True)
    pair(x.copy(), y[list(x.columns)])
    pair(x.copy(), y.with_columns(None))
    pair(x.copy(), y.with_columns(["height", "weight"]))


def test_frames_and_their_summaries_count(x):
    for pair in (lambda: np.vstack([x, FRAME]), lambda: FRAME - x, lambda: x - FRAME.mean()):
        with refused():
            pair()
    check(x - FRAME.mean()[::-1], A - A.mean(axis=0))


def test_some_shared_names_are_enough(cpu):
    x, y, z = (cpu.ones((2, 3)).with_columns(n.split()) for n in ("age b c", "b age d", "i age b"))
    for pair in (lambda: x + y, lambda: x.copy_from(y), lambda: np.vstack([x, z])):
        with refused():
            pair()


def test_neighbouring_and_chosen_columns_pair_by_position(cpu):
    x = cpu.asarray(a := np.arange(8.0).reshape(2, 4) ** 2).with_columns(list("abcd"))
    first, second = np.triu_indices(4)
    check(x[:, 1:] - x[:, :-1], np.diff(a))
    check(x[:, first] * x[:, second], a[:, first] * a[:, second])
    check(x["a"] + x["b"], a[:, 0] + a[:, 1])
    x[["b", "a"]] = 2 * x[["b", "a"]]
    x[:, 1:] = x[:, :-1]
    check(x, a[:, [0, 0, 1, 2]] * [2, 2, 2, 1])
