import json
import pickle
from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_digits

import mgdense as mg
from mgdense.cli.main import main


@pytest.fixture
def digits(tmp_path):
    a = load_digits().data.copy()
    a[5, 7], a[5, 9], a[900, 0], a[1796, 63] = np.nan, np.nan, np.inf, -np.inf
    np.save(tmp_path / "digits.npy", a)
    return tmp_path / "digits.npy"


def run(capsys, *args):
    status = main([str(arg) for arg in args])
    return status, *capsys.readouterr()


@pytest.mark.parametrize("workers", [(), ("--workers", 3)], ids=["embedded", "three-workers"])
def test_summarize_agrees_with_numpy(capsys, digits, device, workers, tmp_path, monkeypatch):
    # A default pool would take the whole GPU from the tests that run beside this one.
    monkeypatch.setattr(
        mg.Context, "local", partial(mg.Context.local, rmm_pool_size="256MiB", protocol="tcp")
    )
    out = tmp_path / "out"
    status, text, _ = run(
        capsys, "summarize", digits, "--json", "--device", device, "--out", out, *workers
    )
    found, a = json.loads(text), np.load(digits)
    kept = a[np.isfinite(a).all(axis=1)]
    counts = [found[key] for key in ("shape", "nan", "posinf", "neginf", "rows_kept", "first_bad")]
    assert (status, counts) == (0, [[1797, 64], 2, 1, 1, 1794, [5, 7]])
    expected = {
        "nrm1": np.abs(kept).sum(),
        "nrm2": np.linalg.norm(kept),
        "nrm_max": 16,
        "mean": kept.mean(axis=0),
        "std": kept.std(axis=0),
        "gram_trace": np.trace(kept.T @ kept),
    }
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-12)
    np.testing.assert_array_equal(np.load(out / "gram.npy"), kept.T @ kept)


def test_summarize_on_a_running_cluster(capsys, digits, cluster):
    address = cluster.client.scheduler.address
    status, text, _ = run(
        capsys, "summarize", digits, "--scheduler", address, "--device", cluster.device
    )
    assert status == 0 and "1,794 (3 dropped)" in text and "row 5, column 7" in text


@pytest.mark.parametrize("dtype", [">f4", "f2", "i1", ">u4"])
def test_other_file_types_give_the_same_result(capsys, tmp_path, device, dtype):
    np.save(tmp_path / "x.npy", np.array([[100, 2], [120, 4]], dtype, order="F"))
    found = json.loads(
        run(capsys, "summarize", tmp_path / "x.npy", "--json", "--device", device)[1]
    )
    assert (found["mean"], found["std"], found["gram_trace"]) == ([110, 3], [10, 1], 24420)


def test_json_stays_valid_when_no_row_is_left(capsys, tmp_path):
    np.save(tmp_path / "x.npy", np.full(3, np.nan))
    found = json.loads(run(capsys, "summarize", tmp_path / "x.npy", "--json", "--device", "cpu")[1])
    assert (found["rows_kept"], found["nrm2"], found["mean"]) == (0, 0, [None])


def truncated(length):
    def save(path):
        np.save(path, np.ones((50, 4)))
        path.write_bytes(path.read_bytes()[:length])

    return save


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "holds no file"),
        (truncated(-8), "truncated"),
        (truncated(40), "truncated"),
        (truncated(0), "empty"),
        (lambda path: np.save(path, np.array([{}])), "pickled"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "pickle"),
        (lambda path: np.save(path, np.ones(3, complex)), "complex"),
        (lambda path: np.save(path, np.ones((2, 2, 2))), "3-D"),
        (lambda path: np.save(path, 1.0), "single number"),
        (lambda path: path.write_text("1,2\n3,4\n"), "not a .npy file"),
    ],
)
def test_bad_input_gets_one_line(capsys, tmp_path, make, cause):
    make(path := tmp_path / "x.npy")
    status, text, error = run(capsys, "summarize", path)
    assert (status, text, error.count("\n")) == (2, "", 1)
    assert cause in error.replace(str(path), "")


def test_a_bad_scheduler_argument_gets_one_line(capsys, digits):
    for option, cause in [
        (("--scheduler", "foo://x"), "address"),
        (("--scheduler-file", digits), "file"),
    ]:
        status, _, error = run(capsys, "info", *option)
        assert (status, error.count("\n")) == (2, 1) and cause in error


def test_gemm(capsys, tmp_path, device):
    a, b, out = (tmp_path / name for name in ("a.npy", "b.npy", "out.npy"))
    left, right = np.arange(6).reshape(3, 2), np.arange(12, dtype=np.float32).reshape(4, 3)
    np.save(a, left)
    np.save(b, right)
    status, _, error = run(capsys, "gemm", a, b, out)
    assert (status, error.count("\n"), out.exists()) == (2, 1, False) and "k is 2" in error
    args = ("gemm", a, b, out, "--trans-a", "--trans-b", "--alpha", -0.5, "--device", device)
    assert run(capsys, *args, "--precision", "tf32")[0] == 0
    np.testing.assert_array_equal(np.load(out), -0.5 * left.T @ right.T)
    assert run(capsys, *args)[0] == 2


def test_results_are_not_overwritten_unasked(capsys, digits, tmp_path):
    args = ("summarize", digits, "--device", "cpu", "--out", tmp_path / "out")
    statuses = [run(capsys, *args, *extra)[0] for extra in ((), (), ("--overwrite",))]
    assert statuses == [0, 2, 0]


def test_demo_times_each_step(capsys, device):
    status, text, _ = run(
        capsys, "demo", "--rows", 5000, "--cols", 16, "--device", device, "--json"
    )
    found = json.loads(text)
    assert status == 0 and 0 < 5000 - found["rows_kept"] <= found["nan"]
    assert {"validate", "drop bad rows", "Gram matrix"} <= set(found["seconds"])


def test_info(capsys, device):
    assert json.loads(run(capsys, "info", "--json", "--device", device)[1])["device"] == device
    assert np.__version__ in run(capsys, "info", "--device", device)[1]
