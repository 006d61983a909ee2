import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from dask.base import is_dask_collection
from distributed import Client

import mgdense as mg
from tests.helpers import check, each_layout, sample


def computed(ctx, array):
    values = array.compute(scheduler=ctx.client or "sync")
    assert type(values).__module__.startswith("cupy" if ctx.device == "cuda" else "numpy")
    return values.get() if ctx.device == "cuda" else values


@each_layout
def test_to_dask_and_back(ctx, layout):
    x = 2 * ctx.asarray(sample(), **layout)
    d = x.to_dask()
    assert d.chunks[x.partition == "cols"] == x.parts
    check(computed(ctx, d + 1), 2 * sample() + 1, exact=True)
    back = ctx.asarray(d + 1, partition=x.partition, order=x.order)
    assert back.parts == x.parts
    mg.testing.assert_allclose(back, 2 * sample() + 1, rtol=0)


@each_layout
def test_any_chunks_become_any_blocks(ctx, layout):
    a = sample(dtype=np.int16)
    mg.testing.assert_allclose(ctx.asarray(da.from_array(a, (5, 4)), **layout), a.astype(np.int32))


def test_scalars_unknown_sizes_and_wrong_chunks(ctx):
    d = da.arange(10.0, chunks=3)
    check(ctx.asarray(d[d > 6]), [7.0, 8, 9])
    check(ctx.asarray(d.sum()), 45.0)
    check(computed(ctx, ctx.asarray(d).sum().to_dask()), 45.0)
    with pytest.raises(mg.ShapeError, match="declare"):
        ctx.asarray(d.map_blocks(lambda block: np.r_[block, 1], dtype=float))


def test_no_block_passes_through_the_client_and_a_lost_one_is_made_again(monkeypatch):
    with mg.Context.local(1, device="cpu") as ctx:
        d = da.random.default_rng(0).random((4000, 100), chunks=(1000, 50))
        expected = d.sum().compute(scheduler="sync")
        with monkeypatch.context() as patch:
            for method in ("gather", "scatter"):
                patch.delattr(Client, method)
            patch.setattr(Client, "gather", lambda _, futures: [] if not futures else 1 / 0, False)
            x = ctx.asarray(d)
            back = x.to_dask()
        os.kill(*ctx.client.run(os.getpid).values(), signal.SIGKILL)
        check(x.sum(), expected)
        check(back.sum().compute(scheduler=ctx.client), expected)


@pytest.mark.parametrize("scheduler", ["own", "threads", "another"])
def test_dask_computes_and_persists_an_array(ctx, scheduler, context_for):
    chosen = {"own": ctx.client, "another": context_for("cpu-cluster").client}.get(scheduler)
    x = ctx.asarray(sample(), partition="cols", parts=3) + 1
    with dask.config.set(scheduler=chosen or "threads"):
        assert is_dask_collection(x.map_blocks(lambda block: 1 / 0))
        whole, total, other = dask.compute(x, {"sum": x.sum()}, da.ones(3).sum())
        (kept,) = dask.persist(x)
    check(whole, sample() + 1, exact=True)
    check(total["sum"], (sample() + 1).sum())
    assert other == 3 and "Steps: none" in kept.explain() and kept.parts == x.parts


def test_dlpack_to_numpy(ctx):
    x = ctx.asarray(sample(), parts=2)
    check(np.from_dlpack(x, device="cpu"), sample(), exact=True)
    with pytest.raises(BufferError, match="copy"):
        x.__dlpack__(copy=False)


def test_the_picture_survives_errors_and_keeps_names_as_text(cpu):
    pd = pytest.importorskip("pandas")
    x = cpu.asarray(pd.DataFrame({"<script>": [1.0, 2, 3]}), parts=(1, 0, 2))
    page = x._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and page.count("<rect") == 3
    for shape in ((), (0,), (10**12, 5)):
        failing = cpu.ones(shape, parts=1000 if shape else None).map_blocks(lambda block: 1 / 0)
        assert len(failing._repr_html_()) < 10_000 and len(repr(failing)) < 250


def test_a_notebook_shows_the_corners_of_what_is_small_or_stored(cpu):
    lazy = cpu.arange(2_000_000).reshape(-1, 10)
    assert "print(X)" in lazy._repr_html_() and "<td>0<" not in lazy._repr_html_()
    page = lazy.persist()._repr_html_()
    assert "<th>199,999</th><td>1999990</td>" in page and "<td>1999999</td></tr></table>" in page
    assert page.count("<tr><th>") == 8 and "<td>3</td>" not in page
    assert "<td>33</td><td>34</td>" in lazy[:7, :7]._repr_html_()
    assert "<td>0.5</td>" in (lazy[0] / 2)._repr_html_() and "<p>9</p>" in lazy[0, 9]._repr_html_()


@pytest.mark.gpu
@each_layout
def test_a_cupy_copy_outlives_the_context(layout):
    with mg.Context(device="cuda") as ctx:
        x = ctx.asarray(sample(), **layout)
        copy, chunks = x.to_cupy(), x.to_dask()
        x.to_cupy()[...] = 0
        check(x, sample(), exact=True)
    check(copy.get(), sample(), exact=True)
    check(chunks.compute(scheduler="sync").get(), sample(), exact=True)


@pytest.mark.gpu
def test_a_cluster_gives_a_cupy_copy(context_for):
    check(context_for("cuda-cluster").asarray(sample()).to_cupy().get(), sample(), exact=True)


@pytest.mark.gpu
def test_pytorch_on_a_busy_stream_both_ways(context_for):
    torch, ctx = pytest.importorskip("torch"), context_for("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(300_000_000)
        tensor.fill_(3)
        x = ctx.asarray(tensor)
        torch.cuda._sleep(300_000_000)
        total = torch.from_dlpack(x * x).double().sum()
        ctx.zeros(1 << 22, dtype=np.float32).persist()
        assert total.item() == 9 << 22


@pytest.mark.gpu
def test_jax_both_ways(context_for, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp, a = pytest.importorskip("jax.numpy"), sample(dtype=np.float32)
    x = context_for("cuda").asarray(jnp.asarray(a) * 2)
    check(np.asarray(jnp.from_dlpack(x + x)), 4 * a, exact=True)
