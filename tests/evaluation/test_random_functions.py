"""A user's function may be random: its result has one value, and each block its own noise."""

import gc
import os
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.random import normal
from scipy import stats

import mgdense as mg
from tests.helpers import check, each_layout, eventually, passes_of, sample
from tests.io.test_large_files import A, opened, readings, small  # noqa: F401

SHARED = np.random.default_rng(0)


def like(block, values):
    """NumPy values in the block's own library."""
    out = np.empty_like(block, dtype=float)
    out.set(values) if hasattr(out, "set") else np.copyto(out, values)
    return out


def uniform(block):
    """It must differ on each call, so it takes no seed. No assertion depends on the draw."""
    return like(block.ravel(), np.random.default_rng().random(block.size)).reshape(block.shape)


def first_column(rows):
    return uniform(rows[:, 0])


def assert_split(ids, *halves):
    found = [half.compute().ravel() for half in halves]
    check(np.sort(np.concatenate(found)), np.sort(ids.ravel()), exact=True)


MASKS = {
    "map_blocks": lambda x: x[:, 0].map_blocks(lambda b: uniform(b) < 0.5, dtype=bool),
    "compared": lambda x: x[:, 0].map_blocks(uniform) < 0.5,
    "a column": lambda x: x.map_blocks(uniform)[:, 0] < 0.5,
    "map_rows": lambda x: x.map_rows(first_column) < 0.5,
    "elements": lambda x: x.map_blocks(uniform) < 0.5,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("partition", ["rows", "cols", "replicated"])
def test_a_random_mask_and_its_inverse_split_the_array(ctx, mask, partition):
    a = np.arange(600.0).reshape(200, 3)
    x = ctx.asarray(a, partition=partition, parts=None if partition == "replicated" else 3)
    m = MASKS[mask](x)
    kept = x[m]
    assert_split(a, kept, x[~m])
    assert int(m.sum()) == len(kept)
    check(kept, a[m.compute()], exact=True)
    check((x + 1)[m], kept.compute() + 1, exact=True)


@each_layout
def test_every_use_sees_the_values_of_the_first(ctx, layout):
    x = ctx.asarray(a := sample(), **layout)
    u = x.map_blocks(uniform)
    corner, total = float(u[0, 0]), float(u.sum())
    values = u.compute()
    assert corner == values[0, 0] and total == pytest.approx(values.sum())
    assert_split(a, x[u < 0.5], x[u >= 0.5])
    check(u.to_dask().compute(scheduler=ctx.client or "sync").tolist(), values, exact=True)
    check(u.persist(), values, exact=True)


def test_random_indices_and_labels_are_drawn_once(ctx):
    x = ctx.asarray(a := sample((200, 3)), parts=3)
    index = x.map_rows(lambda rows: first_column(rows) * 200, dtype=int)
    picked, again = x[index].compute(), (2 * x)[index].compute()
    check(again, 2 * picked, exact=True)
    labels = x.map_rows(lambda rows: first_column(rows) * 4, dtype=int)
    counts, sums = np.bincount(labels), mg.group_reduce(x, labels, n_groups=4)
    check(counts, np.bincount(labels.compute()))
    check(sums, np.eye(4)[labels.compute()].T @ a, scale=200)


def test_a_solver_sees_one_matrix(ctx):
    x = ctx.zeros((300, 4), parts=3).map_blocks(uniform)
    solution = mg.linalg.lstsq(x, x @ np.arange(4.0))[0]
    np.testing.assert_allclose(solution, np.arange(4.0), atol=1e-9)


def test_threads_share_the_first_evaluation(ctx):
    u = ctx.zeros(4000, parts=4).map_blocks(uniform)
    with ThreadPoolExecutor(4) as pool:
        draws = [*pool.map(lambda _: (u + 0).compute().tobytes(), range(4))]
    assert len(set(draws)) == 1


def test_a_function_that_failed_runs_again(embedded):
    attempts = iter([0, 1, 1])
    x = embedded.ones(4, parts=2).map_blocks(lambda block: block * (1 // next(attempts)))
    with pytest.raises(ZeroDivisionError):
        x.compute()
    check(x, np.ones(4))


@pytest.mark.parametrize("between", [0, 20])
def test_a_long_chain_of_functions_holds_few_results(cpu, between):
    made, most = [], 0

    def step(block):
        nonlocal most
        made.append(weakref.ref(result := block + 1))
        most = max(most, sum(x() is not None for x in made))
        return result

    x = cpu.zeros((6, 2))
    for _ in range(length := 20 if between else 400):
        for _ in range(between):
            x = x.cumsum(axis=1) - x @ np.array([[0.0, 1], [0, 0]]) if _ % 4 == 0 else x[::-1]
        x = x.map_blocks(step)
    check(x, np.full((6, 2), float(length)))
    assert len(made) == length and most <= 25 and sum(x() is not None for x in made) == 1


@pytest.mark.parametrize("term", [lambda y: y, lambda y: y.mean(axis=0)], ids=["whole", "reduced"])
def test_a_loop_that_adds_up_large_results_holds_few(cpu, term, tune):
    tune(cpu, function_bytes=1)
    made, x, total = [], cpu.zeros((6, 2)), 0

    def step(block):
        made.append(weakref.ref(result := block + 1))
        return result

    for count in range(1, 40):
        total = total + (last := term(x.map_blocks(step)))
        assert float(last.mean()) == 1 and len(made) == count
        assert sum(result() is not None for result in made) <= 10
    assert float(total.mean()) == len(made) == 39


def test_a_number_that_was_compared_lets_go_of_a_large_result(cpu, tune):
    tune(cpu, function_bytes=1)
    result = cpu.ones(4).map_blocks(abs)
    loss = result.sum()
    assert loss > 3
    block = weakref.ref(result.persist()._node.op.blocks[0])
    del result
    assert block() is None and float(loss) == 4


def test_keeping_a_result_takes_no_further_reading(small, tmp_path):  # noqa: F811
    x = opened(small, tmp_path, parts=4)
    weights = x.map_rows(first_column)
    assert readings(x.T @ weights) == 1
    check(x.T @ weights, A.T @ weights.compute(), scale=len(A))
    assert not weights.reads_files and passes_of(weights.sum()) <= 1


@pytest.mark.parametrize("mask", MASKS)
def test_a_random_mask_splits_a_file_that_does_not_fit(small, tmp_path, mask):  # noqa: F811
    x = opened(small, tmp_path, parts=4)
    m = MASKS[mask](x)
    kept = x[m]
    assert_split(A, kept, x[~m])
    assert int(m.sum()) == len(kept)


def test_a_result_that_does_not_fit_streams_and_must_repeat(small, tmp_path):  # noqa: F811
    x = opened(small, tmp_path, parts=4)
    steady, noisy = x.map_blocks(abs), x.map_blocks(uniform)
    for _ in range(2):
        check(steady.sum(axis=0), abs(A).sum(axis=0), scale=len(A))
    assert steady.reads_files
    mg.write(noisy, tmp_path / "noisy.npy")
    with pytest.raises(mg.InvalidDataError, match=r"function uniform gave other .*mg\.write"):
        mg.write(noisy, tmp_path / "other.npy")
    with pytest.raises(mg.InvalidDataError, match="too large to keep"):
        noisy.persist()
    assert not (tmp_path / "other.npy").exists()
    noisy = x.map_blocks(uniform)
    check(noisy.persist(), noisy.compute(), exact=True)


def test_a_failed_first_evaluation_binds_no_later_one(small, tmp_path):  # noqa: F811
    def fail_once(block, flag=tmp_path / "failed"):
        if not flag.exists():
            flag.touch()
            raise LookupError
        return block

    noisy = opened(small, tmp_path, parts=4).map_blocks(uniform).map_blocks(fail_once)
    with pytest.raises(LookupError):
        float(noisy.sum())
    assert 0 < float(noisy.mean()) < 1


def test_a_kept_result_goes_with_its_array_and_lets_go_of_its_source(cpu):
    gc.disable()
    try:
        x = cpu.ones(4).persist()
        source, y = weakref.ref(x._node), x.map_blocks(abs)
        del x
        assert source()
        check(y, np.ones(4))
        assert not source()
        result = weakref.ref(y.persist()._node.op.blocks[0])
        assert result()
        del y
        assert not result()
    finally:
        gc.enable()


def test_the_scheduler_forgets_checksums_with_their_array(context_for, tmp_path, tune):
    ctx = context_for("cpu-cluster")
    tune(ctx, worker_bytes=50_000)
    records = ctx.client.cluster.scheduler.task_metadata
    gc.collect()
    before, x = set(records), opened(ctx, tmp_path, parts=4).map_blocks(abs)
    float(x.sum())
    assert any(records.get(key) for key in set(records) - before)
    del x
    assert eventually(lambda: not any(records.get(key) for key in set(records) - before))


def draw(block, source):
    return like(block, source(block.size))


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def of(self, block):
        return draw(block, self.generator.random)


def from_the_module(block):
    return draw(block, SHARED.random)


class Settings:
    generator = np.random.default_rng(0)
    sources = ({"noise": Noise()},)


def from_a_class(block):
    return draw(block, Settings.generator.random)


def from_an_object(block):
    return Settings.sources[0]["noise"].of(block)


def from_a_default(block, source=np.random.default_rng(0).random):  # noqa: B008
    return draw(block, source)


def closing_over(generator, numbers):
    return lambda block: draw(block, partial(numbers, generator))


GENERATORS = {
    "Generator": lambda: closing_over(np.random.default_rng(0), lambda g, n: g.random(n)),
    "Philox": lambda: closing_over(
        np.random.Philox(0), lambda g, n: np.random.Generator(g).random(n)
    ),
    "spawned": lambda: closing_over(np.random.default_rng(0), lambda g, n: g.spawn(1)[0].random(n)),
    "RandomState": lambda: closing_over(np.random.RandomState(0), lambda g, n: g.randn(n)),
    "Random": lambda: closing_over(
        random.Random(0), lambda g, n: np.array([g.random() for _ in range(n)])
    ),
    "partial": lambda: partial(draw, source=np.random.default_rng(0).random),
    "method": lambda: Noise().of,
    "scipy": lambda: partial(draw, source=partial(stats.norm().rvs, random_state=SHARED)),
    "imported": lambda: partial(draw, source=partial(normal, 0, 1)),
    "module": lambda: from_the_module,
    "class attribute": lambda: from_a_class,
    "module's object": lambda: lambda block: from_an_object(block),
    "default argument": lambda: from_a_default,
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_each_block_and_each_call_gets_other_noise(ctx, kind):
    function, x = GENERATORS[kind](), ctx.zeros(20, parts=4)
    draws = [x.map_blocks(function).compute(), x.map_rows(function).compute()]
    draws += mg.compute(x.map_blocks(function), x.map_blocks(function))
    assert len(np.unique(draws)) == 80


def test_workers_that_were_seeded_alike_give_other_noise(cluster):
    cluster.client.run(np.random.seed, 0)
    noise = cluster.zeros(20, parts=4).map_blocks(lambda b: draw(b, np.random.random))
    assert len(np.unique(noise.compute())) == 20


SCRIPT = """
import random
import numpy as np
import mgdense as mg
from distributed import Client

np.random.seed(0), random.seed(0)
rng = np.random.default_rng(0)

def drawn(size):
    return rng.random(size)

if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=2, processes={}, host="127.0.0.1",
                protocol="tcp", dashboard_address="127.0.0.1:0") as client:
        x = mg.Context(client, device="cpu").zeros(8, parts=8)
        sources = drawn, np.random.random, lambda n: np.random.rand(n), lambda n: random.random()
        noise = [x.map_blocks(lambda b, f=f: b + f(1)).compute() for f in 2 * sources]
        print(len(np.unique(noise)))
"""


@pytest.mark.parametrize("processes", [True, False])
def test_the_generators_of_a_script_give_other_noise(tmp_path, processes):
    (tmp_path / "script.py").write_text(SCRIPT.format(processes))
    line, path = [sys.executable, tmp_path / "script.py"], os.pathsep.join(sys.path)
    found = subprocess.check_output(line, env=os.environ | {"PYTHONPATH": path}, timeout=240)
    assert int(found) == 64


def test_a_seeded_generator_gives_the_same_noise_in_each_run(ctx):
    runs = [ctx.zeros(20, parts=4).map_blocks(Noise().of).compute() for _ in range(2)]
    check(*runs, exact=True)


def test_a_generator_repeats_for_a_result_that_does_not_fit(cluster, tmp_path, tune):
    tune(cluster, worker_bytes=10_000)
    noise = cluster.zeros(20_000, parts=4).map_blocks(Noise().of)
    check(noise.compute(), noise.compute(), exact=True)
    assert "map_blocks" in noise.explain()


@pytest.mark.gpu
def test_a_cupy_generator_is_refused_on_a_cluster(context_for):
    import cupy

    x = context_for("cuda-cluster").zeros(20, parts=4)
    for generator in (cupy.random.default_rng(0), cupy.random.RandomState(0)):
        with pytest.raises(TypeError, match="make the generator inside the function"):
            x.map_blocks(lambda b, g=generator: g.standard_normal(b.shape)).compute()


@pytest.mark.parametrize("dtype", [bool, np.float16, np.float32, np.int64])
def test_a_checksum_sees_any_element_and_any_swap(embedded, dtype):
    backend, a = embedded._runtime.backend, (np.arange(300_007) % 2).astype(dtype)
    variants = [a.copy() for _ in range(5)]
    variants[1][0], variants[2][-1], variants[3][[8, 9]] = 1, 1, (1, 0)
    with backend.active(), backend.library() as library:
        sums = [backend.checksum(library.asarray(values)) for values in variants]
    assert sums[0] == sums[4] and len(set(sums)) == 4
