"""A product has its context's precision, unless it names one."""

import numpy as np
import pytest

import mgdense as mg
from mgdense.cli.arguments import parser
from mgdense.cli.cluster import open_context
from mgdense.ops.algebra import products

VALUES = np.arange(9, dtype=np.float32).reshape(3, 3)


def in_place(x):
    x @= x


FORMS = {
    "@": lambda x: x @ x,
    "reflected": lambda x: VALUES.tolist() @ x,
    "vector": lambda x: x @ VALUES[0],
    "@=": in_place,
    "matmul": lambda x: np.matmul(VALUES, x),
    "matmul into an Array": lambda x: np.matmul(VALUES, VALUES, out=x),
    "matmul into NumPy": lambda x: np.matmul(x, x, out=VALUES.copy()),
    "np.dot": lambda x: np.dot(x, x),
    "dot": lambda x: x.dot(x),
    "gemv": lambda x: mg.gemv(x, x[0]),
    "assign_gemv": lambda x: x[0].copy().assign_gemv(x, x[1]),
    "gemm": lambda x, **asked: mg.gemm(x, x, **asked),
    "gram": lambda x, **asked: mg.gram(x, **asked),
    "assign_gemm": lambda x, **asked: x.assign_gemm(x, x, **asked),
}


@pytest.fixture
def built(monkeypatch):
    """The precision of each product that is built."""
    seen, make = [], products.Product.of
    monkeypatch.setattr(products.Product, "of", lambda *args: seen.append(args[-1]) or make(*args))
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_a_product_has_its_contexts_precision(built, form):
    for options in ({}, {"precision": "highest"}, {"precision": "tf32"}):
        with mg.Context(device="cpu", **options) as ctx:
            FORMS[form](ctx.asarray(VALUES))
    assert built == ["auto", "highest", "tf32"]


@pytest.mark.parametrize("form", ["gemm", "gram", "assign_gemm"])
def test_a_call_overrides_its_context(built, form):
    with mg.Context(device="cpu", precision="tf32") as ctx:
        for asked in ("auto", "highest", None):
            FORMS[form](ctx.asarray(VALUES), precision=asked)
        with pytest.raises(ValueError, match="'auto', 'highest' or 'tf32', got 'high'"):
            FORMS[form](ctx.asarray(VALUES), precision="high")
    assert built == ["auto", "highest", "tf32"]


def test_every_form_of_context_takes_it():
    with mg.Context.local(1, device="cpu", precision="highest") as local:
        assert local.precision == mg.Context.of(local.ones(2)).precision == "highest"
        with mg.Context(local.client, precision="tf32") as borrowed:
            assert (borrowed.precision, local.precision) == ("tf32", "highest")
        with mg.Context.connect(local.client.scheduler.address, precision="tf32") as connected:
            assert connected.precision == "tf32"


@pytest.mark.parametrize("bad", ["fp16", None, np.array(["auto", "tf32"])])
@pytest.mark.parametrize("form", [mg.Context, mg.Context.local, mg.Context.connect])
def test_a_bad_one_is_refused_before_anything_starts(form, bad):
    with pytest.raises(ValueError, match="precision must be 'auto', 'highest' or 'tf32', got"):
        form(device="cpu", precision=bad)


@pytest.mark.parametrize("flags", [(), ("--precision", "auto"), ("--precision", "highest")])
def test_the_command_line_passes_it_on(flags):
    args = parser().parse_args(["gemm", "a.npy", "b.npy", "c.npy", "--device", "cpu", *flags])
    with open_context(args) as ctx:
        assert ctx.precision == (flags[1] if flags else "auto")


def test_the_default_multiplies_small_integers_exactly(ctx):
    x = ctx.asarray(VALUES)
    assert ctx.precision == "auto"
    np.testing.assert_array_equal((x @ x).compute(), VALUES @ VALUES)
