"""Building an expression takes few Python calls. Unlike a time, their count is repeatable."""

import sys

import pytest

import mgdense as mg
from tests.helpers import sample

BUILDERS = ("mgdense.arrays.", "mgdense.ops.", "mgdense.eager.")
CONSTRUCTORS = ("Node.__init__", "Layout.__new__", "placement_of", "own_weight")


def norm(x, y, w, start):
    return mg.nrm2(2 * x + x)


def gradient(x, y, w, start):
    batch = x[start : start + 64]
    return batch.T @ (batch @ w - y[start : start + 64])


@pytest.mark.parametrize(("build", "most"), [(norm, 42), (gradient, 130)])
def test_building_takes_few_calls(cpu, build, most):
    x, y = cpu.asarray(sample((1000, 8)), parts=2), cpu.asarray(sample(1000), parts=2)
    w, calls = sample(8), []

    def record(frame, event, _):
        is_builder = frame.f_globals.get("__name__", "").startswith(BUILDERS)
        if event == "call" and (is_builder or frame.f_code.co_qualname in CONSTRUCTORS):
            calls.append(frame.f_code.co_qualname)

    build(x, y, w, 0)
    sys.setprofile(record)
    try:
        build(x, y, w, 17)
    finally:
        sys.setprofile(None)
    assert 0 < len(calls) <= most, calls
