"""`reshape` and `ravel`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgdense as mg
from mgdense.plan import costs
from tests.helpers import check, check_all, each_layout, examples, layouts, plan_of, sample


@each_layout
def test_on_every_layout(ctx, layout):
    a = sample()
    x = ctx.asarray(a, **layout)
    pairs = [(x.ravel(), a.ravel()), (np.ravel(x.T, "F"), a.ravel()), (x.flatten(), a.ravel())]
    for shape in [(9, 23), (-1, 3), (1, -1), (207, 1)]:
        pairs += [
            (np.reshape(x + 1, shape, order), (a + 1).reshape(shape, order=order)) for order in "CF"
        ]
    own = np.asarray(a, order=x.order)
    pairs += [
        (x.ravel("K"), own.ravel("K")),
        (x.reshape(3, 69, order="A"), own.reshape(3, 69, order="A")),
    ]
    pairs += [(x[:0].reshape(9, 0), a[:0].reshape(9, 0)), (x[1:2, :1].reshape(()), a[1, 0])]
    check_all([*pairs, (x.max().reshape(1, 1), a.max().reshape(1, 1))], exact=True)


def test_any_shape_to_any_other(ctx, tune):
    @settings(max_examples=examples(ctx, 150))
    @given(st.data(), st.sampled_from([1, 12, 60]), st.sampled_from("CF"))
    def run(data, size, order):
        tune(
            ctx,
            panel_bytes=1 << 20,
            large_bytes=1 << 20,
            small_bytes=data.draw(st.sampled_from([64, 1 << 20])),
        )
        shapes = [(size,), *((n, size // n) for n in range(1, size + 1) if not size % n)]
        old, new = (data.draw(st.sampled_from(shapes)) for _ in range(2))
        x = ctx.asarray(a := sample(old), **data.draw(layouts(old))).reshape(new, order=order)
        mg.testing.assert_allclose(x.persist(), a.reshape(new, order=order))  # and its blocks
        check(x, expected := a.reshape(new, order=order), exact=True)
        keys = [data.draw(st.slices(new[0])), -1, (..., slice(1, None))]
        check_all(((x[key], expected[key]) for key in keys), exact=True)
        assert x[keys[0]].parts == x.copy()[keys[0]].parts

    run()


def test_only_the_edges_of_blocks_move(cluster):
    x = cluster.random((1001, 30), seed=0, parts=2).persist()
    moved = [costs.traffic(plan_of(y, goal="persist")) for y in (x.ravel(), x.reshape(-1, 77))]
    assert moved[0].between_workers == 0 and 0 < moved[1].between_workers < 77 * 8


def test_a_slice_of_a_huge_reshaped_array_makes_only_its_rows(ctx):
    check(ctx.eye(10**6).ravel()[-3:], [0.0, 0, 1])
    check(ctx.arange(10**12).reshape(-1, 4)[10**9, ::-1], 4 * 10**9 + np.arange(4)[::-1])


def test_a_result_of_few_rows_stays_spread_out(cpu):
    wide = cpu.arange(800, parts=8).reshape(2, 400)
    assert (wide.partition, wide.parts, wide.ravel().parts) == ("cols", (50,) * 8, (100,) * 8)


def test_bad_shapes_are_refused(cpu):
    x = cpu.ones((4, 6))
    for shape in [(5, 5), (-1, 5), (-1, -1), (0, -1), (-4, -6)]:
        with pytest.raises(
            mg.ShapeError, match=r"cannot reshape the 24 elements of shape \(4, 6\)"
        ):
            x.reshape(shape)
    with pytest.raises(mg.ShapeError, match="0, 1 or 2 dimensions"):
        x.reshape(2, 3, 4)
    with pytest.raises(TypeError, match="tuple of integers"):
        x.reshape(2.0, 12)
    with pytest.raises(ValueError, match="order must be"):
        x.ravel("Z")
