"""Casts to types that are held in wider ones, and comparisons that floats would get wrong."""

import operator

import numpy as np
import pytest

import mgdense as mg
from mgdense.expr import dtypes
from tests.helpers import DTYPES, check, check_all

INTEGERS = ["int8", "int16", "uint8", "uint16", "uint32"]
COMPARISONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


def held(values):
    return np.asarray(values).astype(dtypes.held(values.dtype))


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("source", DTYPES)
def test_astype_gives_numpys_values(ctx, source):
    a = np.array([0, 0.1, 1.9, 127, 128, 255.9, 300, 2049, 40_000, 65_519, 65_520, 2e9]).astype(
        source
    )
    if source is not np.bool_:  # NumPy leaves a negative float as an unsigned type to the processor
        a = np.concatenate([a, -a])
    x = ctx.asarray(a, parts=2)
    whole = a.astype(np.int64)
    pairs = [(x.astype(t), held(whole.astype(t))) for t in INTEGERS]
    check_all([*pairs, (x.astype("float16"), a.astype("float16"))], exact=True)


def test_astype_of_large_values(embedded):
    integers = np.array([2**63 - 1, -(2**63), 2**53 + 257])
    pairs = [(embedded.asarray(integers).astype(t), held(integers.astype(t))) for t in INTEGERS]
    check_all(pairs, exact=True)


def test_astype_takes_numpys_options(cpu):
    x = cpu.asarray(a := np.array([[300.0, 1], [2, 3]]), parts=(2, 0))
    y = x.astype("uint8", order="F", casting="unsafe", subok=False, copy=False)
    check(y, held(a.astype(np.int64).astype(np.uint8)))
    assert (y.order, y.parts) == ("F", (2, 0))
    assert x.astype(float, copy=False) is x and x.astype(float) is not x
    with pytest.raises(TypeError, match=r"'safe'.*int32.*int16"):
        y.astype("int16", casting="safe")
    with pytest.raises(ValueError, match="'Z'"):
        x.astype(float, order="Z")


def test_map_blocks_converts_to_its_dtype(embedded):
    a = np.array([300.0, 1 + 2**-11 + 2**-40])
    x = embedded.asarray(a)
    check(x.map_blocks(abs, dtype="uint8"), np.array([44, 1], np.int32))
    check(x.map_blocks(abs, dtype="float16"), held(a.astype(np.float16)), exact=True)


def test_reductions_in_an_integer_type(embedded):
    a = np.array([[100.9, 3.9], [90.9, 8.9], [70.9, 1.9]])
    x = embedded.asarray(a, parts=2)
    names = ("sum", "prod", "mean", "var")
    check_all(
        [(getattr(x, f)(0, np.int32), getattr(a, f)(0, np.int32)) for f in names]
        + [(x.std(dtype=np.int64), a.std(dtype=np.int64))]
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_compare_exactly(embedded, dtype):
    limits = np.iinfo(dtype)
    a = np.array([limits.min, limits.min + 1, -1, 0, limits.max - 1, limits.max], dtype)
    x, edges = embedded.asarray(a), [0, 2**31 - 1, 2**31, 2**63 - 2, 2**63 - 1, 2**63, 2**64 - 1]
    others = [*edges, 10**400, -(10**400), -(2**31), -(2**63), -(2**63) - 1]
    others += [
        *map(np.uint64, edges),
        np.array(edges, np.uint64)[:, None],
        [2**63],
        np.array(2**63),
    ]
    for compare in COMPARISONS:
        for other in others:
            exact = np.array(other.tolist() if hasattr(other, "tolist") else other, object)
            check(compare(x, other), compare(a.astype(object), exact))
            check(compare(other, x), compare(exact, a.astype(object)))
    assert 2**63 not in x and np.uint64(limits.max) in x
    assert ((x > 0) < 2**64).all() and ((x > 0) < np.uint64(2**63)).all()


def test_huge_integers_elsewhere_are_exact_or_refused(cpu):
    x = cpu.asarray(a := np.array([-(2**63), 2**63 - 1]))
    check(x.clip(-(2**70), 2**63), a)
    for call in (
        lambda: np.minimum(x, 2**63),
        lambda: np.where(x > 0, x, 2**63),
        lambda: x.clip(2**63),
        lambda: x.fill(np.uint64(2**63)),
    ):
        with pytest.raises((OverflowError, mg.InvalidDataError)):
            call()
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        x[np.array([2**64 - 1], np.uint64)]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32", "float16"])
def test_numpys_functions_convert_to_a_narrow_dtype(embedded, dtype):
    a = np.array([[300.0, 0.1], [101.0, 0.0], [7.0, 0.0]])
    x = embedded.asarray(a, parts=2)
    for call in (
        lambda v: np.astype(v, dtype),
        lambda v: np.full_like(v, 300.1, dtype),
        lambda v: np.full_like(v, v[0, 0], dtype),
        lambda v: v.sum(axis=0, dtype=dtype),
        lambda v: np.nansum(v, axis=0, dtype=dtype),
        lambda v: v[:2].mean(axis=0, dtype=dtype),
    ):
        check(call(x), held(call(a)), exact=True)
    assert np.astype(x.with_columns(["a", "b"]), dtype).columns == ("a", "b")


def test_array_equal_compares_integers_exactly(cpu):
    x = cpu.asarray([2**63 - 1, 1])
    for equal_nan in (False, True):
        assert not np.array_equal(x, np.array([2**63, 1], np.uint64), equal_nan)
        assert np.array_equal(np.array([2**63 - 1, 1], np.uint64), x, equal_nan)


def test_a_constructors_narrow_type_converts_the_values(cpu, tmp_path):
    a = np.array([0.1, 200.0])
    check(cpu.asarray(a, dtype="uint8", parts=2), held(a.astype(int).astype("uint8")), exact=True)
    np.save(tmp_path / "a.npy", a)
    for x in (cpu.asarray(a, dtype="float16"), cpu.read(tmp_path / "a.npy", dtype="float16")):
        check(x, held(a.astype("float16")), exact=True)
    check(cpu.full(2, 0.1, dtype="float16"), held(np.full(2, 0.1, "float16")), exact=True)
    drawn = cpu.random(9, seed=0, dtype="float16").compute()
    assert np.array_equal(drawn, drawn.astype("float16"))
