"""Every public function has an example, and it runs."""

import doctest
import inspect

import numpy as np
import pytest

import mgdense as mg

AS_IN_NUMPY = ("As `np.", "As NumPy's")


def public():
    for module in (mg, mg.linalg, mg.estimators):
        for name in module.__all__:
            found = getattr(module, name)
            if inspect.isfunction(found) or module is mg.estimators:
                yield name, found
    yield "assert_allclose", mg.testing.assert_allclose
    for kind in (mg.Array, mg.Context):
        for name, found in inspect.getmembers(kind, inspect.isroutine):
            if name[0] != "_" and not (found.__doc__ or "").startswith(AS_IN_NUMPY):
                yield f"{kind.__name__}.{name}", found


@pytest.mark.parametrize(("name", "function"), [pytest.param(*x, id=x[0]) for x in public()])
def test_the_example_runs(name, function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mg.Context(device="cpu") as ctx:
        names = {"mg": mg, "np": np, "ctx": ctx}
        test = doctest.DocTestParser().get_doctest(
            inspect.getdoc(function) or "", names, name, "", 0
        )
        assert test.examples, "it has no example"
        assert not doctest.DocTestRunner().run(test).failed
