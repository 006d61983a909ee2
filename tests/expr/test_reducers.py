"""A reducer is one class, and its state may be an array."""

import pickle

import numpy as np
import pytest

import mgdense as mg
from mgdense.arrays.handle import call
from mgdense.expr import work
from mgdense.expr.dtypes import FLOAT32, INT64
from mgdense.expr.reducers import Reducer
from mgdense.ops.reductions import reduce
from mgdense.reducers import find
from tests.helpers import check, check_all, each_layout, sample, steps_of

BINS = 40  # more words than pass through shared memory at once


class Counts(Reducer):
    results = ("mode", "distinct")
    identity = (np.zeros(BINS, INT64),)
    cuda = """struct Counts {
      i64 counts[40] = {};
      void add(i64 x) { ++counts[x]; }
      void seal() {}
      void merge(const Counts& other) { for (int k = 0; k < 40; ++k) counts[k] += other.counts[k]; }
      i64 finish(double, int result) const {
        i64 mode = 0, distinct = 0;
        for (int k = 0; k < 40; ++k)
          mode = counts[k] > counts[mode] ? k : mode, distinct += counts[k] > 0;
        return result ? distinct : mode;
      }
    }"""

    def tile(self, axis, x):
        return ((x == np.arange(BINS)[:, None, None]).sum(axis + 1),)

    def merge(self, a, b):
        return (a[0] + b[0],)

    def finish(self, state, parameter, result):
        return (state[0] > 0).sum(0) if result else state[0].argmax(0)


@each_layout
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_reducer_with_an_array_for_its_state_and_two_results(embedded, layout, axis):
    a = np.abs(sample(dtype=np.int64)) % BINS
    x, lines = embedded.asarray(a, **layout), [a.ravel()] if axis is None else a if axis else a.T
    mode, distinct = (call(lambda v, n=n: reduce(n, v, axis, INT64), x) for n in Counts.results)
    for found, function in (
        (mode, lambda v: np.bincount(v).argmax()),
        (distinct, lambda v: len({*v})),
    ):
        check(found, np.reshape([*map(function, lines)], found.shape))


def test_results_of_one_reducer_share_its_state(ctx):
    x = ctx.asarray(a := sample(), parts=2)

    def statistics(v):
        return v.sum(axis=0), v.mean(axis=0), v.mean(), v.var(axis=0), v.std(axis=0, ddof=1)

    steps = steps_of(*statistics(x), kind=work.ReduceBlock)
    assert [[reducer.words for reducer in step.work.reducers] for step in steps] == [[1, 4]] * 2
    check_all(zip(statistics(x), statistics(a), strict=True), scale=10)
    check(mg.nrm2(x * 1e200, axis=0), np.linalg.norm(a, axis=0) * 1e200)


@pytest.mark.parametrize("name", ["sum", "row_dot", "any", "nanargmax", "var", "mode"])
def test_a_reducer_is_equal_to_its_unpickled_copy(name):
    reduction = find(name, FLOAT32, FLOAT32)
    assert pickle.loads(pickle.dumps(reduction)) == reduction
