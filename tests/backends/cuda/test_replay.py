"""A replayed step gives the bits of a fresh one, whatever the addresses, offsets and values."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mgdense as mg
from tests.helpers import check, sample

pytestmark = pytest.mark.gpu

COMPUTATIONS = {
    "total": lambda x, w, s: (x * s).sum(),
    "two results": lambda x, w, s: (x.mean(0), (x + s).var(0)),
    "elementwise": lambda x, w, s: x * w + s,
    "row pass": lambda x, w, s: x.T @ np.tanh(x @ w * s),
    "thin pass": lambda x, w, s: x.T @ np.tanh(x @ np.stack([w, w * s], 1)),
    "cuBLAS": lambda x, w, s: mg.gram(x + s),
    "gather": lambda x, w, s: x[np.argsort(w)[:5]],
    "one pick": lambda x, w, s: x[np.argsort(w)[:1]],
    "selection": lambda x, w, s: mg.copy_if(x, lambda v: v > s),
}


@pytest.fixture
def gpu():
    with mg.Context(device="cuda") as ctx:
        yield ctx


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each replay."""
    from mgdense.backends.cuda.replay import Replay

    calls, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *args: calls.append(None) or run(*args))
    return calls


def bits(ctx, name, seed):
    x = ctx.asarray(sample((5003, 36), np.float32, seed))
    results = COMPUTATIONS[name](x, sample(36, np.float32, seed), np.float32(seed / 8 + 0.3))
    results = results if isinstance(results, tuple) else (results,)
    return [np.asarray(result).tobytes() for result in mg.compute(*results)]


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_repeats_with_other_inputs_have_the_bits_of_a_first_run(gpu, replays, name):
    found = [bits(gpu, name, seed) for seed in range(5)]
    assert replays or name in ("gather", "one pick", "selection")
    for seed in (1, 2, 4):
        with mg.Context(device="cuda") as fresh:
            assert bits(fresh, name, seed) == found[seed]


def test_slices_at_every_alignment(gpu):
    x = gpu.asarray(a := sample((900, 7), np.float32))
    for start in range(24):
        rows = slice(start, start + 800)
        check(x[rows] * 2 + x[1:801], a[rows] * 2 + a[1:801], exact=True)
        check(x[rows].max(0), a[rows].max(0), exact=True)


def test_fetched_results_keep_their_values(gpu, replays):
    x = gpu.asarray(a := sample((3000, 5)))
    found = [(x + shift).max(0).compute() for shift in np.arange(3.0, 9.0)]
    assert replays
    assert np.array_equal(found, a.max(0) + np.arange(3.0, 9.0)[:, None])


def test_a_recording_keeps_no_memory_and_frees_scratch_as_early(gpu, replays):
    pool, peaks = gpu._runtime.backend.pool, []
    for seed in range(4):
        x = gpu.asarray(sample((3000, 500), seed=seed))
        pool.push_counters()
        mg.compute(x.var(0), x.max(1))
        peaks.append(pool.pop_counters().peak_bytes)
    del x
    gc.collect()
    assert replays and max(peaks) == peaks[0]
    assert gpu.workers()[0].in_use == 0


def test_threads_repeat_one_step(gpu, replays):
    def totals(value):
        x = gpu.asarray(np.full((4000, 8), value))
        return {float((x * 2).sum()) for _ in range(200)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(totals, [1.0, 2.0, 3.0, 4.0])) == [{64_000 * n} for n in (1, 2, 3, 4)]
    assert replays


def test_a_replayed_total_allocates_nothing(gpu):
    x, pool = gpu.asarray(a := sample((3000, 500))), gpu._runtime.backend.pool
    for _ in range(3):
        pool.push_counters()
        total = float(x.sum())
        allocations = pool.pop_counters().total_count
    assert allocations == 0 and total == pytest.approx(a.sum())
