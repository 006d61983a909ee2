import copy
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mgdense as mg
from mgdense.layout import Layout, intersection, positions_between

ranges = st.builds(range, st.integers(0, 30), st.integers(-1, 30), st.integers(-5, 5).filter(bool))


@given(ranges, st.integers(0, 30), st.integers(0, 30))
def test_positions_between(span, low, high):
    expected = [place for place, value in enumerate(span) if low <= value < high]
    assert list(positions_between(span, low, high)) == expected


def test_equal_layouts_are_one_object_for_as_long_as_it_is_used():
    layout = Layout((907, 3), 0, (900, 7))
    flipped = replace(layout, order="F")
    assert flipped != layout
    assert layout is Layout((907, 3), axis=0, parts=(900, 7)) is replace(flipped, order="C")
    assert layout is pickle.loads(pickle.dumps(layout)) is copy.deepcopy(layout)
    watched = weakref.ref(layout)
    del layout
    assert watched() is None


def test_a_layout_holds_python_values_whatever_it_was_made_from(cpu):
    x = cpu.zeros((np.int64(911), 3), parts=np.array([900, 11]), order=np.str_("F"))
    assert repr((x.shape, x.parts, x.order)) == "((911, 3), (900, 11), 'F')"


@given(ranges, ranges)
def test_intersection(span, other):
    here, there = intersection(span, other)
    shared = [value for value in span if value in other]
    assert [span[place] for place in here] == shared == [other[place] for place in there]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"parts": (2, 2)}, mg.ShapeError, r"\(2, 2\).*5 rows"),
        ({"parts": (6, -1)}, mg.ShapeError, "0 or more"),
        ({"parts": 0}, mg.ShapeError, "at least 1"),
        ({"parts": 1.5}, TypeError, "1.5"),
        ({"parts": 2, "partition": "replicated"}, mg.ShapeError, "one block"),
        ({"partition": "columns"}, ValueError, "'cols'.*'columns'"),
        ({"order": "K"}, ValueError, "'K'"),
        ({"dtype": complex}, TypeError, "complex128"),
    ],
)
def test_bad_layouts_are_refused(cpu, options, error, message):
    with pytest.raises(error, match=message):
        cpu.zeros((5, 3), **options)


def test_results_are_placed_by_the_rules(cpu):
    rows, cols = cpu.ones((6, 4), parts=(1, 5)), cpu.ones((6, 4), partition="cols", parts=(3, 1))
    whole, vector = cpu.ones((6, 4), partition="replicated"), cpu.ones(4, parts=(2, 2))
    wide = cpu.ones((5_000_000, 4), partition="cols", parts=2)
    for array, expected in [
        (rows + cols, ("rows", (1, 5))),
        (cols + rows, ("cols", (3, 1))),
        (vector * rows, ("rows", (1, 5))),
        (whole + vector, ("cols", (2, 2))),
        (rows.T, ("cols", (1, 5))),
        (rows.sum(axis=0), ("replicated", (4,))),
        (rows.sum(axis=1), ("rows", (1, 5))),
        (cols.sum(axis=0), ("rows", (3, 1))),
        (wide.sum(axis=1), ("rows", (2_500_000, 2_500_000))),
        (rows[:, 2], ("rows", (1, 5))),
        (rows[2:], ("rows", (0, 4))),
        (rows @ whole.T, ("rows", (1, 5))),
        (rows.T @ rows, ("replicated", (4,))),
    ]:
        assert (array.partition, array.parts) == expected


def test_sizes_are_64_bit(embedded):
    x = embedded.random((3_000_000_000, 5), seed=1, parts=4)
    assert (x.size, len(x), x.parts[0]) == (15_000_000_000, 3_000_000_000, 750_000_000)
    flat = embedded.random(15_000_000_000, seed=1, parts=3)
    assert x[-1].compute().tolist() == flat[-5:].compute().tolist()


@pytest.mark.parametrize("partition", ["rows", "cols", "replicated"])
def test_parts_may_be_a_numpy_array(cpu, partition):
    x = cpu.ones((4, 4), partition=partition)
    for parts in (np.array([2, 2]), np.array([2, 2], np.uint8), np.array(2), np.int64(2)):
        made = [x.repartition(parts=parts), cpu.asarray(x, parts=parts), cpu.ones(4, parts=parts)]
        assert [y.parts for y in made] == [(2, 2)] * 3
    with pytest.raises(TypeError, match="integer block sizes"):
        x.repartition(parts=np.array([2.0, 2.0]))
