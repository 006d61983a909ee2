"""The table of operations, and `scripts/benchmark survey`, which times it."""

import ast
import json
import shutil
import time
from contextlib import closing

import numpy as np
import pytest

import mgdense as mg
from mgdense import estimators
from mgdense.arrays.numpy_api import functions as numpy_api
from mgdense.cli.selftest.operations import OPERATIONS, TIMED
from mgdense.expr.elementwise import UFUNC_NAMES
from mgdense.linalg.numpy_api import FUNCTIONS as SOLVERS
from scripts.bench.survey import command, measuring, peers, report, sizes
from scripts.bench.survey.bench import Bench, PeerBench
from scripts.bench.survey.case import Case
from scripts.bench.survey.measuring import Line
from scripts.bench.survey.process import ROOT, Failure, Process, Setup

_OPERATORS = "add and divmod floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_NO_ROW = {
    "It is a class or a constant": (
        "mg.Array mg.Context mg.Keys mg.ValidityReport mg.testing mg.__version__ linalg.CgResult "
        "linalg.LstsqResult mg.MgdenseError mg.ShapeError mg.InvalidDataError mg.ContextError "
        "mg.OutOfMemoryError mg.DeviceError mg.DataLostError mg.Schema"
    ),
    "It reads no values": (
        "Array.shape Array.ndim Array.size Array.dtype Array.nbytes Array.partition Array.parts "
        "Array.order Array.columns Array.reads_files Array.chunks Array.explain Array.__len__ "
        "Array.__repr__ Array.with_columns Array.__dlpack_device__ mg.explain Keys.columns "
        "Keys.with_columns Keys.__len__ Keys.__repr__ np.shape np.ndim np.size np.result_type "
        "np.may_share_memory np.shares_memory PCA.get_covariance PCA.get_precision "
        "Keys.types Keys.as_index mg.output_format"
    ),
    "It gives the array itself, or zeros": "Array.real Array.imag",
    "It only refuses": "Keys.__array__ Keys.__iter__",
    "It starts, ends or describes a context": (
        "Context.local Context.connect Context.of Context.close Context.device Context.client "
        "Context.precision Context.progress Context.can_hold Context.workers Context.probe "
        "Context.__repr__ mg.gpus"
    ),
    "It is for Dask's own use": "Array.dask",
    "It calls a ufunc, which has a row": " ".join(
        [f"Array.__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")]
        + [f"Array.__{name}__" for name in ("abs", "neg", "pos", "invert")]
    ),
    "It only undoes add_indicator": "SimpleImputer.inverse_transform",
}
_PROTOCOLS = ("__array_", "__dask_", "__enter", "__exit", "__pandas", "__annot", "__weakref")
_OF_SCIKIT_LEARN = ("set_", "get_params", "get_metadata_routing", "get_feature_names_out")


def members(kind):
    plain = {*dir(type("Plain", (), {})), "__slotnames__"} - {"__str__", "__repr__"}
    return {
        f"{kind.__name__}.{name}"
        for name in dir(kind)
        if (name.endswith("_") and name[0] == "_") or name[0] != "_"
        if name not in plain and getattr(kind, name) is not getattr(object, name, None)
        if not name.startswith(_PROTOCOLS)
    }


def public_names():
    modules = {"mg": mg, "linalg": mg.linalg, "testing": mg.testing}
    functions = [*numpy_api.LAZY_FUNCTIONS, *numpy_api.EAGER_FUNCTIONS, *SOLVERS]
    return {
        *(f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__),
        *(name for kind in (mg.Array, mg.Context, mg.Keys) for name in members(kind)),
        *(f"{f.__module__.replace('numpy', 'np')}.{f.__name__}" for f in functions),
        *(f"np.{name}" for name in (*UFUNC_NAMES, "matmul", "divmod", "modf", "frexp")),
        *(
            f"{kind}.{name}"
            for kind in estimators.__all__
            for name in dir(getattr(estimators, kind))
            if callable(getattr(getattr(estimators, kind), name))
            and not name.startswith(("_", *_OF_SCIKIT_LEARN))
        ),
    }


def test_every_public_name_has_a_row_or_a_reason_for_none():
    covered = {name for row in TIMED.values() for name in row.covers.split()}
    public = public_names()
    assert public - covered - set(" ".join(_NO_ROW.values()).split()) == set()
    assert covered - public == set()


def test_every_timed_row_has_its_own_name_and_a_peer():
    names = [row.name for rows in OPERATIONS.values() for row in rows if row.covers]
    assert sorted(names) == sorted(peers.PEERS)
    assert all(row.covers or row.in_selftest for rows in OPERATIONS.values() for row in rows)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", sizes.DTYPES)
def test_every_timed_row_agrees_with_its_reference(cpu, tmp_path, dtype):
    ours, peer = Bench(cpu, tmp_path), PeerBench(cpu, tmp_path)
    cases = [Case(name, sizes.SMALL, dtype) for name in TIMED]
    found = {
        x.row: measuring.against_reference(x, ours.sample(x), peer.reference(x)) for x in cases
    }
    assert {name: problem for name, problem in found.items() if problem} == {}


@pytest.mark.filterwarnings("ignore")
def test_every_peer_does_the_same_work(cpu, tmp_path):
    pytest.importorskip("torch")
    ours, peer = Bench(cpu, tmp_path), PeerBench(cpu, tmp_path)
    cases = [Case(name, sizes.SMALL, "float64") for name in TIMED]
    found = {x.row: measuring.against_peer(x, ours.sample(x), peer.sample(x)) for x in cases}
    assert {name: problem for name, problem in found.items() if problem} == {}


@pytest.mark.parametrize("check", [measuring.against_reference, measuring.against_peer])
def test_a_wrong_result_is_found(check):
    case, right = Case("mg.gemv", sizes.SMALL), [((3,), np.ones(3))]
    assert check(case, right, right) is None
    assert "values" in check(case, [((3,), np.array([1, 1, 1.1]))], right)
    assert "shape" in check(case, [((2,), np.ones(2))], right)


@pytest.mark.parametrize("sweep", sizes.SWEEPS, ids=lambda sweep: sweep.what)
def test_each_sweep_has_a_limit_in_the_source_and_two_sides(sweep):
    if ".cuda." in str(sweep.limit):  # these modules need CuPy, so the name is only looked for
        *module, name = sweep.limit.split(".")
        tree = ast.parse(ROOT.joinpath("mgdense", *module).with_suffix(".py").read_text())
        assert name in {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}
        sweep = sweep._replace(limit=1 << 30)
    below, above = sweep.sides()
    assert below != above and below.row == above.row and below.row in TIMED


def test_the_worst_lines_and_the_cliffs_come_first(capsys):
    below, above, missed = (Case("gram", (rows, 2)) for rows in (8, 9, 10))
    lines = [
        Line(Case("vdot", (8, 2)), {"peer": 1, "embedded": 2, "embedded before": 1}),
        Line(Case("vdot", (9, 2)), {"peer": 1, "embedded": 1.5}),
        Line(Case("tf32", (8, 2)), {"peer": 1, "embedded": 3}),
        Line(below, {"peer": 1, "embedded": 1}),
        Line(above, {"peer": 1, "embedded": 7}),
    ]
    report.show(lines, {"A limit": (below, above)}, [missed])
    slower, worst, cliffs, left_out, _ = capsys.readouterr().out.split("### ")[1:]
    assert "| vdot (8 x 2 float32) | embedded | 1.000 | 2.000 | 2.00 |" in slower
    assert worst.index("tf32") < worst.index("vdot (8") and "vdot (9" not in worst
    assert "| A limit | embedded | 1.000 | 7.000 | 7.00 | 1.00 | CLIFF |" in cliffs
    assert str(missed) in left_out


def test_a_slower_line_is_timed_again_in_new_processes(tmp_path):
    case = Case("Ridge.fit", sizes.SMALL)
    slower = Line(case, {"embedded": 2, "embedded before": 1})
    same = Line(case._replace(k=9), {"embedded": 1, "embedded before": 1})
    with closing(Process(Setup("cpu", tmp_path, is_peer=True))) as peer:
        again, kept = measuring.confirmed({"peer": peer}, [slower, same], time.monotonic() + 120)
    assert kept is same and (again.case, set(again.ms)) == (case, {"peer"})


def test_a_failure_or_a_crash_costs_one_case(tmp_path):
    good, deadline = Case("mg.nrm_max", sizes.SMALL), time.monotonic() + 120
    with closing(Process(Setup("cpu", tmp_path))) as process:
        with pytest.raises(Failure, match="out of range"):
            process.ask(deadline, "sample", Case("Array.take", (9, 2)))
        process.child.kill()
        with pytest.raises(Failure):
            process.ask(deadline, "sample", good)
        assert 2 < process.ask(deadline, "sample", good)[0][1] < 9


def test_what_the_budget_leaves_out_is_listed(capsys):
    assert command.main(["--device", "cpu", "--runtime", "embedded", "--budget", "0", "cbrt"]) == 1
    assert "0 cases ran, with 0 problems; 2 were left out." in capsys.readouterr().out


def test_another_checkout_is_timed_in_turns(tmp_path):
    (other := tmp_path / "other").mkdir()
    shutil.copytree(ROOT / "mgdense", other / "mgdense")
    with (other / "mgdense/__init__.py").open("a") as file:
        file.write("\nArray.to_dask = None\n")
    options = ["--device", "cpu", "--runtime", "embedded", "--compilers", "1"]
    paths = ["--against", str(other), "--save", str(saved := tmp_path / "run.json")]
    command.main([*options, *paths, "to_dask (1000 x 16 float32", "Ridge.fit (1000 x 16 float32"])
    broken, whole = json.loads(saved.read_text())["lines"].values()
    assert set(whole["ms"]) == {"peer", "embedded", "embedded before"} and not whole["problems"]
    assert set(broken["ms"]) == {"peer", "embedded"}
    assert set(broken["problems"]) == {"embedded before"}
