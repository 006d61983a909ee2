"""Steps are bound once, and what is bound holds on to nothing."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import mgdense as mg
from mgdense.backends.cpu.backend import CpuBackend
from mgdense.plan.programs.program import whole_program
from mgdense.runtime.execution.executor import Executor
from tests.helpers import plan_of, sample


def test_a_cached_call_spends_few_python_calls_on_its_program(cpu):
    x, y = (cpu.asarray(sample((1000, 100), seed=seed), parts=2) for seed in range(2))
    root, files = Path(mg.__file__).parent, []
    for profile in (None, lambda frame, event, _: event == "call" and files.append(frame.f_code)):
        sys.setprofile(profile)
        float(mg.nrm2(2 * x + y))
        sys.setprofile(None)
    folders = (str(root / "runtime"), str(root / "plan"))
    assert 0 < sum(code.co_filename.startswith(folders) for code in files) <= 12


def test_threads_share_bound_steps_and_a_pickle_leaves_them_out(cpu):
    class Counting(CpuBackend):
        def bind(self, work, fetch=False):
            bound.append(work)
            return super().bind(work, fetch)

    def total(n):
        return executor.run(program, [np.full(value.shape, float(n)) for value in program.inputs])

    bound, program = [], whole_program(plan_of(cpu.ones(600, parts=3).persist().sum()))
    pickled, executor = pickle.dumps(program), Executor(backend := Counting(None), backend)
    assert total(1) == [600]
    first = len(bound)
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(total, range(40))] == [[600 * n] for n in range(40)]
    assert len(program.steps) <= len(bound) == first and pickle.dumps(program) == pickled


def test_a_cached_program_keeps_no_block_and_no_closed_back_end(device):
    ctx = mg.Context(device=device)
    x = ctx.asarray(sample((50, 4)))
    assert float(mg.nrm2((2 * x).persist() + x)) > 0
    block, backend = weakref.ref(x._node.op.blocks[0].block), weakref.ref(ctx._runtime.backend)
    del x
    assert block() is None
    ctx.close()
    gc.collect()
    assert backend() is None and ctx._runtime.plans._cell.cache_info().currsize
