import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgdense as mg
from tests.helpers import (
    LAYOUTS,
    check,
    check_all,
    each_dtype,
    each_layout,
    examples,
    layouts,
    sample,
    shapes,
)


@each_layout
@each_dtype
def test_elements_keep_row_major_order(ctx, layout, dtype):
    a = sample(dtype=dtype)
    x = ctx.asarray(a, **layout)
    pairs = [
        (mg.copy_if(x, lambda v: v > 0), a[a > 0]),
        (mg.remove_if(x, lambda v: v > 0), a[a <= 0]),
        (mg.flatnonzero(x > 0), np.flatnonzero(a > 0)),
    ]
    check_all(pairs, exact=True)


@each_layout
def test_masks_on_rows_and_columns(ctx, layout):
    a = sample()
    x, rows, cols = ctx.asarray(a, **layout), a[:, 0] > 0, a[0] > 0
    pairs = [
        (x[x[:, 0] > 0], a[rows]),
        (x[rows], a[rows]),
        (x[:, x[0] > 0], a[:, cols]),
        (x[2:, cols], a[2:, cols]),
        ((2 * x + 1)[ctx.asarray(rows, parts=5)], (2 * a + 1)[rows]),
        (x[a > 0], a[a > 0]),
        (x[np.ones(23, bool)], a),
    ]
    check_all(pairs, exact=True)
    assert (x[rows].partition, x[rows].order) == (x.partition, x.order)


@each_layout
def test_rows_are_dropped_jointly(ctx, layout):
    a, b, labels = sample(), sample(23, np.float32), np.arange(23)
    a[3, 8], a[22, 0], b[7] = np.nan, np.inf, -np.inf
    good = np.isfinite(a).all(axis=1) & np.isfinite(b)
    x, y = ctx.asarray(a, **layout), ctx.asarray(b, parts=(20, 3))
    kept = mg.drop_nonfinite(x, y, labels)
    check_all(zip(kept, (a[good], b[good], labels[good]), strict=True), exact=True)
    check_all(zip(mg.compress(y > 0, x, y), (a[b > 0], b[b > 0]), strict=True), exact=True)
    check(mg.drop_nonfinite(y), b[np.isfinite(b)])
    if x.partition == "rows":
        assert kept[0].parts == kept[1].parts


def test_any_shapes_and_layouts(ctx):
    @settings(max_examples=examples(ctx, 90))
    @given(shapes, st.sampled_from([-9, 0, 1, 9]), st.data())
    def run(shape, cut, data):
        a, rows, cols = sample(shape), sample(shape[0]) > cut, sample(shape[1]) > cut
        x, flags, mask = (ctx.asarray(v, **data.draw(layouts(v.shape))) for v in (a, a > cut, rows))
        check_all(
            [(x[flags], a[a > cut]), (x[mask], a[rows]), (x[:, cols], a[:, cols])], exact=True
        )

    run()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("partition", ["rows", "replicated"])
def test_blocks_of_many_chunks(ctx, order, partition):
    a = sample((3001, 100), np.float32)
    x = ctx.asarray(a, order=order, partition=partition)
    for cut in (0, 3):
        check(mg.copy_if(x, lambda v, cut=cut: v > cut), a[a > cut], exact=True)
        check(x[x[:, 0] > cut], a[a[:, 0] > cut], exact=True)
    check((-x)[:, a[0] > 0], -a[:, a[0] > 0], exact=True)


def test_shape_after_a_filter(ctx):
    kept = mg.copy_if(ctx.asarray([9.0, 4, -1, -2, 7, 3], parts=3), lambda v: v > 0)
    assert (kept.shape, kept.parts) == ((4,), (2, 0, 2))
    assert mg.compute(kept.min(), kept.argmin(), kept.var()) == (3, 3, 5.6875)
    with pytest.raises(mg.ShapeError, match=r"\(4,\) and \(2,\)"):
        kept - mg.copy_if(kept, lambda v: v > 4)


def test_order_across_column_blocks(ctx):
    x = ctx.asarray([[1, 2, 3, 4], [5, 6, 7, 8]], partition="cols", parts=2)
    check(mg.copy_if(x, lambda v: v % 2 == 0), [2, 4, 6, 8])


def test_nothing_left(ctx):
    x = mg.drop_nonfinite(ctx.full((5, 3), np.nan, parts=2))
    check_all([(x.T @ x, np.zeros((3, 3))), (x.sum(), 0.0), (x.sum(axis=0), np.zeros(3))])
    with pytest.raises(ValueError, match="no elements"):
        x.max()


@pytest.mark.parametrize("layout", ["rows-C", "rows-F", "cols-C", "replicated-C"])
def test_the_predicate_sees_each_element_once(ctx, layout, tmp_path):
    log = tmp_path / "sizes"

    def positive(block):
        with log.open("a") as file:
            print(block.size, file=file)
        return block > 0

    def seen():
        total = sum(map(int, log.read_text().split()))
        log.unlink()
        return total

    x = ctx.asarray(sample(), **LAYOUTS[layout])
    mg.copy_if(x, lambda v: v.map_blocks(positive, dtype=bool))
    assert seen() == x.size
    mg.compress(x[:, 0].map_blocks(positive, dtype=bool), x, ctx.ones(23, parts=5), x.T.T)
    assert seen() == len(x)


def test_bad_masks(cpu):
    x = cpu.ones((4, 3))
    with pytest.raises(mg.ShapeError, match=r"\(3,\).*\(4, 3\).*row"):
        x[np.ones(3, bool)]
    with pytest.raises(TypeError, match="bool"):
        mg.compress(cpu.ones(4), x)
    with pytest.raises(mg.ShapeError, match=r"\(4, 3\), \(5,\)"):
        mg.drop_nonfinite(x, cpu.ones(5))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.bool_, np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1), (3, 512), (401, 101)])
def test_selection_in_one_pass(context_for, dtype, shape, tune):
    tune(context_for("cuda"), one_pass_elements=1, one_pass_samples=8)
    x = context_for("cuda").asarray(a := sample(shape, dtype), parts=2)
    check(mg.copy_if(x, lambda v: v > 0), a[a > 0], exact=True)
    part, limits = a[:, ::-2], a[0, ::-2]
    check(mg.remove_if(x[:, ::-2], lambda v: v < limits), part[part >= limits], exact=True)
    check(np.maximum(x, x[::-1])[x != 0], np.maximum(a, a[::-1])[a != 0], exact=True)
