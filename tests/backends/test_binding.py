"""Work that is bound once and then run many times, on the CPU."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mgdense as mg
from mgdense.backends.cpu.backend import CpuBackend
from tests.helpers import check, plan_of, sample

CALLS = {
    "elementwise": lambda x: np.exp(x[::-2].T),
    "columns": lambda x: (x * x).var(axis=0),
    "merged total": lambda x: mg.nrm2(x * x + x),
    "row pass": lambda x: x.T @ np.tanh(x.sum(axis=1)),
    "product": lambda x: abs(x) @ x[:40].T,
}


def bound_plan(array):
    """A function that runs the array's plan, given the block that stands for each stored one."""
    plan, backend = plan_of(array), CpuBackend(None)
    steps = [(step, backend.bind(step.work)) for step in plan.steps]

    def run(block):
        values = dict.fromkeys(plan.given, block)
        for step, start in steps:
            values[step.output] = start([values[x] for x in step.inputs])
        return [values[x] for x in plan.roots[0]]

    return run


@pytest.mark.parametrize("name", CALLS)
def test_threads_share_bound_work_and_get_the_bits_of_a_new_call(cpu, name):
    parts = 2 if name == "merged total" else 1
    blocks = [sample((2000, 70), seed=seed) for seed in range(4)]
    results = [CALLS[name](cpu.asarray(np.vstack([a] * parts), parts=parts)) for a in blocks]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(bound_plan(results[0]), blocks * 2))
    for (ours,), result in zip(found, results * 2, strict=True):
        check(ours, result.compute(), exact=True)


def test_a_bound_norm_of_two_blocks_takes_few_python_calls(cpu):
    block, files = sample((500, 100)), []
    run = bound_plan(CALLS["merged total"](cpu.asarray(np.vstack([block] * 2), parts=2)))
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        run(block)
    finally:
        sys.setprofile(None)
    assert 0 < sum(name.startswith(mg.__path__[0]) for name in files) <= 36


@pytest.mark.parametrize("axis", [None, 0])
def test_binding_does_not_list_the_tiles_of_a_huge_array(cpu, axis):
    steps = plan_of(cpu.random((10**12, 100), seed=0, parts=1).sum(axis=axis)).steps
    tracemalloc.start()
    try:
        bound = [CpuBackend(None).bind(step.work) for step in steps]
        assert bound and tracemalloc.get_traced_memory()[1] < 1 << 16
    finally:
        tracemalloc.stop()


def test_a_product_back_reads_a_block_that_stays_in_its_file(cpu, tmp_path):
    np.save(tmp_path / "a.npy", a := sample((60_000, 50)))
    x, w = cpu.read(tmp_path / "a.npy", parts=1), sample((50, 3), seed=1)
    check(x.T @ np.tanh(x @ w), a.T @ np.tanh(a @ w), scale=1e5)
