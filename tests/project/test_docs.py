import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mgdense as mg
from mgdense.arrays.numpy_api.functions import EAGER_FUNCTIONS, LAZY_FUNCTIONS
from scripts.bench import chart
from tests.conftest import setups

ROOT = Path(__file__).parents[2]
EXAMPLES = (ROOT / "docs/examples/README.md").read_text()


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
    # A default pool would take the whole GPU from the tests that run beside this one.
    (tmp_path / "example.py").write_text(
        example.replace("local()", 'local(2, rmm_pool_size="256MiB", protocol="tcp")')
    )
    printed = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["1 NaN, 0 +inf, 0 -inf; the first at (3, 1)", "0"]


def test_the_loop_in_the_manual_prints_what_it_says(capsys):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/loops.md").read_text(), re.DOTALL)[0]
    exec(example.replace("Context()", 'Context(device="cpu")'), {})
    assert example.endswith(f"# {capsys.readouterr().out}")


SESSIONS = dict(re.findall(r"\$ python (\S+)\n(.*?)```", EXAMPLES, re.DOTALL))


@pytest.mark.parametrize("script", sorted(map(str, (ROOT / "docs/examples").glob("*.py"))))
@pytest.mark.parametrize("place", setups("cpu", "cpu-cluster", "cuda", "cuda-cluster"))
def test_an_example_prints_what_its_page_says(script, place, context_for, tmp_path, capsys):
    names = runpy.run_path(script)
    rows = int(re.search(r'"--rows", type=int, default=(\w+)', Path(script).read_text())[1])
    folder = [tmp_path] * ("folder" in inspect.signature(names["main"]).parameters)
    names["main"](context_for(place), *folder, rows)
    assert capsys.readouterr().out == SESSIONS[str(Path(script).relative_to(ROOT))]


def test_the_page_shows_a_real_plan(cpu):
    step = runpy.run_path(ROOT / "docs/examples/robust_regression.py")["loss_and_gradient"]
    x, ones = cpu.ones((200_000, 20), parts=2).persist(), np.ones(20)
    plan = mg.explain(*step((x - ones) / ones, x[:, 0].persist(), ones))
    assert re.search(r"```text\n(.*?)```", EXAMPLES, re.DOTALL)[1].strip() in plan


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles)}

    for page in [ROOT / "README.md", *ROOT.glob("d*/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_the_chart_has_each_compared_table(tmp_path):
    found = chart.speedups((page := ROOT / "docs/performance.md").read_text())
    first, *_ = next(iter(found.values()))
    assert first == ("vdot(X, Y)", pytest.approx(1, abs=0.2)) and len(found) >= 5
    chart.draw(page, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_tutorial_runs_and_prints_what_it_says(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.splitlines() == re.findall(r"print.*  # (.*)", code)
    (command,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    subprocess.check_call([sys.executable, "-m", *command.split()], cwd=tmp_path)
    assert np.load(tmp_path / "model/coef.npy").shape == (1, 30)


def test_the_internals_name_files_that_exist():
    folders = (ROOT / name for name in ("mgdense", "scripts", "tests"))
    paths = [f"{x}{'/' * x.is_dir()}" for folder in folders for x in folder.rglob("*")]
    named = re.findall(r"`([\w/]+(?:\.py|\.cuh?|/))`", (ROOT / "docs/internals.md").read_text())
    assert [x for x in named if not any(path.endswith(f"/{x}") for path in paths)] == []
