"""What the last release documented still exists, and what any release stored opens whole."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mgdense.cli.main import main
from tests.release import interface
from tests.release.record import MODEL_FOLDERS, answers, cells, described
from tests.release.samples import ARRAYS, GAPPY, KEYS, NAMES, TYPED, X

RELEASE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def each_stored(part):
    """Each file of that part in every format, with what its release made of it."""
    cases = {
        f"{listing.parent.name}-{name}": (listing.with_suffix("") / name, expected)
        for listing in sorted(RELEASE.glob(f"format-*/{part}.json"))
        for name, expected in json.loads(listing.read_text()).items()
    }
    return pytest.mark.parametrize(("path", "expected"), cases.values(), ids=cases)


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


def test_every_documented_name_takes_the_calls_that_it_took():
    released, today = recorded("names"), interface.names()
    for parameter in released["mgdense.estimators.LinearRegression.__init__"]:
        if parameter[0] == "tol":  # it had no effect, and now has none by default
            parameter[2] = "None"
    for name in "__init__", "local", "connect":
        for parameter in released[f"mgdense.Context.{name}"]:
            if parameter[0] == "backup":  # a death now loses less by default
                parameter[2] = "'auto'"
    assert released.keys() <= today.keys()
    for name, old in released.items():
        if old and isinstance(old[0], str):
            assert set(old) <= set(today[name]), f"{name} lost a base class"
        elif old is not None:
            assert accepts_the_same_calls(old, today[name]), name


def test_every_documented_flag_takes_the_values_that_it_took():
    released, today = recorded("flags"), interface.flags()
    assert released.keys() <= today.keys()
    for flag, old in released.items():
        new = today[flag]
        assert new["takes_value"] == old["takes_value"], flag
        assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), flag
    commands = {flag.split()[0] for flag in released}
    required = {flag for flag in today if today[flag]["required"] and flag.split()[0] in commands}
    assert required <= {flag for flag in released if released[flag]["required"]}


@each_stored("files")
def test_a_stored_file_opens_with_its_values_and_names(embedded, path, expected):
    x = embedded.read(path)
    assert described(x) == expected
    values = ARRAYS[path.stem][0].reshape(expected["shape"])
    np.testing.assert_array_equal(x.compute().astype(values.dtype), values)


@each_stored("typed")
def test_half_precision_and_large_values_open_exactly(embedded, path, expected):
    values, dtype = TYPED[path.stem]
    # pandas writes the same bytes for a table whose header is 0,1,2.
    options = {"header": False} if path.name == "counted.csv" else {}
    x = embedded.read(path, dtype=dtype, **options)
    assert described(x) == expected
    np.testing.assert_array_equal(x.compute().astype(values.dtype), values)
    if path.name != "times.csv":  # text is float64 by default, which cannot hold these
        found = embedded.read(path, **options).compute()
        np.testing.assert_array_equal(found.astype(values.dtype), values)


@each_stored("tables")
def test_a_stored_table_opens_with_its_keys(embedded, path, expected):
    np.testing.assert_equal(found := cells(embedded, path, [*expected]), expected)
    assert (found["id"], [*map(int, found["time"])]) == (KEYS["id"], KEYS["time"])
    x = embedded.read(path, exclude=[*KEYS])
    assert x.columns == ("v[0]", "v[1]", *NAMES[2:])
    np.testing.assert_array_equal(x.compute(), GAPPY)


@each_stored("commands")
def test_a_commands_table_opens_whole(cpu, path, expected):
    np.testing.assert_equal(cells(cpu, path, [*expected]), expected)


@each_stored("models")
def test_a_stored_model_gives_the_answers_that_it_gave(embedded, path, expected):
    model = pickle.loads(path.read_bytes())
    today = answers(model, embedded.asarray(X, parts=3).with_columns(NAMES))
    for what, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(today[what], values, rtol=1e-10, atol=1e-12, err_msg=what)
        else:
            assert today[what] == values, what
    assert model.get_params()


@pytest.mark.parametrize("name", MODEL_FOLDERS)
def test_a_stored_model_folder_predicts_what_it_did(device, name, tmp_path):
    stored, out = RELEASE / "format-2" / "commands", tmp_path / "out.csv"
    words = ["predict", stored / name, stored / "gappy.csv", out, "--keep", "id", "--header"]
    assert main([*map(str, words), "--device", device]) == 0
    found, expected = pd.read_csv(out), pd.read_csv(stored / f"{name}-predicted.csv")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-10, atol=1e-12)
