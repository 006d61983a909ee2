"""What the release offered still exists, and what it stored still opens whole."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.release import interface
from tests.release.record import answers, read_back
from tests.release.samples import ARRAYS, NAMES, X

STORED = Path(__file__).parent / "release" / "format-1"


def recorded(name):
    return json.loads((STORED / f"{name}.json").read_text())


def accepts_the_same_calls(old, new):
    def positional(parameters):
        return [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]

    was, now = ({name: rest for name, *rest in parameters} for parameters in (old, new))
    for name, (kind, default) in was.items():
        if kind.startswith("VAR"):
            if kind not in [own for own, _ in now.values()]:
                return False
        elif (
            name not in now
            or default not in (None, now[name][1])
            or now[name][0] not in (kind, "POSITIONAL_OR_KEYWORD")
        ):
            return False
    added = [now[name] for name in now.keys() - was.keys()]
    is_optional = all(default is not None or kind.startswith("VAR") for kind, default in added)
    return is_optional and positional(new)[: len(positional(old))] == positional(old)


def test_every_released_name_takes_the_calls_that_it_took():
    released, today = recorded("names"), interface.names()
    for name in ("gemm", "gram", "Array.assign_gemm"):  # these now default to the context's
        released[f"mgdense.{name}"][-1] = ["precision", "KEYWORD_ONLY", "None"]
    assert released.keys() <= today.keys()
    for name, old in released.items():
        if old and isinstance(old[0], str):
            assert set(old) <= set(today[name]), f"{name} lost a base class"
        elif old is not None:
            assert accepts_the_same_calls(old, today[name]), name


def test_every_released_flag_takes_the_values_that_it_took():
    released, today = recorded("flags"), interface.flags()
    released["gemm --precision"]["default"] = "'auto'"  # the one default that has changed
    assert released.keys() <= today.keys()
    for flag, old in released.items():
        new = today[flag]
        assert (new["takes_value"], new["default"]) == (old["takes_value"], old["default"]), flag
        assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), flag
    commands = {flag.split()[0] for flag in released}
    required = {flag for flag in today if today[flag]["required"] and flag.split()[0] in commands}
    assert required <= {flag for flag in released if released[flag]["required"]}


@pytest.mark.parametrize("name", recorded("files"))
def test_a_stored_file_opens_with_its_values_and_names(embedded, name):
    path, expected = STORED / "files" / name, recorded("files")[name]
    assert read_back(embedded, path) == expected
    values = ARRAYS[path.stem][0].reshape(expected["shape"])
    np.testing.assert_array_equal(embedded.read(path).compute().astype(values.dtype), values)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", recorded("models"))
def test_a_stored_model_gives_the_answers_that_it_gave(embedded, name):
    model = pickle.loads((STORED / "models" / name).read_bytes())
    today = answers(model, embedded.asarray(X, parts=3).with_columns(NAMES))
    for what, expected in recorded("models")[name].items():
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(today[what], expected, rtol=1e-10, atol=1e-12, err_msg=what)
        else:
            assert today[what] == expected, what
    assert model.get_params()
