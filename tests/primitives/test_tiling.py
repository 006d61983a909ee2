"""Products that feed passes: the right values, with the product never stored."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgdense as mg
from mgdense.expr import work
from mgdense.plan import costs
from tests.helpers import check, check_all, examples, layouts, plan_of, sample, steps_of

PANEL = 16 << 10


def softmax_times(s, v):
    e = np.exp(s - s.max(axis=1, keepdims=True))
    return (e / e.sum(axis=1, keepdims=True)) @ v


def with_a_low_corner(s):
    s[:3, :3] = -np.inf
    return s


CALLS = {
    "nearest": lambda x, c, y, v: (x @ c).argmin(axis=1),
    "kernel": lambda x, c, y, v: np.exp(x @ x.T / 9) @ v,
    "residual": lambda x, c, y, v: ((y - x @ c) ** 2).sum(),
    "columns": lambda x, c, y, v: (x @ c).var(axis=0),
    "transposed": lambda x, c, y, v: (x @ c).T[::-1, 1::2].argmax(),
    "from the left": lambda x, c, y, v: v @ np.tanh(x @ c),
    "two products": lambda x, c, y, v: (x @ c * (x @ (c + 1)) > y).sum(axis=1),
    "attention": lambda x, c, y, v: softmax_times(x @ x.T, x),
    "gradient": lambda x, c, y, v: (f := np.tanh(x @ c)).T @ np.tanh(f @ y[0] - v),
    "listed": lambda x, c, y, v: (x @ x.T)[[-1, 2, 0, 2]] + (x @ x.T)[:, [5, 0]].sum(),
    "masked": lambda x, c, y, v: (x @ c)[:, np.arange(c.shape[1]) % 97 == 1],
    "assigned": lambda x, c, y, v: with_a_low_corner(x @ x.T).argmax(axis=1),
    "joined": lambda x, c, y, v: np.concatenate([x @ c, y], axis=1).sum(axis=1),
    "corner": lambda x, c, y, v: (x @ x.T)[:5, -3:] + 1,
}


def operands(rows, width, columns):
    shapes = (rows, width), (width, columns), (rows, columns), rows
    return [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("partition", ["rows", "cols", "replicated"])
def test_the_product_is_never_stored(ctx, name, partition, tune):
    tune(ctx, panel_bytes=PANEL, large_bytes=PANEL, small_bytes=4096)
    arrays = operands(400, 8, 390)
    layout = {"partition": partition, "parts": None if partition == "replicated" else 2}
    result = CALLS[name](*(ctx.asarray(a, **layout) for a in arrays))
    made = [step.output.nbytes for step in steps_of(result, kind=work.Multiply)]
    assert max(made, default=0) <= arrays[0].nbytes
    check(result, CALLS[name](*arrays), scale=1e4)


def test_any_shapes_and_layouts(ctx, tune):
    tune(ctx, panel_bytes=256, large_bytes=256, small_bytes=64)

    @settings(max_examples=examples(ctx, 150))
    @given(
        st.tuples(st.integers(6, 30), st.integers(1, 5), st.integers(2, 25)),
        st.sampled_from([*CALLS]),
        st.data(),
    )
    def run(sizes, name, data):
        arrays = operands(*sizes)
        ours = [ctx.asarray(a, **data.draw(layouts(a.shape))) for a in arrays]
        check(CALLS[name](*ours), CALLS[name](*arrays), scale=1e4)

    run()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_a_product_feeds_a_compaction(ctx, partition, order, tune):
    tune(ctx, panel_bytes=PANEL, large_bytes=PANEL, small_bytes=4096)
    a = np.round(3 * sample((300, 4)))
    x = ctx.asarray(a, partition=partition, parts=2, order=order)
    check(mg.flatnonzero(x @ x.T > 40), np.flatnonzero(a @ a.T > 40))
    check(mg.copy_if(x @ x.T, lambda s: s > 40), (a @ a.T)[a @ a.T > 40], exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_reductions_share_the_tiles_and_ties_go_to_the_first(embedded, dtype, tune):
    tune(embedded, panel_bytes=PANEL, large_bytes=PANEL, small_bytes=4096)
    a = np.round(2 * sample((700, 3))).astype(dtype)
    x = embedded.asarray(a, parts=2)
    s, expected = x @ x.T, a @ a.T
    pairs = [(s.argmax(axis=1), expected.argmax(axis=1)), (s.max(axis=1), expected.max(axis=1))]
    assert len(steps_of(*(ours for ours, _ in pairs), kind=work.ReduceBlock)) == 2
    check_all(pairs, exact=True)


def test_the_bits_do_not_depend_on_the_workers(cluster, context_for, tune):
    def sums(ctx):
        tune(ctx, panel_bytes=PANEL, large_bytes=PANEL, small_bytes=4096)
        x = ctx.random((900, 8), seed=0, dtype=np.float32, parts=3).persist()
        return mg.compute(np.exp(x @ x.T / 9) @ x[:, 0], (x @ x.T).sum(axis=0))

    for found, expected in zip(sums(cluster), sums(context_for(cluster.device)), strict=True):
        check(found, expected, exact=True)


def test_a_pass_by_rows_makes_each_tile_once(embedded, tune):
    tune(embedded, panel_bytes=PANEL, large_bytes=PANEL)
    a, c, _, v = operands(900, 4, 50)

    def results(x):
        f = np.tanh(x @ c)
        return f.T @ (f @ c[0] - v), f.max(axis=1), f.sum()

    ours = results(embedded.asarray(a, parts=2))
    assert len(steps_of(*ours, kind=work.RowPass | work.ReduceBlock | work.Multiply)) == 2
    check_all(zip(ours, results(a), strict=True), scale=1e4)


def test_a_few_rows_of_a_huge_product(embedded):
    x = embedded.asarray(a := sample((1_000_000, 2)))
    check((x @ x.T)[[900_000, 3]], a[[900_000, 3]] @ a.T, scale=10)


def test_a_million_rows_plan_a_tile_and_not_the_product(embedded):
    x = embedded.random((1_000_000, 128), seed=0, dtype=np.float32)
    assert costs.peak_bytes(plan_of((x @ x.T).argmax(axis=1))) < 1 << 30


def test_memory_on_the_cpu(cpu):
    x = cpu.asarray(a := sample((4000, 6)))
    tracemalloc.start()
    try:
        found = mg.compute((x @ x.T).argmax(axis=1), np.exp(x @ x.T / 9) @ a[:, 0])
        pairs = mg.flatnonzero(x @ x.T > 15)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4000 * 4000 * 8 / 4
    check(found[0], (a @ a.T).argmax(axis=1))
    check(pairs, np.flatnonzero(a @ a.T > 15))


def test_a_product_that_is_wanted_too_is_made_once(cpu):
    x = cpu.asarray(sample((500, 4)))
    s = x @ x.T
    assert len(steps_of(s, s.sum(), kind=work.Multiply)) == 1
    assert not steps_of(s, s.sum(), kind=work.ReduceBlock)[0].work.values.products
    assert "is stored: its values are wanted too" in mg.explain(s, s.sum())
