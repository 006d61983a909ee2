"""Random sequences of updates, views and indexing, run beside NumPy."""

import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mgdense as mg
from mgdense.runtime.embedded import Embedded
from mgdense.testing import assert_allclose
from tests.helpers import examples, layouts, sample

which = st.integers(0, 2)
factors = st.sampled_from([-1, 0.5, 2])
FUNCTIONS = [np.sign, np.maximum, lambda p, q, r: np.where(p > 0, q, r)]
ORDERINGS = [
    np.sort,
    lambda p, axis: np.argsort(p, axis, kind="stable"),
    lambda p, axis: np.cumsum(np.sign(p), axis),
    lambda p, axis: p - np.quantile(p, 0.3, axis, method="lower", keepdims=True),
]


def machine_for(ctx):
    class BesideNumpy(RuleBasedStateMachine):
        """Holds (ours, NumPy's) pairs. Values stay exact in float64, so they must be equal."""

        @initialize(shape=st.tuples(st.integers(1, 9), st.integers(1, 6)), data=st.data())
        def make(self, shape, data):
            self.shape, self.views, self.snapshots = shape, [], []
            arrays = [np.round(4 * sample(shape, seed=seed)) for seed in range(3)]
            self.pairs = [(ctx.asarray(a, **data.draw(layouts(shape))), a) for a in arrays]

        def key(self, data):
            return tuple(data.draw(st.slices(n) | st.integers(-n, n - 1)) for n in self.shape)

        @rule(z=which, x=which, y=which, a=factors)
        def axpy(self, z, x, y, a):
            (ours, theirs), (x, p), (y, q) = (self.pairs[k] for k in (z, x, y))
            ours.axpy(a, x, y)
            theirs[...] = a * p + q

        @rule(z=which, operands=st.lists(which, min_size=1, max_size=3))
        def assign(self, z, operands):
            (ours, theirs), f = self.pairs[z], FUNCTIONS[len(operands) - 1]
            ours.assign(f, *(self.pairs[k][0] for k in operands))
            theirs[...] = f(*(self.pairs[k][1] for k in operands))

        @rule(z=which, x=which, data=st.data())
        def assign_slice(self, z, x, data):
            key = self.key(data)
            for target, source in zip(self.pairs[z], self.pairs[x], strict=True):
                target[key] = source[::-1][key] + 1

        @rule(z=which, x=which, a=factors)
        def assign_mask(self, z, x, a):
            for target, source in zip(self.pairs[z], self.pairs[x], strict=True):
                target[source > 1] = a

        @rule(z=which, axis=st.integers(0, 1))
        def subtract_extreme(self, z, axis):
            for target in self.pairs[z]:
                target -= target.min(axis, keepdims=True)

        @rule(z=which, x=which, data=st.data())
        def take_columns(self, z, x, data):
            width = self.shape[1]
            picks = data.draw(
                st.lists(st.integers(0, 2 * width - 1), min_size=width, max_size=width)
            )
            (ours, theirs), (x, p) = self.pairs[z], self.pairs[x]
            ours.copy_from(mg.concatenate([x, ours], axis=1)[:, picks])
            theirs[...] = np.concatenate([p, theirs], axis=1)[:, picks]

        @rule(z=which, x=which, axis=st.integers(0, 1), f=st.sampled_from(ORDERINGS))
        def order(self, z, x, axis, f):
            for target, source in zip(self.pairs[z], self.pairs[x], strict=True):
                target[...] = f(source, axis)

        @rule(z=which, x=which, data=st.data())
        def summarize(self, z, x, data):
            (ours, theirs), (x, p) = self.pairs[z], self.pairs[x]
            k = data.draw(st.integers(0, self.shape[0]))
            order = np.argsort(-theirs, 0, kind="stable")[:k]
            sums = pd.DataFrame(np.floor(theirs)).groupby(p[:, 0] > 0).sum()
            sums = sums.reindex([False, True], fill_value=0).to_numpy()
            self.snapshots += [
                (mg.topk(ours, k, axis=0)[1], order),
                (mg.group_reduce(np.floor(ours), x[:, 0] > 0, n_groups=2), sums),
                (np.histogram(ours, 8, (-4, 4))[0], np.histogram(theirs, 8, (-4, 4))[0]),
                (np.unique(ours), np.unique(theirs)),
            ]

        @rule(z=which, data=st.data())
        def open_view(self, z, data):
            ours, theirs = self.pairs[z]
            start = data.draw(st.integers(0, self.shape[1] - 1))
            stop = data.draw(st.integers(start, self.shape[1]))
            self.views += [(ours.col_ref(start), theirs[:, start])]
            self.views += [(ours.col_slice(start, stop), theirs[:, start:stop])]

        @precondition(lambda self: self.views)
        @rule(a=factors, fills=st.booleans(), data=st.data())
        def update_view(self, a, fills, data):
            ours, theirs = self.views[data.draw(st.integers(0, len(self.views) - 1))]
            ours.fill(a) if fills else ours.ax(a, ours)
            theirs[...] = a if fills else a * theirs

        @rule(z=which, data=st.data())
        def snapshot(self, z, data):
            (ours, theirs), key = self.pairs[z], self.key(data)
            self.snapshots.append((ours[key].T, np.copy(theirs[key]).T))

        @rule(z=which)
        def filter_rows(self, z):
            self.snapshots.append(tuple(side[side[:, 0] > 0] for side in self.pairs[z]))

        @rule(z=which)
        def persist(self, z):
            ours = self.pairs[z][0]
            ours.copy_from(ours.persist())

        @rule(z=which, a=factors, forgets=st.booleans(), data=st.data())
        def update_stored(self, z, a, forgets, data):
            """It overwrites the blocks, if no other array still reads them."""
            if forgets:
                self.teardown()
                self.views, self.snapshots = [], []
            (ours, theirs), key = self.pairs[z], self.key(data)
            self.persist(z)
            for target in (ours, theirs):
                target[key] *= a
            self.persist(z)

        def teardown(self):
            for ours, theirs in getattr(self, "pairs", []):
                assert_allclose(ours, theirs, rtol=0)
            if others := getattr(self, "views", []) + getattr(self, "snapshots", []):
                ours, theirs = zip(*others, strict=True)
                for found, expected in zip(mg.compute(*ours), theirs, strict=True):
                    assert_allclose(found, expected, rtol=0)

    return BesideNumpy


def test_random_sequences_match_numpy_when_blocks_are_overwritten(cpu, tune, monkeypatch):
    tune(cpu, panel_bytes=1, large_bytes=1 << 20)
    counts, postponed = [], Embedded.postponed

    def counted(runtime, plan, values):
        counts.append(len(plan.steps))
        return postponed(runtime, plan, values)

    monkeypatch.setattr(Embedded, "postponed", counted)
    chosen = settings(max_examples=40, stateful_step_count=20, derandomize=True)
    run_state_machine_as_test(machine_for(cpu), settings=chosen)
    assert np.count_nonzero(counts) >= 10


def test_random_sequences_match_numpy(ctx):
    chosen = settings(
        max_examples=examples(ctx, 100 if ctx.device == "cpu" else 60), stateful_step_count=20
    )
    run_state_machine_as_test(machine_for(ctx), settings=chosen)
