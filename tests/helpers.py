import time

import numpy as np
import pytest
from hypothesis import strategies as st

import mgdense as mg
from mgdense.backends.cuda.device import recording
from mgdense.evaluation import evaluator
from mgdense.evaluation.cache import Cache
from mgdense.evaluation.snapshot import Snapshot
from mgdense.plan import costs
from mgdense.plan.planner import planned
from mgdense.plan.steps import Limits
from mgdense.primitives.products.operations import Product
from mgdense.runtime.execution.executor import Executor

FLOATS = [np.float32, np.float64]
DTYPES = [*FLOATS, np.int32, np.int64, np.bool_]
SHAPE = (23, 9)
POOL = {"rmm_pool_size": "256MiB", "protocol": "tcp"}

# Every partitioning in both orders, with uneven and empty blocks, for SHAPE.
LAYOUTS = {
    "rows-C": {"partition": "rows", "parts": (7, 0, 15, 1), "order": "C"},
    "rows-F": {"partition": "rows", "parts": (0, 11, 12), "order": "F"},
    "cols-C": {"partition": "cols", "parts": (4, 5, 0), "order": "C"},
    "cols-F": {"partition": "cols", "parts": (1, 0, 8), "order": "F"},
    "replicated-C": {"partition": "replicated", "order": "C"},
    "replicated-F": {"partition": "replicated", "order": "F"},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_float = pytest.mark.parametrize("dtype", FLOATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def sample(shape=SHAPE, dtype=np.float64, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape)
    kind = np.dtype(dtype).kind
    return np.asarray(values > 0 if kind == "b" else values * (1 if kind == "f" else 10), dtype)


def check(actual, expected, *, exact=False, scale=1.0):
    """Compares shape, type and values, with a tolerance of a few roundings of `scale`."""
    expected = np.asarray(expected)
    if isinstance(actual, mg.Array):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if exact or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        tolerance = 50 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def check_all(pairs, **tolerance):
    """Evaluates many arrays in one call, which saves a cluster as many round trips."""
    arrays, expected = zip(*pairs, strict=True)
    for array, value, wanted in zip(arrays, mg.compute(*arrays), expected, strict=True):
        assert (array.shape, array.dtype) == (value.shape, value.dtype)
        check(value, wanted, **tolerance)


def plan_of(*arrays, goal="fetch"):
    """The plan that would run now."""
    return evaluator.preview(arrays[0]._runtime, [x._node for x in arrays], goal)[0].plan


def on_workers(count, *arrays, goal="fetch", panel_bytes=1 << 27):
    """The three passes' results for workers that need not exist."""
    snapshot = Snapshot([x._node for x in arrays], Cache(), {})
    limits = Limits(count, panel_bytes, 1 << 29, tuning=arrays[0]._runtime.tuning)
    return planned(snapshot.graph(frozenset(), frozenset(), limits.tuning), goal, limits)


def steps_of(*arrays, kind):
    return [step for step in plan_of(*arrays).steps if isinstance(step.work, kind)]


def passes_of(*arrays):
    return costs.passes(plan_of(*arrays))


def futures_of(x):
    return x._runtime.futures(x._node.op.blocks)


def round_trips(*arrays, goal="fetch"):
    """None if the call would run as a graph."""
    stages = arrays[0]._runtime._stages(plan_of(*arrays, goal=goal))
    return None if isinstance(stages, str) else sum(bool(stage.remote) for stage in stages)


def before_each_step(event, plain=Executor.run):
    """A replacement for `Executor.run` that calls `event` with each step before it starts."""

    def run(executor, program, inputs, on_step=None, peers=None):
        def begin_step(step):
            if on_step:
                on_step(step)
            event(step)

        return plain(executor, program, inputs, begin_step, peers)

    return run


def note(calls, call):
    """Lists a call of the GPU, unless it is part of the dry run that a compilation starts."""
    if not isinstance(recording.active.get(), recording.DryRun):
        calls.append(call)


def variants_of(array):
    placed = evaluator.preview(array._runtime, [array._node], "persist")[0].placed
    return [node.op.variant for node in placed.nodes if type(node.op) is Product]


@st.composite
def layouts(draw, shape):
    partition = draw(st.sampled_from(["rows", "cols", "replicated"]))
    layout = {"partition": partition, "order": draw(st.sampled_from("CF"))}
    if partition != "replicated" and shape:
        length = shape[-1] if partition == "cols" else shape[0]
        cuts = sorted(draw(st.lists(st.integers(0, length), max_size=3)))
        layout["parts"] = tuple(np.diff([0, *cuts, length]).tolist())
    return layout


shapes = st.tuples(st.integers(0, 40), st.integers(0, 20))


def examples(ctx, embedded):
    """How many Hypothesis examples to run: a cluster's are slower, and a GPU's are compiled."""
    return embedded // ((1 if ctx.device == "cpu" else 3) * (1 if ctx.client is None else 3))


def special_values(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if np.dtype(dtype).kind == "i":
        limits = np.iinfo(dtype)
        return np.array([0, 1, -1, 2, -3, 7, 31, 64, limits.min, limits.max], dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.3, 0.5, 1, 2, 2.5, 7, limits.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met
