"""A write that NumPy would pass through a view reaches the array, or is an error."""

import operator
import sys
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest

from mgdense.expr.nodes import Node
from tests.helpers import check, sample

A = sample((4, 4))
VIEWS = {
    "row": lambda x: x[0],
    "rows": lambda x: x[1:3],
    "all": lambda x: x[:],
    "name": lambda x: x["b"],
    "element": lambda x: x[0, 0, ...],
    "nested": lambda x: x[1:][::-1][0],
    "of a column view": lambda x: x.col_slice(0, 2)[0],
    "column view of": lambda x: x[:2].col_ref(0),
    "iterated": lambda x: next(iter(x)),
    "T": lambda x: x.T,
    "transpose": lambda x: x.transpose(),
    "real": lambda x: x.real,
    "reshape": lambda x: x.reshape(2, 8),
    "ravel": lambda x: x.ravel(),
    "np.reshape": lambda x: np.reshape(x, -1),
    "np.ravel": lambda x: np.ravel(a=x),
    "np.diagonal": np.diagonal,
    "np.diag": np.diag,
    "np.astype": lambda x: np.astype(x, x.dtype, copy=False),
}
WRITES = [
    lambda v: v.__setitem__(..., 5),
    lambda v: v.fill(0),
    lambda v: v.copy_from(1.0),
    lambda v: v.ax(2, v),
    lambda v: v.axpy(2, v, v),
    lambda v: v.assign(np.exp, v),
    lambda v: np.exp(v, out=v),
    lambda v: np.clip(v, 0, 1, out=v),
]
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def refused():
    return pytest.raises(ValueError, match=r"X\[\.\.\.\] = .*\.copy\(\)")


@pytest.fixture
def x(cpu):
    return cpu.asarray(A, parts=2).with_columns(list("abcd"))


def test_chained_assignment_and_a_loop_over_rows(x):
    with refused():
        x[0][1] = 5
    with refused():
        x[0][1:] += 5
    with refused():
        for row in x:
            row *= 2
    with refused():
        x[:2].assign_gemm(A[:2], A)
    check(x, A, exact=True)


@each_view
def test_every_write_to_a_view_is_refused(x, view):
    for write in WRITES:
        with refused():
            write(view(x))
        write(view(x).copy())
        write(view(x).persist())
    check(x, A, exact=True)


@each_view
def test_an_operator_on_a_view_is_an_error_before_the_array_is_used_again(x, view):
    uses = [np.asarray, operator.neg, str, dask.compute, lambda x: x.col_ref(0)]
    for use in (*uses, lambda x: x[:, :2][::-1].sum(), lambda x: x[[0, 1]]):
        with refused():
            part = view(x)
            part += 1
            assert "shape=(4, 4)" in repr(x)
            use(x)
        check(x, A, exact=True)


def test_assigning_another_place_does_not_hide_the_lost_write(x, cpu):
    row, other = x[0], cpu.zeros((4, 4))
    row += 1
    other[0] = row
    with refused():
        x[1] = row


def test_elements_that_the_update_did_not_cover_may_be_read(x):
    train = x[:3]
    train -= 1
    test = x[3:]
    test -= train[0]
    check(test, A[3:] - (A[0] - 1))
    with refused():
        float(x[2, 0])


def test_a_loop_over_row_numbers_is_refused_within_the_loop(x):
    with refused():
        for i in range(4):
            row = x[i]
            row *= 2


def test_augmented_assignment_through_xarray(x):
    labelled = pytest.importorskip("xarray").DataArray(x, {"c": list("abcd")}, ("r", "c"))
    expected = labelled.copy(data=A.copy())
    for table in (labelled, expected):
        table[1] += 1
        table[0, 0] -= 1
        table.loc[:, "b"] *= 2
    check(x, expected.values)
    with refused():
        labelled[1][0] = 5


def test_augmented_assignment_reaches_the_array(ctx):
    x, a = ctx.asarray(A, parts=2).with_columns(list("abcd")), A.copy()
    for y, column in ((x, x.col_ref(3)), (a, a[:, 3])):
        y[1:3] += 1
        y[:, 2] *= 2
        y[A[:, 0] > 0] += 1
        y[[3, 0]] -= y[0]
        y[0] += y[1]
        y[...] /= 2
        y[0, 0] += 1
        y[2:] @= A
        column[::2] += 1
        row = y[3]
        row *= 3
        y[3] = row
    x["b"] += 1
    a[:, 1] += 1
    check(x, a, scale=10)


def test_what_numpy_copies_may_be_updated(x):
    for copy in [
        x[[0, 1]],
        x[A[:, 0] > 0],
        x[x > 0],
        x[["b", "a"]],
        x[0, 0],
        *x[0],
        x[:2] + 1,
        x.flatten(),
        x.reshape(-1, copy=True),
        np.diag(x[0]),
        np.astype(x, x.dtype),
    ]:
        expected = copy.compute() + 1
        copy += 1
        check(copy, expected)
        copy.fill(0)
    check(x, A, exact=True)


def test_a_view_whose_sources_are_gone_is_an_array_like_any_other(cpu):
    x = cpu.arange(6).reshape(2, 3)
    x[0, 0] = 7
    x = x.T[1:]
    x += 1
    x[0, 0] = 0
    check(x, [[0, 5], [3, 6]])
    with refused():
        x[0][0] = 1


def test_threads_that_update_their_own_rows_lose_nothing(cpu):
    x, interval = cpu.zeros((4, 3)), sys.getswitchinterval()

    def count(row):
        for _ in range(60):
            x[row] += 1

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, range(4)))
    finally:
        sys.setswitchinterval(interval)
    check(x, np.full((4, 3), 60.0))


def test_a_first_read_loses_no_update_of_another_thread(cpu, tune, monkeypatch):
    x, tuned = cpu.zeros(3), Node.tuned
    tune(cpu, topk_fan_in=2)

    def update_meanwhile(node, tuning):
        monkeypatch.setattr(Node, "tuned", tuned)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(x.fill, 7).result()
        return tuned(node, tuning)

    monkeypatch.setattr(Node, "tuned", update_meanwhile)
    x.sum()
    check(x, np.full(3, 7.0))


def test_a_write_that_was_lost_in_another_thread_is_reported(x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: x[0].__iadd__(1).shape).result()
        with refused():
            x.compute()
