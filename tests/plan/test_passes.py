"""Shared passes and row pipelines: the right values, from one reading of the matrix."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgdense as mg
from mgdense.expr import work
from tests.helpers import (
    check,
    check_all,
    each_float,
    each_layout,
    examples,
    layouts,
    passes_of,
    sample,
    steps_of,
)


def sigmoid(z):
    return mg.sigmoid(z) if isinstance(z, mg.Array) else 1 / (1 + np.exp(-z))


def logistic(x, y, w):
    z = x @ w + 0.5
    return (np.logaddexp(0, z) - y * z).sum(), x.T @ (sigmoid(z) - y)


def weighted(x, y, w):
    z = (2 * x - w) @ w
    return (y * np.tanh(z)).mean(), (y * np.tanh(z)) @ (2 * x - w), z.argmax(), (y * z).var()


def softmax(x, y, w):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return ((e / e.sum(axis=1, keepdims=True)).sum(axis=0),)


PIPELINES = [
    logistic,
    weighted,
    softmax,
    lambda x, y, w: (x.T @ (x @ w),),
    lambda x, y, w: ((x @ w).sum(), (x @ (w + 1) - y).max()),
    lambda x, y, w: (x.sum(axis=0), x.T.max(axis=1), x.T.var(), x.T.argmin(axis=1)),
    lambda x, y, w: (x.T @ np.sign(x @ w), (x @ w).max()),
    lambda x, y, w: (x.sum(), x.min(axis=0), x.std(axis=1), x.argmin(), x.T @ y),
]


def one_pass(*arrays):
    return passes_of(*arrays) == 1


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("columns", [2, 50, 256, 1024])
def test_row_pipelines_read_the_matrix_once(ctx, pipeline, columns):
    a, b, w = sample((301, columns)), sample(301, seed=1), sample(columns, seed=2) / columns
    x, y = ctx.asarray(a, parts=(200, 0, 101)), ctx.asarray(b, parts=(200, 0, 101))
    assert one_pass(*pipeline(x, y, w))
    check_all(zip(pipeline(x, y, w), pipeline(a, b, w), strict=True), scale=300)


@each_float
def test_a_long_pipeline_with_labels_in_other_blocks(embedded, dtype):
    a, b, w = sample((20_011, 33), dtype), sample(20_011, dtype, 1), sample(33, dtype, 2) / 8
    x, y = embedded.asarray(a, parts=2), embedded.asarray(b, parts=3)
    assert not steps_of(*logistic(x, y, w), kind=work.Multiply)
    expected = logistic(*(v.astype(np.float64) for v in (a, b, w)))
    check_all(zip(logistic(x, y, w), (v.astype(dtype) for v in expected), strict=True), scale=200)


def test_every_other_case_takes_more_passes_to_the_same_values(ctx):
    @settings(max_examples=examples(ctx, 90))
    @given(st.integers(1, 30), st.sampled_from([1, 3, 1025]), st.sampled_from(PIPELINES), st.data())
    def run(rows, columns, pipeline, data):
        a, b, w = sample((rows, columns)), sample(rows, seed=1), sample(columns, seed=2) / columns
        ours = [ctx.asarray(v, **data.draw(layouts(v.shape))) for v in (a, b, w)]
        check_all(zip(pipeline(*ours), pipeline(a, b, w), strict=True), scale=300)

    run()


def test_a_row_result_used_out_of_place_is_not_fused(ctx):
    a, w = sample((9, 9)), sample(9)
    x = ctx.asarray(a, parts=2)
    for call in (
        lambda v: v.T @ (v @ w)[::-1],
        lambda v: (v * (v @ w)).sum(axis=0),
        lambda v: v.T @ (v @ w - (v @ w).mean()),
    ):
        check(call(x), call(a), scale=50)


@each_layout
@pytest.mark.parametrize("axis", [0, 1])
def test_totals_share_a_pass_with_reductions_along_an_axis(ctx, layout, axis):
    def statistics(v):
        return v.mean(axis), v.var(), v.argmax(), v.std(axis), (v > 0).sum()

    x = ctx.asarray(sample(), **layout)
    if x.sum(axis).partition == "replicated" != x.partition:
        assert one_pass(*statistics(x))
    check_all(zip(statistics(x), statistics(sample()), strict=True))


def test_common_subexpressions_are_evaluated_once(cpu):
    x, w = cpu.asarray(sample(), parts=2, order="F"), sample((9, 4))
    first, second = (2 * x) @ w, (2 * x) @ w.copy()
    assert len(steps_of(first, second, kind=work.Multiply)) == 2
    assert len(steps_of(first, (3 * x) @ w, kind=work.Multiply)) == 4
    sizes = x.map_blocks(abs)
    assert len(steps_of(sizes.sum(), sizes.max(), kind=work.UserFunction)) == 2
    found = mg.compute(first, second, x.sum(), x.sum())
    check(found[1], 2 * sample() @ w)
    assert found[0] is not found[1] and found[2] == found[3]
