"""Files larger than the workers' memory, which is made small for the purpose."""

import tracemalloc

import numpy as np
import pytest

import mgdense as mg
from mgdense.estimators import PCA, LinearRegression, LogisticRegression, StandardScaler
from mgdense.expr import work
from mgdense.plan import costs
from tests.helpers import check, check_all, plan_of, round_trips, sample, variants_of

MEMORY = 50_000
SHAPE = (2000, 8)
A, B = sample(SHAPE) + 1, sample(SHAPE[:1], seed=1)


@pytest.fixture
def small(ctx, tune):
    """At most twice `MEMORY` in all, however many GPUs there are."""
    tune(ctx, worker_bytes=2 * MEMORY // max(len(ctx.workers()), 2), host_bytes=0)
    return ctx


def opened(ctx, folder, a=A, name="x.npy", **options):
    np.save(folder / name, a)
    return ctx.read(folder / name, **options)


def readings(*arrays):
    loads = (x for x in plan_of(*arrays).steps if isinstance(x.work, work.Load))
    return sum(step.output.nbytes for step in loads) / A.nbytes


def centred(x):
    return x - x.mean(axis=0)


# Each with how many times it may read the file.
CALLS = {
    "together": (lambda x: [x.T @ x, x.T @ x[:, 0], x.max()], 1.2),
    "centred": (lambda x: [centred(x).T @ centred(x)], 2),
    "three stages": (lambda x: [abs(centred(x) / abs(centred(x)).max()).sum()], 3),
    "power steps": (lambda x: [x.T @ (x @ (x.T @ (x @ np.ones(8))))], 2),
    "neighbours": (lambda x: [abs(x[1:] - x[:-1]).sum(), (x * x[::-1]).sum()], 3.1),
    "tall product": (lambda x: [centred(x @ A[:8, :6]).T @ centred(x @ A[:8, :6])], 2),
    "running sums": (lambda x: [abs(x.cumsum(axis=0)).max(axis=0)], 2),
    "sorted rows": (lambda x: [centred(np.sort(x, axis=1)).max(axis=0)], 2),
    "histogram": (lambda x: [np.histogram(x, 9, (-3, 5))[0]], 1),
    "listed columns": (lambda x: [x[:, [0, 3, 7]].sum(axis=0), centred(x).max()], 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_holds_a_few_blocks_and_keeps_its_bits(small, tmp_path, name):
    (call, most), x = CALLS[name], opened(small, tmp_path)
    assert max(x.parts) * A[0].nbytes <= MEMORY / 7
    assert costs.peak_bytes(plan_of(*call(x))) < MEMORY
    assert readings(*call(x)) <= most
    found = mg.compute(*call(x))
    for ours, same, right in zip(found, mg.compute(*call(x.persist())), call(A), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-10, atol=1e-10)
        assert ours.tobytes() == same.tobytes()


def test_quantiles_top_k_and_groups_read_a_few_blocks_at_a_time(small, tmp_path, tune):
    tune(small, values_per_counter=0)
    x, labels = opened(small, tmp_path), np.arange(len(A)) % 3
    for found, expected, times in [
        (np.median(x), np.median(A), 8),
        (mg.topk(x, 2, axis=0)[0], np.sort(A, axis=0)[:-3:-1], 1),
        (mg.group_reduce(x, labels, "var")[1], A[1::3].var(axis=0), 2),
    ]:
        assert readings(found) <= times
        check(found, expected)


def test_a_file_that_fits_has_its_usual_blocks_and_is_read_once(ctx, tmp_path):
    x = opened(ctx, tmp_path)
    assert x.parts == ctx.ones(SHAPE).parts and readings(centred(x).max()) == 1


def test_blocks_stay_bounded_unless_the_caller_chooses(small, tmp_path):
    x = opened(small, tmp_path)
    assert (x + 1).repartition().parts == x.parts != small.ones(SHAPE).parts
    assert len(opened(small, tmp_path, parts=2).parts) == 2


def test_a_later_sweep_waits_on_every_worker(small, tmp_path):
    plan = plan_of(centred(opened(small, tmp_path)).max())
    loads = [step for step in plan.steps if isinstance(step.work, work.Load)]
    waits = [bool(step.after) for step in loads]
    assert waits == sorted(waits) and sum(waits) == len(loads) // 2


def test_a_sweep_that_stores_nothing_needs_no_task(cluster, tmp_path, tune):
    assert round_trips(opened(cluster, tmp_path).sum()) is None
    tune(cluster, worker_bytes=MEMORY // len(cluster.workers()))
    x = opened(cluster, tmp_path)
    assert round_trips(x.sum()) == 1
    assert round_trips(x.sum(axis=1), goal="persist") is None


def test_a_large_gram_matrix_takes_one_reading(ctx, tmp_path, tune):
    tune(ctx, panel_bytes=1 << 20, large_bytes=100, small_bytes=100)
    expected = mg.gram(opened(ctx, tmp_path, parts=4)).compute()
    tune(ctx, worker_bytes=MEMORY, host_bytes=0)
    gram = mg.gram(opened(ctx, tmp_path, parts=4))
    assert gram.partition == "rows" and readings(gram) == 1
    mg.testing.assert_allclose(gram, A.T @ A)
    check(gram, expected, exact=True)


@pytest.mark.parametrize(
    ("width", "parts", "whole"), [(2000, 8, False), (2000, 9, True), (6000, 9, False)]
)
def test_a_total_is_whole_only_if_it_is_small_and_would_have_many_tiles(cpu, width, parts, whole):
    (variant,) = variants_of(mg.gram(cpu.random((400_000, width), seed=0, parts=parts)))
    assert (variant.layout.axis is None) == whole


@pytest.mark.parametrize(
    "options", [{}, {"order": "F", "parts": 5}, {"partition": "cols", "parts": 3}]
)
def test_filters_stay_lazy(small, tmp_path, options):
    a = A.copy()
    a[100:200, 3], a[777, 0] = np.nan, np.inf
    x, good = opened(small, tmp_path, a, **options), np.isfinite(a).all(axis=1)
    kept, y = mg.drop_nonfinite(x, small.asarray(B))
    twice, wide = kept[y > -1], np.arange(8) != 3
    lazy = [kept, twice, x[x > 0], x[:, wide], mg.flatnonzero(x > 0)]
    right = [a[good], a[good][B[good] > -1], a[a > 0], a[:, wide], np.flatnonzero(a > 0)]
    assert all(array.reads_files for array in lazy) and kept.order == x.order
    check_all([*zip(lazy, right, strict=True), (y, B[good])], exact=True)
    check(centred(twice).T @ centred(twice), centred(right[1]).T @ centred(right[1]), scale=1e3)
    check(kept[::-7, 2], a[good][::-7, 2], exact=True)
    mg.testing.assert_allclose(kept, a[good])


def test_a_filter_whose_result_fits_is_stored(small, tmp_path):
    x = opened(small, tmp_path)
    few, none, cells = x[x[:, 0] > 3], x[x[:, 0] > 99], x[x > 4]
    (tmp_path / "x.npy").unlink()
    check_all([(few, A[A[:, 0] > 3]), (none, A[:0]), (cells, A[A > 4])], exact=True)


@pytest.mark.parametrize("suffix", ["npy", "parquet", "csv", "h5", "zarr"])
def test_filter_then_write(small, tmp_path, suffix):
    x = opened(small, tmp_path, parts=6)
    mg.write(centred(x[x[:, 0] > 0]), path := tmp_path / f"out.{suffix}")
    check(small.read(path), centred(A[A[:, 0] > 0]))


def test_a_lazy_filter_keeps_its_mask_and_sees_a_changed_file(small, tmp_path):
    def fickle(block, marker=tmp_path / "marker"):
        return block > (1 if marker.exists() else 0)

    x = opened(small, tmp_path, parts=4)
    rows, cells = x[x[:, 0].map_blocks(fickle, dtype=bool)], x[x.map_blocks(fickle, dtype=bool)]
    (tmp_path / "marker").touch()
    check(rows, A[A[:, 0] > 0], exact=True)
    check(cells, A[A > 0], exact=True)
    np.save(tmp_path / "x.npy", A + 1)
    with pytest.raises(mg.InvalidDataError, match="read it again"):
        rows.sum().compute()


def test_storing_a_lazy_filter_that_cannot_fit_is_refused_first(cpu, tmp_path, tune):
    tune(cpu, worker_bytes=MEMORY, free_bytes=MEMORY, unchecked_bytes=0)
    x = opened(cpu, tmp_path)
    for kept, right in ((x[x[:, 0] > 0], A[A[:, 0] > 0]), (x[x > 0], A[A > 0])):
        with pytest.raises(mg.OutOfMemoryError, match="leave it lazy and reduce or write it"):
            kept.persist()
        check(kept.max(), right.max())


def test_a_shuffle_that_cannot_fit_is_refused_first(cpu, tmp_path, tune):
    tune(
        cpu,
        panel_bytes=8000,
        large_bytes=1 << 20,
        worker_bytes=MEMORY,
        free_bytes=MEMORY,
        unchecked_bytes=0,
    )
    with pytest.raises(mg.OutOfMemoryError, match="work on slices, or use a cluster"):
        (mg.shuffle(x := opened(cpu, tmp_path), seed=0) * x).sum().compute()


def test_a_cluster_stores_a_filter_that_it_would_spill_a_part_of(cluster, tmp_path, tune):
    tune(cluster, worker_bytes=A.nbytes // len(cluster.workers()) + 9)
    kept = mg.drop_nonfinite(opened(cluster, tmp_path))
    (tmp_path / "x.npy").unlink()
    check(kept, A, exact=True)


def test_can_hold(ctx, tune):
    tune(ctx, worker_bytes=200_000_000 // len(ctx.workers()), host_bytes=0)
    assert ctx.can_hold(80_000_000) and not ctx.can_hold(170_000_000)
    held = ctx.ones(9_000_000).persist()
    assert ctx.client is None or not ctx.can_hold(held.nbytes)
    for bad in (-1, "1GB", np.nan, held):
        with pytest.raises(ValueError, match=r"a number of bytes, such as X\.nbytes"):
            ctx.can_hold(bad)


FITS = {
    "lstsq": lambda x, y: mg.linalg.lstsq(x, y).x.compute(),
    "ill-conditioned": lambda x, y: mg.linalg.lstsq(x + 1e4, y).x.compute(),
    "linear": lambda x, y: LinearRegression().fit(x, y).coef_,
    "pca": lambda x, y: PCA(3).fit(x).components_,
    "logistic": lambda x, y: LogisticRegression().fit(StandardScaler().fit_transform(x), y).coef_,
    "filtered": lambda x, y: LogisticRegression().fit(*mg.compress(x[:, 0] > -1, x, y)).coef_,
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_never_holds_its_file(tmp_path, name, tune):
    a = sample((160_000, 32))
    labels = (a[:, 1] + sample(len(a), seed=1) > 0) * 1.0
    with mg.Context(device="cpu", threads=1) as ctx:
        expected = FITS[name](ctx.asarray(a), y := ctx.asarray(labels))
        tune(ctx, worker_bytes=a.nbytes // 2)
        x = opened(ctx, tmp_path, a)
        tracemalloc.start()
        try:
            found, peak = FITS[name](x, y), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
    assert peak < a.nbytes / 2
