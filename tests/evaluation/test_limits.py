"""More than fits: spilling where that helps, and a quick refusal where it does not."""

import pickle
import tracemalloc

import numpy as np
import pytest
from distributed.core import error_message

import mgdense as mg
from mgdense.estimators import LogisticRegression, Ridge
from mgdense.layout import slabs


def test_too_many_blocks_or_pieces(cpu):
    with pytest.raises(mg.ShapeError, match="at most 10,000 blocks, got 1,000,000,000"):
        cpu.ones(10**10, parts=10**9)
    with pytest.raises(mg.ShapeError, match="at most 10,000 blocks"):
        mg.concatenate([cpu.ones(6000, parts=6000)] * 2)
    with pytest.raises(mg.ShapeError, match="over 250,000 pieces"):
        cpu.ones((900, 900), parts=900).persist().repartition("cols", 900).persist()
    with pytest.raises(mg.ShapeError, match="over 250,000 pieces"):
        np.vstack([cpu.zeros((2**23, 2**24))] * 2).sum().compute()


@pytest.mark.parametrize(
    "make",
    [
        lambda c: c.zeros((2**40, 2**40)).sum(),
        lambda c: c.ones(2**60),
        lambda c: c.full((2**70, 0), 3),
        lambda c: c.random((2**30, 2**30), seed=0, partition="replicated"),
        lambda c: c.eye(2**40),
        lambda c: c.arange(2**62),
        lambda c: c.arange(1e30),
        lambda c: c.permutation(2**60, seed=0),
        lambda c: c.ones((2**40, 1)) + c.ones(2**40),
        lambda c: c.ones((2**30, 2)) @ c.ones((2, 2**30)),
        lambda c: mg.gram(c.ones((2, 2**30))),
        lambda c: np.outer(c.ones(2**30), c.ones(2**30)),
        lambda c: np.diag(c.ones(2**30)),
        lambda c: np.vstack([c.ones(2**59)] * 2),
        lambda c: c.ones(0).reshape(2**60, 0),
        lambda c: np.bincount(c.asarray([2**60])),
        lambda c: np.histogram(c.ones(3), 2**60),
        lambda c: mg.group_reduce(c.ones(1), [0], n_groups=2**60),
    ],
)
def test_too_many_elements(cpu, make):
    with pytest.raises(mg.ShapeError, match=r"under 2\*\*60 elements"):
        make(cpu)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum(),
        lambda x: x.max(axis=0),
        lambda x: x @ x[0],
        lambda x: (x[:, :2] @ x[:2]).sum(),
        lambda x: np.cumsum(x, axis=0),
        lambda x: np.median(x),
        lambda x: mg.topk(x, 1),
        lambda x: x[x > 0],
        mg.validate,
        mg.drop_nonfinite,
    ],
)
def test_a_pass_over_too_many_elements(cpu, read):
    with pytest.raises(mg.ShapeError, match=r"at most 2\*\*48 elements"):
        read(cpu.zeros((2**25, 2**24)))


def test_the_tiles_of_the_largest_array_are_never_listed():
    tracemalloc.start()
    try:
        tiles = [next(slabs(shape, "C", 1 << 16)) for shape in ((2**24, 2**24), (2**48,))]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tiles == [(range(1), range(1 << 16)), (range(1 << 16),)] and peak < 1 << 20


def test_what_cannot_fit_is_refused_before_it_starts(ctx, tmp_path):
    def spy(block):
        (tmp_path / "ran").touch()
        return block

    x = ctx.zeros((1 << 32, 1 << 10), parts=2).map_blocks(spy)
    with pytest.raises(
        mg.OutOfMemoryError, match=r"needs [\d,]{17,} bytes of .* and [\d,]+ are free"
    ):
        x.persist()
    with pytest.raises(mg.OutOfMemoryError, match=r"client needs 35,184,372,088,832 bytes"):
        x.compute()
    assert float(ctx.ones(5).sum()) == 5 and not (tmp_path / "ran").exists()


def test_running_out_on_the_way_leaves_the_context_usable(ctx):
    def greedy(block):
        return np.empty_like(block, shape=(1 << 44,))

    with pytest.raises(mg.OutOfMemoryError, match=r"with [\d,]+ bytes free"):
        ctx.ones(5).map_blocks(greedy).persist()
    assert float(ctx.ones(5).sum()) == 5


def test_a_header_that_claims_too_much(cpu, tmp_path):
    with (path := tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 9)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(mg.InvalidDataError, match="truncated"):
        cpu.read(path)


@pytest.mark.gpu
@pytest.mark.early
def test_a_matrix_three_times_the_pools():
    shape, w = (3 * 2 * (128 << 20) // (4 * 32), 32), np.linspace(-1, 1, 32, dtype=np.float32)

    def results(ctx, parts):
        x = ctx.random(shape, seed=0, dtype=np.float32, parts=parts).persist()
        y = (x @ w).persist()
        kept = x[y > -3]
        found = [*mg.compute(mg.nrm2(x), kept.sum(axis=0), mg.gram(x)), len(kept)]
        del kept
        found.append(mg.nrm2((x @ np.diag(w)).persist()).compute())
        model = LogisticRegression(tol=0.02).fit(x, y > 0)
        return x.parts, [*found, Ridge().fit(x, y).coef_, model.coef_]

    with mg.Context.local(2, device="cuda", rmm_pool_size="128MiB", protocol="tcp") as ctx:
        parts, spilled = results(ctx, None)
    with mg.Context(device="cuda") as ctx:
        for found, expected in zip(spilled, results(ctx, parts)[1], strict=True):
            np.testing.assert_allclose(
                found, expected, rtol=1e-4, atol=1e-6 * np.abs(expected).max()
            )


@pytest.mark.parametrize("kind", [mg.MgdenseError, *mg.MgdenseError.__subclasses__()])
def test_every_error_keeps_its_type_on_the_way_from_a_worker(kind):
    with pytest.raises(kind) as caught:
        raise kind("why")
    assert type(pickle.loads(error_message(caught.value)["exception"].data)) is kind
