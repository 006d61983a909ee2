"""What `explain()` predicts, beside what a real cluster then moves and holds."""

import tracemalloc
import warnings

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr import work
from mgdense.plan import costs
from tests.helpers import plan_of, steps_of, variants_of

SIZE, PANEL = 1200, 96 << 10
LIMIT = PANEL * 8 // 3
SCRATCH = 1 << 20  # a kernel's own, and Python's objects


def start_counting(device, dask_worker):
    if device == "cuda":
        import rmm.statistics

        dask_worker.counting = rmm.statistics.statistics()
        dask_worker.counting.__enter__()
    else:
        tracemalloc.start()
    dask_worker.sent_before = dask_worker.transfer_outgoing_bytes_total


def reading(device, dask_worker):
    if device == "cuda":
        import rmm.statistics

        peak = rmm.statistics.get_statistics().peak_bytes
        dask_worker.counting.__exit__(None, None, None)
    else:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak, dask_worker.transfer_outgoing_bytes_total - dask_worker.sent_before


def measured(ctx, array):
    """The persisted array, the most that one worker allocated, and the bytes that workers sent."""
    array.persist()  # for the workers to have the plan, and their libraries a workspace
    # Now and then Python makes its table of interned strings anew, which tracemalloc counts: 4 MB.
    runs = [measured_once(ctx, array) for _ in range(2 if ctx.device == "cpu" else 1)]
    return min(runs, key=lambda run: run[1])


def measured_once(ctx, array):
    ctx._runtime._lineage.flush()
    ctx.client.run(start_counting, ctx.device)
    try:
        result = array.persist()
    finally:
        peaks, sent = zip(*ctx.client.run(reading, ctx.device).values(), strict=True)
    return result, max(peaks), sum(sent)


def explained(array):
    plan = plan_of(array, goal="persist")
    return costs.peak_bytes(plan), costs.traffic(plan).between_workers


@pytest.fixture
def streaming(cluster, tune):
    tune(cluster, panel_bytes=PANEL, large_bytes=1 << 20)
    return cluster


def matrix(ctx, seed, partition, parts, shape=(SIZE, SIZE)):
    return ctx.random(
        shape, seed=seed, dtype=np.float32, partition=partition, parts=parts
    ).persist()


def check_figures(ctx, array):
    predicted_peak, predicted_moved = explained(array)
    multiplies = bool(steps_of(array, kind=work.Multiply))
    result, peak, moved = measured(ctx, array)
    block = array.nbytes // len(array.parts)
    share = block * -(-len(array.parts) // len(ctx.workers()))
    assert share <= peak <= share + block + 3 * LIMIT + SCRATCH
    # The prediction holds for tasks too, which cannot add to a product's total in place.
    spared = block * (ctx.device == "cuda" and multiplies)
    assert peak - SCRATCH <= predicted_peak <= 1.5 * peak + spared
    assert moved == pytest.approx(predicted_moved, rel=0.01)
    return result.compute()


@pytest.mark.parametrize(
    ("left", "right", "parts", "stationary"),
    [
        ("rows", "rows", 2, "A"),
        ("rows", "cols", 2, "A"),
        ("cols", "cols", 4, "B"),
        ("cols", "rows", 2, "A"),
    ],
)
def test_a_large_product(streaming, left, right, parts, stationary):
    x, y = matrix(streaming, 0, left, parts), matrix(streaming, 1, right, parts)
    assert variants_of(x @ y)[0].stationary == stationary
    assert costs.traffic(plan_of(x @ y, goal="persist")).with_client == 0
    found = check_figures(streaming, x @ y)
    np.testing.assert_allclose(found, x.compute() @ y.compute(), atol=1e-3)


def test_a_product_into_a_third_layout(streaming):
    x, y = (
        matrix(streaming, 0, "cols", 4, (SIZE, 100)),
        matrix(streaming, 1, "rows", 4, (100, SIZE)),
    )
    z = streaming.zeros((SIZE, SIZE), dtype=np.float32, parts=6)
    z.assign_gemm(x, y)
    assert variants_of(z)[0].stationary == "C"
    np.testing.assert_allclose(check_figures(streaming, z), x.compute() @ y.compute(), atol=1e-3)


@pytest.mark.parametrize("parts", [2, 12])
def test_a_repartition(streaming, parts):
    x = matrix(streaming, 0, "rows", parts)
    assert np.array_equal(check_figures(streaming, x.repartition("cols", parts)), x.compute())


def test_moving_much_over_tcp_warns_once(tune):
    with mg.Context.local(2, device="cpu") as ctx:
        tune(ctx, warned_traffic_bytes=10**6)
        x = matrix(ctx, 0, "rows", 2)
        with pytest.warns(RuntimeWarning, match="over TCP"):
            x.repartition("cols").persist()
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            x.repartition("cols").persist()


@pytest.mark.parametrize("partition", ["rows", "cols"])
def test_a_large_gram_matrix(streaming, partition):
    x = matrix(streaming, 0, partition, 6)
    found = check_figures(streaming, mg.gram(x))
    np.testing.assert_allclose(found, x.compute().T @ x.compute(), atol=1e-2)
    assert np.array_equal(found, found.T)


@pytest.mark.parametrize("listed", [False, True])
def test_a_patched_or_listed_operand_is_made_a_panel_at_a_time(ctx, listed, tune):
    tune(ctx, panel_bytes=PANEL, large_bytes=1 << 20)
    x, w = matrix(ctx, 0, "rows", 2, (12_000, 30)), np.full(31, 0.01, np.float32)
    ones = ctx.ones((len(x), 1), dtype=np.float32, parts=2)
    z = x[:, [29, *range(30)]] if listed else mg.concatenate([x, ones], axis=1)
    a = z.compute().astype(np.float64)
    for call in (
        lambda v: v.T @ v,
        lambda v: v.sum(axis=0),
        lambda v: v @ w,
        lambda v: w @ v.T,
        lambda v: v.T @ (v @ w),
    ):
        assert explained(call(z))[0] < 2 * PANEL
        np.testing.assert_allclose(call(z).compute(), call(a), atol=1e-2)
