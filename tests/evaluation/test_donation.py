"""`persist` writes updates over an array's old blocks, but only if nothing else can see those."""

import signal
import threading
import tracemalloc

import numpy as np
import pytest

import mgdense as mg
from mgdense.evaluation.donation import Donation
from mgdense.runtime.embedded import Embedded
from tests.helpers import check, sample

SHAPE = (600, 300)
A, B = sample(SHAPE), sample(SHAPE, seed=1)


@pytest.fixture
def ctx(embedded, tune):
    tune(embedded, panel_bytes=1 << 16, large_bytes=1 << 20)
    return embedded


def addresses(x):
    blocks = [held.block for held in x._node.op.blocks]
    return [b.ctypes.data if isinstance(b, np.ndarray) else b.data.ptr for b in blocks]


def updated(statement, x, y):
    exec(statement, {"np": np, "x": x, "y": y})


def persists_in_place(x, statement, y=None):
    """Whether `x` is stored where it was, after the update."""
    before = addresses(x)
    updated(statement, x, y)
    return addresses(x.persist()) == before


@pytest.mark.parametrize(
    "layout", [{"parts": 1}, {"parts": 3}, {"partition": "cols", "parts": 2, "order": "F"}]
)
@pytest.mark.parametrize(
    ("statement", "is_in_place"),
    [
        ("x += y", True),
        ("x *= 2; x -= y[0]", True),
        ("x -= x.max(axis=0)", True),
        ("np.maximum(x, y, out=x)", True),
        ("x[x > 1] = 0", True),
        ("x[190:210] = 5", True),
        ("x[7, 8] = 5; x[300:310, ::2] = np.arange(150)", True),
        ("x[10:20] += y[30:40]", True),
        ("x[3] *= 2", True),
        ("x[250:260, 3:9] -= x[260:270, 3:9] * y[1:11, :6]", True),
        ("x[:, 4] = x[:, 9]", True),
        ("x[11:21] = x[10:20]", False),
        ("x[10:20] = x[10:20][::-1]", False),
        ("x += x[::-1]", False),
        ("x[:300, :300] += x[:300, :300].T", None),
        ("x -= x[0]", None),
        ("x[:200] = x[400:]", None),
        ("t = x[5].copy(); x[5] = x[500]; x[500] = t; del t", None),
    ],
)
def test_updates_match_numpy(ctx, layout, statement, is_in_place):
    x, y, expected = ctx.asarray(A, **layout), ctx.asarray(B, **layout), A.copy()
    assert is_in_place in (None, persists_in_place(x, statement, y))
    updated(statement, expected, B)
    check(x, expected, exact=True)
    x *= 2
    check(x.persist(), 2 * expected, exact=True)
    check(y, B, exact=True)


def test_each_round_of_a_loop_is_in_place(ctx):
    x, expected = ctx.asarray(A, parts=3), A.copy()
    for start in range(0, 600, 120):
        for statement in (f"x[{start}:{start + 9}] += 1", "x *= 2"):
            assert persists_in_place(x, statement)
            updated(statement, expected, None)
        assert float(x.max()) == expected.max()
    check(x, expected, exact=True)


@pytest.mark.parametrize("seed", range(4))
def test_random_updates_of_regions_match_numpy(ctx, monkeypatch, seed):
    monkeypatch.setattr("mgdense.backends.cpu.tiles.TILE", 1 << 10)  # so that a wrong order shows
    rng, expected = np.random.default_rng(seed), A.copy()
    x, y = (ctx.asarray(a, parts=seed + 1, order="CF"[seed % 2]) for a in (A, B))

    def span(length):
        start, step = rng.integers(70), rng.integers(1, 3)
        first, last = start + 1, start + 1 + step * (length - 1)
        return f"{first}:{last + 1}:{step}" if rng.random() < 0.8 else f"{last}:{start}:-{step}"

    in_place = 0
    for _ in range(25):
        statements = []
        for _ in range(rng.integers(1, 3)):
            shape = rng.choice([1, 8, 60], 2)
            target, source = (", ".join(map(span, shape)) for _ in range(2))
            sign, name = rng.choice(["=", "-="]), rng.choice(["x", "y"])
            statements.append(f"x[{target}] {sign} {name}[{source}] + 1")
        in_place += persists_in_place(x, "; ".join(statements), y)
        updated("; ".join(statements), expected, B)
        check(x, expected, exact=True)
    assert in_place > 10


def kept_by_a_function(x):
    kept = []
    float(x.map_blocks(lambda block: kept.append(block) or block + 1).sum())
    return kept[0]


def with_the_same_last_block(x):
    (other := x.copy())[0] = A[0]
    return other.persist()


OWNERS = {
    "copy": (lambda x: x.copy(), A),
    "persisted again": (lambda x: x.persist(), A),
    "slice": (lambda x: x[5:50], A[5:50]),
    "expression": (lambda x: x + 1, A + 1),
    "reduction": (lambda x: x.max(axis=0), A.max(axis=0)),
    "stored reshape": (lambda x: x.ravel().persist(), A.ravel()),
    "stored transpose": (lambda x: x.T.persist(), A.T),
    "stored slice": (lambda x: x[200:].persist(), A[200:]),
    "stored rows": (lambda x: x[210:220].ravel().persist(), A[210:220].ravel()),
    "stored update": (with_the_same_last_block, A),
    "placed": (lambda x: x.persist(where="gpu"), A),
    "function": (lambda x: x.map_blocks(lambda block: block), A),
    "function's result": (lambda x: x.map_blocks(lambda block: block).persist(), A),
    "function's argument": (kept_by_a_function, A[:200]),
    "Dask array": (lambda x: x.to_dask(), A),
}


@pytest.mark.parametrize("name", OWNERS)
def test_another_owner_keeps_its_values(ctx, name):
    (make, expected), x = OWNERS[name], ctx.asarray(A, parts=3)
    other = make(x)
    x += 1
    check(x.persist(), A + 1, exact=True)
    other = other.compute() if hasattr(other, "compute") else other
    check(other.get() if hasattr(other, "get") else other, expected, exact=True)


def test_an_owner_of_a_value_between_two_updates_keeps_it(ctx):
    x = ctx.asarray(A, parts=3)
    x += 1
    between = x.copy()
    x *= 2
    check(x.persist(), 2 * (A + 1), exact=True)
    check(between, A + 1, exact=True)
    assert np.shares_memory(x, between)


def test_blocks_are_reused_once_their_other_owner_is_gone(ctx):
    x = ctx.asarray(A, parts=3)
    before, other = addresses(x), x.copy()
    x += 1
    assert addresses(x.persist()) != before
    del other
    assert addresses(x.persist()) == before


def test_a_column_view_follows_the_update(ctx):
    x = ctx.asarray(A, parts=3)
    column = x.col_ref(2)
    x += 1
    x.persist()
    check(column, A[:, 2] + 1, exact=True)


def test_borrowed_memory_is_not_changed(cpu, tune):
    tune(cpu, panel_bytes=1 << 16, large_bytes=1 << 20)
    x = cpu.asarray(lent := A.copy(), copy=False, parts=3)
    x[0] = 1
    x += 1
    x.persist()
    check(lent, A, exact=True)


def test_the_peak_is_one_array_and_the_check_of_capacity_knows(cpu, monkeypatch):
    x = cpu.ones((9000, 1000), parts=2).persist()
    monkeypatch.setattr(cpu._runtime.backend, "room", lambda needed: x.nbytes // 2)
    with pytest.raises(mg.OutOfMemoryError):
        (x + 1).persist()
    tracemalloc.start()
    try:
        x.axpy(2, x, x)
        x = x.persist()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 20
    finally:
        tracemalloc.stop()
    assert float(x.min()) == float(x.max()) == 3


def before_overwriting(monkeypatch, ctx, action):
    """Calls `action` when all is prepared."""
    postponed = Embedded.postponed
    monkeypatch.setattr(Embedded, "postponed", lambda *args: (postponed(*args), action())[0])


def after_each_block(monkeypatch, ctx, action):
    postponed = (backend := ctx._runtime.backend).postponed

    def followed(work, inputs):
        start = postponed(work, inputs)
        return lambda: (start(), action())[0]

    monkeypatch.setattr(backend, "postponed", followed)


@pytest.mark.parametrize("when", [before_overwriting, after_each_block])
def test_interrupts_leave_the_array_whole(ctx, monkeypatch, when):
    x = ctx.asarray(A, parts=3)
    x += 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        when(patch, ctx, lambda: signal.raise_signal(signal.SIGINT))
        x.persist()
    check(x, A + 1, exact=True)
    check(x.persist(), A + 1, exact=True)


def test_a_fault_of_the_device_halfway_is_never_a_wrong_value(ctx, monkeypatch):
    x = ctx.asarray(A, parts=3)
    x += 1
    after_each_block(monkeypatch, ctx, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.persist()
    with pytest.raises(mg.DataLostError, match="failed halfway"):
        x.compute()


def test_an_update_that_is_refused_changes_nothing(ctx):
    a, b = sample(SHAPE, np.int64), B.copy()
    b[-1, -1] = np.nan
    x = ctx.asarray(a, parts=3)
    x += 1
    x[300:] = ctx.asarray(b, parts=3)[300:]
    with pytest.raises(ValueError):
        x.persist()
    check(x[:300], a[:300] + 1)


def test_a_thread_that_takes_the_array_meanwhile_becomes_an_owner(ctx, monkeypatch):
    x, taken = ctx.asarray(A, parts=3), []
    x += 1
    thread = threading.Thread(target=lambda: taken.append(2 * x))
    before_overwriting(monkeypatch, ctx, lambda: (thread.start(), thread.join()))
    check(x.persist(), A + 1, exact=True)
    check(taken[0], 2 * (A + 1), exact=True)


def test_two_arrays_that_donate_the_same_blocks_at_once_both_count(ctx, monkeypatch):
    x = ctx.asarray(A, parts=3)
    other, persist = x.copy(), Donation.persist
    x += 1
    other *= 2

    def after_the_other(donation):
        monkeypatch.setattr(Donation, "persist", persist)
        check(other.persist(), 2 * A, exact=True)
        persist(donation)

    monkeypatch.setattr(Donation, "persist", after_the_other)
    check(x.persist(), A + 1, exact=True)
