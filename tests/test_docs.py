import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import mgdense as mg
from mgdense.ops.numpy_api import EAGER_FUNCTIONS, LAZY_FUNCTIONS
from tests.helpers import sample

ROOT = Path(__file__).parent.parent


def test_the_reference_lists_every_public_name():
    code = " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/reference.md").read_text()))
    members = [name for kind in (mg.Array, mg.Context) for name in dir(kind) if name[0] != "_"]
    functions = [f.__name__.removeprefix("nan") for f in {**LAZY_FUNCTIONS, **EAGER_FUNCTIONS}]
    names = {*mg.__all__, *mg.linalg.__all__, *mg.estimators.__all__, *members, *functions} - {
        "_to_num"
    }
    assert names - set(re.findall(r"\w+", code)) == set()


def test_the_readmes_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    a = sample((50, 4))
    a[3, 1] = np.nan
    np.save(tmp_path / "X.npy", a)
    np.save(tmp_path / "y.npy", a[:, 0] > 0)
    # A default pool would take the whole GPU from the tests that run beside this one.
    (tmp_path / "example.py").write_text(
        example.replace("local()", 'local(2, rmm_pool_size="256MiB", protocol="tcp")')
    )
    printed = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    assert "1 NaN, 0 +inf, 0 -inf; the first at (3, 1)" in printed


def test_the_tutorial_runs_and_prints_what_it_says(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.splitlines() == re.findall(r"print.*  # (.*)", code)
    (command,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    subprocess.check_call([sys.executable, "-m", *command.split()], cwd=tmp_path)
    assert np.load(tmp_path / "model/coef.npy").shape == (1, 30)
