import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgdense as mg
from mgdense.layout import Layout
from mgdense.primitives.products import variants
from mgdense.testing import assert_allclose
from mgdense.tuning import DEFAULT
from tests.helpers import check, check_all, each_float, examples, layouts, sample

PARTITIONS = ["rows", "cols", "replicated"]
FLAGS = list(itertools.product((False, True), repeat=2))


def placed(ctx, a, partition, order, first):
    length = a.shape[partition == "cols"]
    parts = None if partition == "replicated" else (first, 0, length - first)
    return ctx.asarray(a, partition=partition, order=order, parts=parts)


@each_float
@pytest.mark.parametrize("partitions", [*itertools.product(PARTITIONS, repeat=3)], ids="-".join)
def test_every_partitioning_order_and_transpose(ctx, partitions, dtype):
    a, b, c = sample((7, 5), dtype), sample((5, 6), dtype, 1), sample((7, 6), dtype, 2)
    cases = list(itertools.product(itertools.product("CF", repeat=3), FLAGS))
    pairs = []
    # A cluster adds nothing to what the flags do, so it takes a spread of them.
    for orders, (trans_a, trans_b) in cases if ctx.client is None else cases[::9]:
        stored = zip(
            (a.T if trans_a else a, b.T if trans_b else b, c), partitions, orders, strict=True
        )
        x, y, z = (placed(ctx, *how, first) for first, how in enumerate(stored, 1))
        flags = {"alpha": 2, "beta": -0.5, "trans_a": trans_a, "trans_b": trans_b}
        pairs.append((mg.gemm(x, y, z, **flags), 2 * a @ b - 0.5 * c))
        layout = z.partition, z.parts, z.order
        z.assign_gemm(x, y, **flags)
        assert (z.partition, z.parts, z.order) == layout
        pairs.append((z, 2 * a @ b - 0.5 * c))
    check_all(pairs, scale=10)


def test_any_shapes_with_any_variant_in_panels(ctx, monkeypatch, tune):
    tune(ctx, panel_bytes=512, large_bytes=256, small_bytes=64)

    @settings(max_examples=examples(ctx, 150))
    @given(st.tuples(*[st.integers(0, 14)] * 3), st.integers(0, 6), st.booleans(), st.data())
    def run(sizes, choice, lazy, data):
        def forced(*args):
            found = variants.variants(*args)
            return found[choice % len(found)]

        monkeypatch.setattr(variants, "cheapest", forced)
        m, n, k = sizes
        a, b, c = sample((m, k)), sample((k, n), seed=1), sample((m, n), seed=2)
        x, y, z = (ctx.asarray(v, **data.draw(layouts(v.shape))) for v in (a, b, c))
        x = x + 0 if lazy else x
        z.assign_gemm(x, y, beta=1)
        assert_allclose(z, a @ b + c, atol=1e-13)
        assert_allclose(x @ y, a @ b, atol=1e-13)
        for gram, expected in ((mg.gram(x), a.T @ a), (x @ x.T, a @ a.T)):
            assert_allclose(gram := gram.persist(), expected, atol=1e-13)
            assert np.array_equal(gram, gram.T)

    run()


@pytest.mark.parametrize("partition", PARTITIONS)
def test_gemv(ctx, partition):
    a, u, v = sample((7, 5)), sample(5, seed=1), sample(7, seed=2)
    x = placed(ctx, a, partition, "C", 3)
    for vectors in ({"parts": 2}, {"partition": "replicated"}):
        p, q = ctx.asarray(u, **vectors), ctx.asarray(v, **vectors)
        pairs = [
            (mg.gemv(x, p), a @ u),
            (mg.gemv(x, q, p, alpha=2, beta=3, trans=True), 2 * v @ a + 3 * u),
        ]
        parts = q.parts
        q.assign_gemv(x, p, beta=p[0])
        check_all([*pairs, (q, a @ u + u[0] * v)], scale=10)
        assert q.parts == parts


def test_c_is_not_read_when_beta_is_zero(ctx):
    a = sample((4, 4))
    x, spoiled = ctx.asarray(a, parts=2), ctx.full((4, 4), np.nan, parts=2)
    check(mg.gemm(x, x, spoiled, beta=x.sum() * 0), a @ a)
    check(mg.gemm(spoiled, x, x, alpha=0, beta=1), a)
    c = spoiled.map_blocks(lambda block: 1 // 0)
    c.assign_gemm(x, x)
    check(c, a @ a)


def test_an_inner_dimension_of_zero_gives_beta_c(ctx):
    c = sample((3, 4))
    check(mg.gemm(ctx.ones((3, 0)), ctx.ones((0, 4)), ctx.asarray(c), alpha=np.inf, beta=2), 2 * c)


def test_an_output_that_is_also_an_input(ctx):
    x = ctx.asarray([[1.0, 2], [3, 4]], parts=2)
    x.assign_gemm(x, x)
    check(x, [[7.0, 10], [15, 22]])


def test_a_factor_does_not_widen_float32(cpu):
    x = cpu.ones((2, 2), dtype=np.float32)
    found = mg.gemm(x, x, x, alpha=np.float64(2), beta=np.float64(3), precision="tf32")
    check(found, np.full((2, 2), 7, np.float32))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_tf32_counts_the_ragged_ends_of_an_inner_dimension_once(embedded, orders):
    a, b = (np.rint(3 * sample(shape)).astype(np.float32) for shape in ((40, 1200), (1200, 24)))
    x, y = embedded.asarray(a, order=orders[0]), embedded.asarray(b, order=orders[1])
    for inner in (slice(0, 1199), slice(1, 1200), slice(3, 1102), slice(4, 1200)):
        found = mg.gemm(x[:, inner], y[inner], precision="tf32")
        check(found, a[:, inner] @ b[inner], exact=True)


def test_long_float32_sums_are_merged_in_float64(embedded):
    x = embedded.full((3_000_000, 2), 1.1, dtype=np.float32).persist()
    exact = 3e6 * float(np.float32(1.1)) ** 2
    np.testing.assert_allclose(mg.gram(x).compute(), np.full((2, 2), exact), rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: mg.gemm(m(4, 3), m(4, 2)), mg.ShapeError, r"k is 3.*\(4, 3\).*\(4, 2\)"),
        (
            lambda m: mg.gemm(m(4, 3), m(3, 2), m(5, 2), beta=1),
            mg.ShapeError,
            r": m is 5 .* 4 in the product$",
        ),
        (lambda m: m(4, 9).assign_gemm(m(4, 3), m(3, 2)), mg.ShapeError, ": n is 9"),
        (lambda m: mg.gemv(m(4, 3), m(3), trans=True), mg.ShapeError, "k is 4"),
        (lambda m: m(3).assign_gemv(m(4, 3), m(3)), mg.ShapeError, "m is 3"),
        (lambda m: mg.gemm(m(3), m(3, 3)), mg.ShapeError, "A must be a matrix"),
        (lambda m: mg.gemm(m(2, 2), m(2, 2), m(2, 2)), ValueError, "needs a beta"),
        (lambda m: mg.gemm(m(2, 2), m(2, 2), beta=1), ValueError, "no C"),
        (lambda m: mg.gemm(m(2, 2), m(2, 2), trans_a="N"), TypeError, "'N'"),
        (lambda m: mg.gemm(m(2, 2), m(2, 2), alpha=np.complex64(2j)), TypeError, "complex"),
        (lambda m: mg.gram(m(2, 2), precision="fp16"), ValueError, "'fp16'"),
    ],
)
def test_mistakes_are_named_at_the_call(cpu, call, error, message):
    with pytest.raises(error, match=message):
        call(lambda *shape: cpu.ones(shape))


def cut(shape, axis):
    return Layout(shape, axis, (shape[axis] // 4,) * 4)


@pytest.mark.parametrize(
    ("a", "b", "target", "stationary", "elements"),
    [
        (cut((40_000, 4000), 0), cut((4000, 400), 0), None, "A", 3 * 4000 * 400),
        (cut((400, 4000), 1), cut((4000, 40_000), 1), None, "B", 3 * 400 * 4000),
        (cut((8000, 40), 1), cut((40, 8000), 0), None, "C", 8000 * 40 * 3 // 4 + 3 * 40 * 8000),
        (cut((4000, 400_000), 1), cut((400_000, 4000), 0), None, "A", 3 * 4000 * 4000),
        (cut((8000, 40), 0), cut((40, 8000), 0), cut((8000, 8000), 1), "C", 8000 * 40 * 15 // 4),
    ],
)
def test_the_planner_moves_the_fewest_bytes(a, b, target, stationary, elements):
    chosen = variants.cheapest(a, b, 4, DEFAULT.large_bytes, target)
    assert (chosen.stationary, chosen.moved) == (stationary, 4 * elements)
    assert chosen.layout.axis is not None


def test_streamed_bits_do_not_depend_on_the_workers(cluster, context_for, tune):
    def product(ctx, partition):
        tune(ctx, panel_bytes=20_000, large_bytes=256, small_bytes=64)
        x = ctx.random((90, 150), seed=0, dtype=np.float32, partition=partition, parts=3).persist()
        return (x @ ctx.random((150, 80), seed=1, dtype=np.float32, parts=3).persist()).compute()

    for partition in ("rows", "cols"):
        check(
            product(cluster, partition), product(context_for(cluster.device), partition), exact=True
        )
