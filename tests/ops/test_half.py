"""float16 and bfloat16 store and move values, and all work on them is in float32."""

import gc
import json

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed.protocol import deserialize, serialize

import mgdense as mg
from mgdense.backends.cuda.jit.codegen import Access, Kernel
from mgdense.backends.cuda.jit.compiler import compile_kernel
from mgdense.cli.main import main
from mgdense.estimators import PCA, LogisticRegression, Ridge, StandardScaler
from mgdense.expr import work
from mgdense.expr.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, HALVES, TYPES
from mgdense.expr.formula import OPERAND, Formula, Instruction
from mgdense.linalg.inputs import load_if_fits, real
from mgdense.ops.interop import dlpack
from mgdense.runtime.dask_internals.serializers import name_bfloat16
from tests.helpers import (
    LAYOUTS,
    POOL,
    check,
    check_all,
    eventually,
    passes_of,
    plan_of,
    sample,
    steps_of,
)
from tests.runtime.scheduler.test_backups import is_safe, kill

each_half = pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
gpu = pytest.mark.gpu


def halves(half, shape=(23, 9), seed=0):
    return sample(shape, np.float32, seed).astype(half)


def same(found, expected):
    """The same type and values. Older versions of ml_dtypes cannot compare NaN."""
    values, expected = np.asarray(found), np.asarray(expected)
    assert found.dtype == values.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        check(values.astype(np.float64), expected.astype(np.float64), exact=True)


def all_same(pairs):
    arrays, expected = zip(*pairs, strict=True)
    for array, value, wanted in zip(arrays, mg.compute(*arrays), expected, strict=True):
        assert array.dtype == value.dtype
        same(value, wanted)


def near_ties(half, source):
    """Every value, every tie and the ties' neighbours, with what each must round to."""
    infinity = int(np.array(np.inf, half).view(np.uint16))
    exact = np.arange(infinity + 1, dtype=np.uint16).view(half)
    wide = exact.astype(np.float64)
    wide[-1] = 2 * wide[-2] - wide[-3]
    ties, below, above = ((wide[1:] + wide[:-1]) / 2).astype(source), exact[:-1], exact[1:]
    even = np.where(np.arange(infinity) % 2, above, below)
    odd = np.array([np.nan, np.finfo(source).max], source)
    given = [exact.astype(source), ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), odd]
    wanted = np.concatenate([exact, even, below, above, np.array([np.nan, np.inf], half)])
    return np.concatenate([*given, *(-x for x in given)]), np.concatenate([wanted, -wanted])


@each_half
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_every_way_in_rounds_once_and_to_even(embedded, tmp_path, half, source):
    given, wanted = near_ties(half, source)
    x = embedded.asarray(given)
    for rounded in (x.astype(half), x.map_blocks(lambda block: block, dtype=half)):
        same(rounded, wanted)
    fits = np.isinf(given) == np.isinf(wanted)
    np.save(tmp_path / "a.npy", given := given[fits])
    for rounded in (
        embedded.asarray(given, dtype=half.name),
        embedded.asarray(da.from_array(given), dtype=half),
        embedded.read(tmp_path / "a.npy", dtype=half),
    ):
        same(rounded, wanted[fits])
    same(embedded.asarray(wanted, dtype=half).astype(source), wanted.astype(source))


@each_half
def test_casts_from_and_to_every_type(embedded, half):
    a, other = np.array([0, 0.5, -2.5, 300, 40_000], half), next(iter(HALVES - {half}))
    x, wide = embedded.asarray(a, dtype=half), a.astype(np.float32)
    whole = np.array([0, -7, 257, 2049, 2051])
    all_same(
        [
            *((x.astype(t), wide.astype(t)) for t in (other, bool, np.int32)),
            (x.astype("uint8"), wide.astype(int).astype("uint8").astype("int32")),
            (embedded.asarray(whole).astype(half), whole.astype(np.float32).astype(half)),
            (x.map_blocks(lambda block: block, dtype=bool), wide != 0),
        ]
    )


@each_half
def test_constructors(embedded, half):
    ctx, a = embedded, halves(half)
    drawn = ctx.random((5, 3), seed=1, dtype="float32").compute()
    all_same(
        [
            (ctx.asarray(a), a.astype(np.float32)),
            (ctx.asarray(a.tolist(), dtype=half), a),
            (ctx.asarray(ctx.asarray(a, dtype=half), partition="cols"), a),
            (ctx.full((2, 3), 0.1, dtype=half).persist(), np.full((2, 3), 0.1, half)),
            (ctx.full(2, a[0, 0]), np.full(2, a[0, 0], np.float32)),
            (ctx.eye(3, dtype=half), np.eye(3, dtype=half)),
            (ctx.arange(3000, dtype=half), np.arange(3000, dtype=np.float32).astype(half)),
            (ctx.random((5, 3), seed=1, dtype=half), drawn.astype(half)),
            (np.ones_like(ctx.zeros(2), dtype=half), np.ones(2, half)),
        ]
    )
    assert ctx.zeros((10, 3), dtype=half).nbytes == 60
    assert 0.99 < ctx.random(100_000, seed=0, dist="uniform", dtype=half).max() < 1


@pytest.mark.parametrize(
    ("half", "layout"),
    [(FLOAT16, "rows-C"), (BFLOAT16, "rows-F"), (BFLOAT16, "cols-C"), (FLOAT16, "replicated-F")],
    ids=str,
)
def test_moving_values_keeps_the_type(ctx, half, layout):
    a = halves(half)
    a[3, 1] = np.nan
    x, wide = ctx.asarray(a, dtype=half, **LAYOUTS[layout]), a.astype(np.float32)
    index, keep = np.array([22, 0, 7, 7]), wide[:, 0] > 0
    mg.testing.assert_allclose(x, wide, rtol=0)
    all_same(
        [
            (x[::-2, 1:].T, a[::-2, 1:].T),
            (x[2, 3], a[2, 3]),
            (x[ctx.asarray(index)], a[index]),
            (x[keep], a[keep]),
            (x[x > 0], a[wide > 0]),
            (mg.drop_nonfinite(x), np.delete(a, 3, 0)),
            (mg.shuffle(x, seed=1), a[ctx.permutation(23, seed=1).compute()]),
            (np.vstack([x, a]), np.vstack([a, a])),
            (np.roll(x, 4).reshape(9, 23), np.roll(a, 4).reshape(9, 23)),
            (x.repartition("cols", 2, "F").persist(), a),
            (x.map_rows(lambda rows: rows[:, 0]), a[:, 0]),
        ]
    )


@each_half
def test_updates_round_to_the_arrays_type(embedded, half):
    a = halves(half)
    x = embedded.asarray(a, dtype=half, parts=2)
    for v in (x, a):
        v[[4, 1]] = sample((2, 9), np.float32)
        v[v.astype(np.float32) > 1] = 0.1
        v[-1] = np.inf
    x += 0.1
    x.assign(np.nan_to_num, x)
    a = (a.astype(np.float32) + 0.1).astype(half)
    a[-1] = ml_dtypes.finfo(half).max
    same(x, a)
    x.copy_from(np.arange(9))
    same(x[0], np.arange(9).astype(half))
    with pytest.raises(TypeError, match=f"{half} values into a int64"):
        embedded.zeros(a.shape, dtype=int).copy_from(x)


def arithmetic(x):
    w = np.linspace(-1, 1, 9, dtype=np.float32)
    return [
        abs(-x) * x + 70_000.0,
        x.T @ mg.sigmoid(x @ w),
        *(x.var(axis=0), x.T.max(axis=1), x.argmin(), mg.nrm2(x), mg.vdot(x, x)),
        mg.gram(x),
        mg.gemm(x, x[:9], x, alpha=0.1, beta=0.3),
    ]


@each_half
def test_work_gives_what_float32_gives(ctx, half):
    a = halves(half)
    x = ctx.asarray(a, dtype=half, parts=2)
    with mg.Context(device="cpu") as reference:
        expected = mg.compute(*arithmetic(reference.asarray(a)))
    check_all(zip(arithmetic(x), expected, strict=True), scale=10)


@each_half
def test_no_function_works_in_a_half_type(cpu, half):
    x, other = cpu.asarray(halves(half), dtype=half), next(iter(HALVES - {half}))
    w = np.ones(9, half)

    def results(x):
        return [
            *arithmetic(x),
            *(x + w, x * w[0], x**2, x // np.int32(2), x > 0.1, x == w, x.round(1), x.clip(0, 1)),
            *(*np.modf(x), *np.frexp(x), np.isclose(x, w), np.where(x, x, 1e6), x @ w, x[0] @ w),
            *(x.sum(), x.prod(), x.all(), np.nansum(x), np.nanmean(x), np.nanmax(x, axis=0)),
            *(x.sum(dtype=int), mg.nrm1(x), mg.nrm_max(x), np.linalg.norm(x[0], 3)),
            np.concatenate([x, cpu.ones((1, 9), dtype=other)]),
            mg.gemv(x, w, x[:, 0], beta=0.1),
        ]

    ours = results(x)
    check_all(zip(ours, mg.compute(*results(x.astype(np.float32))), strict=True), exact=True)
    for step in plan_of(*ours).steps:
        for fused in (field for field in vars(step.work).values() if hasattr(field, "formula")):
            code = fused.formula.instructions
            for name, args, dtype in (line for line in code if line.name != OPERAND):
                if any(code[arg].dtype in HALVES for arg in args):
                    assert (name, dtype) == ("cast", FLOAT32)
    assert np.result_type(x, x) == half and np.result_type(x, 1.0) == np.float32
    same(x.mean(dtype=half), x.mean().compute().astype(half))


@each_half
def test_passes_are_shared_as_for_float32(cpu, half):
    x, w = cpu.asarray(halves(half), dtype=half, parts=2), np.ones(9, np.float32)
    assert passes_of(x.T @ mg.sigmoid(x @ w)) == passes_of(x.T.sum(axis=1), x.max(axis=0)) == 1
    assert all(step.work.symmetric for step in steps_of(mg.gram(x), kind=work.Multiply))


@each_half
def test_text_and_assertions(cpu, half):
    a = halves(half, (2000, 3))
    x = cpu.asarray(a, dtype=half)
    assert str(x) == str(a) and f"dtype={half}" in repr(x) and x[1, 1].item() == float(a[1, 1])
    assert mg.validate(x).ok
    mg.testing.assert_allclose(x, sample((2000, 3)), atol=1e-7)
    with pytest.raises(AssertionError, match="Mismatched"):
        mg.testing.assert_allclose(x, 1.02 * sample((2000, 3)))
    with pytest.raises(TypeError, match=f"returned {half} for float64.*dtype=.*{half}"):
        cpu.ones(2).map_blocks(lambda block: block.astype(half)).compute()
    with pytest.raises(TypeError, match="float8_e5m2 is not supported"):
        cpu.asarray(np.ones(2, ml_dtypes.float8_e5m2))


@each_half
def test_solvers_and_estimators_work_in_float32(cpu, half):
    a = halves(half, (60, 4))
    labels = (a[:, 0].astype(np.float32) + sample((60,)) > 0).astype(half)

    def answers(dtype):
        x, y = (cpu.asarray(v, dtype=dtype, parts=2) for v in (a, labels))
        model = LogisticRegression().fit(x, y)
        return mg.compute(
            *(*mg.linalg.qr(x), mg.linalg.svd(x)[1], mg.linalg.lstsq(x, y).x),
            mg.linalg.cg(cpu.eye(60, dtype=dtype), y).x,
            *(model.coef_, model.predict(x), np.float64(model.score(x, y))),
            Ridge().fit(x, y, sample_weight=y).predict(x),
            *(PCA(2).fit_transform(x), StandardScaler().fit_transform(x)),
        )

    for found, expected in zip(answers(half), answers(np.float32), strict=True):
        check(found, expected)


def test_a_solver_loads_a_file_in_its_half_type(cpu, tmp_path):
    np.save(tmp_path / "a.npy", a := halves(FLOAT16))
    x = load_if_fits(real(cpu.read(tmp_path / "a.npy", dtype="float16")))
    assert not x.reads_files and x._node.op.args[0].dtype == FLOAT16
    check(x, a.astype(np.float32), exact=True)


@each_half
def test_blocks_travel_by_either_route(cluster, monkeypatch, half):
    a = halves(half, (1200, 500))
    x = cluster.asarray(a, dtype=half, parts=4)
    same(x.repartition("cols", 2, "F").persist(), a)
    monkeypatch.setattr(cluster._runtime, "_stages", lambda plan: "the test wants a graph")
    same(x.repartition("cols", 3).persist(), a)


@each_half
def test_to_and_from_dask(ctx, half):
    a = halves(half)
    chunked = ctx.asarray(a, dtype=half, parts=2).to_dask()
    with dask.config.set(scheduler=ctx.client or "sync"):
        assert chunked.dtype == chunked.blocks[1].compute().dtype == half
        same(ctx.asarray(chunked, dtype=half), a)
        same(ctx.asarray(chunked), a.astype(np.float32))


@each_half
def test_blocks_in_host_memory(ctx, half):
    a = halves(half)
    x = ctx.asarray(a, dtype=half, parts=2).persist(where="host")
    all_same([(x, a), (x.persist(where="gpu"), a)])


def test_a_backup_brings_bfloat16_back(device):
    with mg.Context.local(2, device=device, backup=True, **POOL) as ctx:
        x = ctx.asarray(a := halves(BFLOAT16), dtype="bfloat16", parts=2)
        assert eventually(lambda: is_safe(ctx))
        kill(ctx, min(ctx.client.nthreads()))
        same(x, a)


@gpu
def test_a_spilled_block_keeps_bfloat16():
    import cupy

    name_bfloat16(cupy.ndarray)
    block = cupy.asarray(a := halves(BFLOAT16), order="F")
    for family in ("cuda", "dask"):
        same(deserialize(*serialize(block, serializers=[family], on_error="raise")).get(), a)


@gpu
@each_half
def test_to_and_from_cupy(context_for, half):
    ctx, a = context_for("cuda"), halves(half)
    theirs = ctx.asarray(a, dtype=half, parts=2).to_cupy()
    same(theirs.get(), a)
    same(ctx.asarray(theirs), a.astype(np.float32))
    same(ctx.asarray(theirs[::2], dtype=half, copy=False), a[::2])
    same(context_for("cpu").asarray(a, dtype=half).to_cupy().get(), a)


class Foreign:
    """Another library's array, which has DLPack and nothing else."""

    def __init__(self, values, versioned):
        self.values, self.versioned = values, versioned

    def __dlpack__(self, **options):
        return dlpack.capsule(self.values, options if self.versioned else {})

    def __dlpack_device__(self):
        return 1, 0


@each_half
@pytest.mark.parametrize("versioned", [False, True])
def test_dlpack_on_the_host(cpu, half, versioned):
    a = halves(half)[::2].T
    same(cpu.asarray(Foreign(a, versioned)), a.astype(np.float32))
    borrowed = cpu.asarray(Foreign(a, versioned), dtype=half, copy=False)
    a[0, 0] = 7
    same(borrowed, a)
    exported = dlpack.to_numpy(borrowed)
    del borrowed
    gc.collect()
    same(exported, a)
    with pytest.raises(ValueError, match=f"unless you pass dtype='{half}'"):
        cpu.asarray(Foreign(a, versioned), copy=False)


@each_half
def test_pytorch(ctx, half):
    torch = pytest.importorskip("torch")
    a, kind = halves(half), getattr(torch, half.name)
    tensor = torch.from_numpy(a.astype(np.float32)).to(ctx.device, kind)
    same(ctx.asarray(tensor), a.astype(np.float32))
    same(ctx.asarray(tensor.cpu(), dtype=half), a)
    x = ctx.asarray(tensor, dtype=half, copy=ctx.client is not None)
    back = torch.from_dlpack(x)
    assert back.dtype == kind and torch.equal(back, tensor)


@each_half
@pytest.mark.parametrize("suffix", ["npy", "h5", "zarr", "parquet", "csv"])
def test_files_round_trip(embedded, tmp_path, half, suffix):
    a = halves(half)
    a[0, :4] = np.nan, np.inf, ml_dtypes.finfo(half).max, ml_dtypes.finfo(half).smallest_subnormal
    mg.write(embedded.asarray(a, dtype=half, parts=2), path := tmp_path / f"a.{suffix}")
    x = embedded.read(path, dtype=half, parts=2)
    assert all(step.work.dtype == half for step in steps_of(x, kind=work.Load))
    same(x, a)
    same(x[::-3], a[::-3])
    same(embedded.read(path), a.astype(np.float64 if suffix == "csv" else np.float32))


def test_binary_files_hold_float16_itself(cpu, tmp_path):
    import h5py

    x = cpu.asarray(a := halves(FLOAT16), dtype="float16")
    for suffix in ("npy", "h5", "parquet"):
        mg.write(x, tmp_path / f"a.{suffix}")
    same(np.load(tmp_path / "a.npy"), a)
    with h5py.File(tmp_path / "a.h5") as file:
        same(file["data"][:], a)
    assert set(pq.read_schema(tmp_path / "a.parquet").types) == {pa.float16()}


def test_parquet_embeddings_and_nulls(cpu, tmp_path):
    a = halves(FLOAT16, (3, 2))
    cells = pa.FixedSizeListArray.from_arrays(a.ravel(), 2)
    holed = pa.array(a[:, 0], mask=np.array([False, True, False]))
    pq.write_table(pa.table({"cells": cells, "holed": holed}), tmp_path / "a.parquet")
    expected = np.column_stack([a, a[:, 0]])
    expected[1, 2] = np.nan
    same(cpu.read(tmp_path / "a.parquet", dtype="float16"), expected)


def test_numpys_files_of_bfloat16_need_the_type_named(cpu, tmp_path):
    a = halves(BFLOAT16)
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", a)
    np.savez_compressed(tmp_path / "a.npz", a)
    for name, expected in (("0.npy", a), ("a.npz", a), ("*.npy", np.vstack([a, a]))):
        same(cpu.read(tmp_path / name, dtype="bfloat16"), expected)
        with pytest.raises(mg.InvalidDataError, match="give dtype='bfloat16'"):
            cpu.read(tmp_path / name, dtype="float16")


@each_half
def test_commands(tmp_path, capsys, half):
    def run(*words):
        assert main([*map(str, words), "--dtype", half.name, "--device", "cpu", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    a = sample((40, 3), np.float32)
    wide = a.astype(half).astype(np.float32)
    np.save(given := tmp_path / "a.npy", a)
    np.save(labels := tmp_path / "y.npy", 4096 + (a[:, 0] > 0))
    written = run("convert", given, out := tmp_path / "out.npy")["dtype"]
    assert np.load(out).dtype == written == ("float16" if half == FLOAT16 else "float32")
    run("gemm", given, given, out, "--trans-a", "--overwrite")
    check(np.load(out), wide.T @ wide, scale=40)
    summary = run("summarize", given)
    assert summary["dtype"] == half.name
    np.testing.assert_allclose(summary["gram_corner"], wide.T @ wide, atol=1e-4)
    assert run("fit", "logistic", given, "--target", labels)["classes"] == [4096, 4097]


@pytest.mark.parametrize("architecture", ["75", "90"])
@pytest.mark.parametrize("template", ["map", "map_tiled", "flag", "scatter", "select_one_pass"])
@each_half
def test_kernels_compile(half, template, architecture):
    accesses = (
        *(Access("Memory", dtype, "FLAT", aligned=True) for dtype in TYPES),
        Access("Memory", half, "STRIDED", crossed=template == "map_tiled"),
        Access("Uniform", half),
    )
    code = [Instruction(OPERAND, (k,), access.dtype) for k, access in enumerate(accesses)]
    code += [Instruction("cast", (len(TYPES),), dtype) for dtype in TYPES]
    flag, last = len(accesses) + [*TYPES].index(BOOL), len(accesses) - 1
    for k in range(len(TYPES)):  # a chain, so that no conversion is dropped as unused
        code.append(Instruction("cast", (k,), half))
        code.append(Instruction("less", (k, k + len(accesses)), BOOL))
        code.append(Instruction("where", (len(code) - 1, len(code) - 2, last), half))
        last = len(code) - 1
    outputs = (flag, last) if template in ("flag", "select_one_pass") else (last,)
    definitions = (
        f"typedef Memory<{TYPES[half].c_name}, FLAT, true> Output;",
        "constexpr bool PICK_OUTER = 0, PICK_INNER = 0;",
    )
    kernel = Kernel(template, Formula(tuple(code), outputs), accesses, (), definitions)
    assert compile_kernel(kernel, architecture).startswith(b"\x7fELF")
