"""Everything public has a docstring, and every function has an example that runs."""

import doctest
import inspect

import numpy as np
import pytest

import mgdense as mg
from mgdense.runtime.probes import Machine

AS_IN_NUMPY = "As `np."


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


def public_classes():
    found = [getattr(m, name) for m in (mg, mg.linalg, mg.estimators) for name in m.__all__]
    return [*filter(inspect.isclass, found), Machine]


@pytest.mark.parametrize("kind", public_classes())
def test_a_class_and_its_methods_and_properties_have_docstrings(kind):
    # A dataclass or named tuple with none gets its signature.
    assert kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(")
    members = inspect.getmembers(kind, lambda x: inspect.isroutine(x) or isinstance(x, property))
    # Not `inspect.getdoc`, which would take scikit-learn's text for a method that we override.
    assert [name for name, found in members if name[0] != "_" and not found.__doc__] == []


@pytest.mark.parametrize("name", mg.estimators.__all__)
def test_an_estimator_explains_its_device(name):
    assert "`device`" in getattr(mg.estimators, name).__doc__
