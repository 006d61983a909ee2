"""A step overwrites an input only if nothing else could see it."""

import tracemalloc

import numpy as np
import pytest

from mgdense.evaluation.capacity import _needs
from mgdense.expr.elementwise import CAST
from mgdense.expr.formula import Fused
from mgdense.expr.work import Assemble, Describe, Reshape
from mgdense.layout import whole
from mgdense.plan.programs.in_place import in_place
from mgdense.plan.steps import Step, Value
from tests.helpers import check, plan_of, sample

SHAPE, FLOAT64 = (6, 6), np.dtype(np.float64)
READ = Fused.reading(0, SHAPE, FLOAT64)
NEGATED = READ.then("negative", FLOAT64)


def step(work, *inputs):
    return Step("step", work, inputs, Value(*work.result(inputs), 0, False), False)


GIVEN = Value(SHAPE, FLOAT64, "C", 0, False)
MAKER = step(Assemble.of(NEGATED, "C"), GIVEN)
MADE = MAKER.output
UPDATE = step(Assemble.of(NEGATED, "C"), MADE)


def overwrites(*steps, shared=(), in_order=True):
    """Whether the last step does."""
    return in_place(steps, shared, in_order)[-1].overwrites is not None


def test_only_a_private_value_is_overwritten():
    assert overwrites(MAKER, UPDATE) and not overwrites(MAKER, UPDATE, shared=[MADE])
    assert not overwrites(MAKER)


@pytest.mark.parametrize(
    "work",
    [
        Assemble.of(NEGATED, "F"),
        Assemble.of(NEGATED.T, "C"),
        Assemble.of(READ.beside(READ.T).then("add", FLOAT64), "C"),
        Assemble.of(NEGATED.part((range(5, -1, -1), range(6))), "C"),
        Assemble.of(NEGATED.part((range(3), range(6))), "C"),
        Assemble.of(READ.then(CAST, np.dtype(np.int64)), "C"),
        Assemble.of(NEGATED, "C", in_transit=True),
        Assemble(SHAPE, FLOAT64, "C", ((NEGATED, whole(SHAPE)),) * 2),
    ],
    ids=["order", "transposed", "both ways", "reversed", "part", "type", "in transit", "pieces"],
)
def test_only_a_block_that_is_read_element_for_element_is_overwritten(work):
    assert not overwrites(MAKER, step(work, MADE))


def test_only_the_last_reader_overwrites_and_only_if_the_order_is_fixed():
    earlier = step(Assemble.of(NEGATED, "C"), MADE)
    assert in_place([MAKER, earlier, UPDATE], (), True)[1].overwrites is None
    assert overwrites(MAKER, earlier, UPDATE)
    assert not overwrites(MAKER, earlier, UPDATE, in_order=False)
    assert overwrites(MAKER, step(Describe(), MADE), UPDATE, in_order=False)


@pytest.mark.parametrize("work", [Reshape(SHAPE), Assemble.of(READ, "C", in_transit=True)])
def test_neither_a_view_nor_its_base_is_overwritten(work):
    view = step(work, MADE)
    assert not overwrites(MAKER, view, UPDATE)
    assert not overwrites(MAKER, view, step(UPDATE.work, view.output))


def peak_of(call):
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def test_a_block_that_is_loaded_and_changed_takes_the_memory_of_one(cpu, tmp_path):
    np.save(tmp_path / "x.npy", a := sample((4000, 250)))
    x = cpu.read(tmp_path / "x.npy", parts=1)
    assert _needs(plan_of(2 * x + 1, goal="persist")).at_once == a.nbytes
    peak, y = peak_of((2 * x + 1).persist)
    assert a.nbytes <= peak < 1.3 * a.nbytes
    check(y, 2 * a + 1, exact=True)


def test_results_are_right_where_products_are_overwritten(ctx):
    a, b = sample((300, 300)), sample((300, 300), seed=1)
    z = ctx.asarray(a, parts=3) @ ctx.asarray(b, parts=3)
    check((z / z.max()).persist(), a @ b / (a @ b).max())
    check((z + z.T).persist(), a @ b + (a @ b).T, scale=100)
