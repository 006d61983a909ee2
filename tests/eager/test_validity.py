import numpy as np
import pytest

import mgdense as mg
from tests.helpers import each_float, each_layout, sample


@each_layout
@each_float
def test_validate_counts_and_finds_the_first_in_row_major_order(ctx, layout, dtype):
    a = sample(dtype=dtype)
    clean = ctx.asarray(a, **layout)
    a[8, 7], a[9, 0], a[9, 1], a[22, 8] = np.inf, np.nan, np.nan, -np.inf
    dirty = ctx.asarray(a, **layout)
    assert mg.validate(clean) == mg.ValidityReport(0, 0, 0, None)
    assert mg.validate(dirty) == mg.ValidityReport(2, 1, 1, (8, 7))
    assert mg.compute(mg.all_finite(clean), mg.all_finite(dirty)) == (True, False)


def test_report(cpu):
    good, bad = mg.validate(cpu.ones(3)), mg.validate(cpu.asarray([1, np.nan]))
    assert (good.ok, bad.ok, good.raise_if_invalid()) == (True, False, None)
    with pytest.raises(mg.InvalidDataError, match=r"1 NaN.*\(1,\)"):
        bad.raise_if_invalid()


@each_layout
def test_quantifiers(ctx, layout):
    a = sample()
    x = ctx.asarray(a, **layout)
    for threshold in (a.min() - 1, a.min(), np.sort(a, axis=None)[-2], a.max()):

        def above(v, threshold=threshold):
            return v > threshold

        found = mg.compute(mg.all_of(x, above), mg.any_of(x, above), mg.none_of(x, above))
        assert found == (above(a).all(), above(a).any(), not above(a).any())


def test_edge_arrays(ctx):
    empty = ctx.zeros((0, 3))
    answers = [quantifier(empty, np.isnan) for quantifier in (mg.all_of, mg.any_of, mg.none_of)]
    assert mg.compute(*answers) == (True, False, True)
    assert mg.validate(empty).ok and mg.validate(ctx.asarray([1, 2])).ok
    assert mg.validate(ctx.asarray(np.nan)).first == ()


def test_bad_predicates(cpu):
    x = cpu.ones((3, 2))
    with pytest.raises(TypeError, match="bool"):
        mg.all_of(x, abs)
    with pytest.raises(TypeError, match="must return an array"):
        mg.all_of(x, lambda v: True)
    with pytest.raises(mg.ShapeError, match=r"\(3,\).*\(3, 2\)"):
        mg.copy_if(x, lambda v: v[:, 0] > 0)
    with pytest.raises(TypeError, match=r"ctx\.asarray"):
        mg.validate(np.ones(3))
