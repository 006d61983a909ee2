import re

import numpy as np
import pytest

import mgdense as mg
from mgdense.testing import assert_allclose
from tests.helpers import check, sample


@pytest.mark.parametrize("shape", [(), (0, 3), (9, 8), (2000,), (400, 5), (3, 500), (60, 70)])
def test_str_is_numpys(ctx, shape):
    a = sample(shape)
    assert str(ctx.asarray(a, parts=3)) == str(a)


def test_str_of_a_product_computes_only_its_corners(cpu):
    x = cpu.ones((10**6, 10))
    assert str(x @ x.T) == str(np.broadcast_to(10.0, (10**6, 10**6)))


def test_repr_and_explain_compute_nothing(cpu):
    x = cpu.ones((4, 3), parts=2).map_blocks(lambda block: 1 // 0)
    assert "shape=(4, 3)" in repr(x) and "parts=(2, 2)" in repr(x)
    assert "map_blocks x 2" in x.explain()


def figures(array):
    text = array.explain().replace(",", "")
    return [
        int(re.search(rf"{name}: (\d+)", text)[1]) for name in ("Passes", "moved", "Peak bytes")
    ]


def test_explain_counts_passes_and_bytes(cluster):
    x = cluster.ones((100, 40), parts=2).persist()
    assert figures(x) == [0, 0, 0]
    assert figures(np.exp(x) * x) == [1, 0, x.nbytes // 2]
    assert figures(x.mean(axis=0) + x.var(axis=0))[0] == 1
    assert figures(x - x.mean(axis=0))[0] == 2
    assert figures(x.repartition("cols", 2))[:2] == [1, x.nbytes // 2]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_borrowing_shares_memory(embedded, order, partition):
    library = pytest.importorskip("cupy") if embedded.device == "cuda" else np
    a = np.asarray(sample(), order=order)
    lent = library.array(a)
    x = embedded.asarray(lent, copy=False, partition=partition, parts=2)
    assert x.map_blocks(lambda block: block * 0 + library.may_share_memory(block, lent)).all()
    assert_allclose(x, a)
    check(x.T @ x, a.T @ a, scale=10)
    (target := x + 0).copy_from(x)
    for own in (x.copy().persist(), target.persist()):
        assert not own.map_blocks(lambda b: b * 0 + library.may_share_memory(b, lent)).any()
    x += 1
    assert_allclose(x, a + 1)
    assert lent.tolist() == a.tolist()


def test_what_cannot_be_borrowed_is_an_error(cpu, context_for):
    for ctx, values, options, cause in [
        (cpu, [1.0], {}, "list"),
        (cpu, np.ones(3, np.float16), {}, "float16"),
        (cpu, np.ones((3, 3)), {"order": "F"}, "order"),
        (context_for("cpu-cluster"), np.ones(3), {}, "cluster"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ctx.asarray(values, copy=False, **options)


def test_assert_allclose_checks_values_and_shape(ctx):
    a = sample()
    x = ctx.asarray(a, parts=3)
    assert_allclose(x, a * (1 + 1e-9))
    assert_allclose(x * 0, 0)
    for wrong in (a + 1e-3, a[0], x.T):
        with pytest.raises(AssertionError):
            assert_allclose(x, wrong)


@pytest.mark.parametrize(
    ("spoil", "fact"),
    [(np.asfortranarray, "strides"), (np.float32, "dtype"), (lambda block: block[1:], "shape")],
)
def test_assert_allclose_checks_blocks(spoil, fact):
    with mg.Context(device="cpu") as ctx:
        x = ctx.ones((6, 4), parts=2).persist()
        held = x._node.op.blocks[1]
        held.block = spoil(held.block)
        with pytest.raises(AssertionError, match=f"block 1 has {fact}"):
            assert_allclose(x, np.ones((6, 4)))


def test_explain_counts_a_pass_over_reshaped_blocks(cpu):
    x = cpu.asarray(np.ones((600, 4)), parts=3)
    assert "Passes: 1" in np.median(x).explain()
