import json
import pickle
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, decomposition, linear_model, preprocessing

from mgdense.cli.main import main


@pytest.fixture
def wine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = datasets.load_wine(return_X_y=True)
    np.save("X.npy", a), np.save("y.npy", b), np.save("Xy.npy", np.insert(a, 2, b, axis=1))
    return a, b


def report(capsys, *args):
    assert main([*args, "--json"]) == 0
    captured = capsys.readouterr()
    assert captured.err == ""
    return json.loads(captured.out)


@pytest.mark.parametrize(
    "source", ["X.npy --target y.npy", "Xy.npy --target 2", "Xy.npy --target -12"]
)
def test_a_logistic_fit(wine, device, capsys, source):
    a, b = wine
    options = f"--standardize -C 0.5 --tol 1e-9 --out model --device {device}"
    found = report(capsys, "fit", "logistic", *source.split(), *options.split())
    z = preprocessing.scale(a)
    theirs = linear_model.LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-10).fit(z, b)
    np.testing.assert_allclose(found["coef"], theirs.coef_, atol=1e-5)
    assert found["converged"] and found["score"] == theirs.score(z, b)
    assert np.load("model/coef.npy").tolist() == found["coef"]
    with open("model/model.pkl", "rb") as file:
        assert np.array_equal(pickle.load(file).predict(a), theirs.predict(z))


@pytest.mark.parametrize(
    "source",
    [
        "Xy.csv --target kind",
        "Xy.parquet --target -1",
        "X.csv --target y.csv --target-options=--header",
        "X.csv --target indexed.csv --target-options='--header --exclude 0'",
    ],
)
def test_a_logistic_fit_to_text_labels(wine, device, capsys, source):
    a = pd.DataFrame(preprocessing.scale(wine[0])).add_prefix("x")
    b = pd.Series(np.array(["red", "None", "rosé"])[wine[1]], name="kind")
    # A class whose only row is dropped must not shift the others' names.
    a.iloc[5, 0], b[5], b[9] = np.nan, "amber", None
    a.to_csv("X.csv", index=False), b.to_csv("y.csv", index=False), b.to_csv("indexed.csv")
    a.join(b).to_csv("Xy.csv", index=False), a.join(b).to_parquet("Xy.parquet")
    call = shlex.split(f"fit logistic {source} --drop-nonfinite --tol 1e-9 --device {device}")
    found = report(capsys, *call, "--out", "model")
    a, b = a.drop([5, 9]), b.drop([5, 9])
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(a, b)
    assert found["classes"] == ["None", "red", "rosé"] and found["rows_dropped"] == 2
    np.testing.assert_allclose(found["coef"], theirs.coef_, atol=1e-5)
    with open("model/model.pkl", "rb") as file:
        assert list(pickle.load(file).predict(a)) == list(theirs.predict(a))
    assert main(call) == 0 and "Class rosé" in capsys.readouterr().out


def test_any_text_can_name_a_class(wine, capsys):
    frame = pd.DataFrame(wine[0]).add_prefix("x").assign(y=np.array(["1", "2+", "NA"])[wine[1]])
    frame.to_csv("t.csv", index=False)
    call = ["fit", "logistic", "t.csv", "--target", "y", "--standardize", "--device", "cpu"]
    assert main(call) == 2 and "--text-labels" in capsys.readouterr().err
    found = report(capsys, *call, "--text-labels")
    assert (found["classes"], found["score"]) == (["1", "2+", "NA"], 1)


def test_workers_say_nothing_of_labels_that_are_no_numbers(wine, capfd):
    frame = pd.DataFrame(wine[0]).add_prefix("x").assign(y=np.array(["a", "b", "c"])[wine[1]])
    frame.to_csv("t.csv", index=False)
    assert main(shlex.split("fit logistic t.csv --target y --workers 1 --device cpu")) == 0
    assert "not a number" not in capfd.readouterr().err


@pytest.mark.parametrize(("model", "alpha"), [("linear", 0), ("ridge --alpha 3", 3)])
def test_a_linear_fit_without_bad_rows(wine, device, capsys, model, alpha):
    a, b = wine
    a[7, 3] = np.nan
    np.save("X.npy", a)
    call = f"fit {model} X.npy --target y.npy --device {device}".split()
    assert main(call) == 2
    assert "row 7, column 3; --drop-nonfinite" in capsys.readouterr().err
    found = report(capsys, *call, "--drop-nonfinite")
    theirs = linear_model.Ridge(alpha).fit(np.delete(a, 7, 0), np.delete(b, 7))
    np.testing.assert_allclose(found["coef"], theirs.coef_, atol=1e-8)
    assert found["rows_dropped"] == 1


def test_column_numbers_are_the_files_whatever_is_left_out(wine, capsys):
    found = report(capsys, "fit", "linear", "X.npy", "--target", "3", "--exclude", "0,-1")
    kept = [1, 2, *range(4, 12)]
    theirs = linear_model.LinearRegression().fit(wine[0][:, kept], wine[0][:, 3])
    assert found["columns"] == list(map(str, kept))
    np.testing.assert_allclose(found["coef"], theirs.coef_)


def test_pca(wine, device, capsys):
    found = report(capsys, "pca", "X.npy", "-k", "3", "--out", "pca", "--device", device)
    theirs = decomposition.PCA(3, svd_solver="full").fit(wine[0])
    np.testing.assert_allclose(np.load("pca/components.npy"), theirs.components_, atol=1e-9)
    np.testing.assert_allclose(found["explained_variance"], theirs.explained_variance_)


def test_pca_takes_the_tolerance_that_its_warning_names(wine, capsys):
    report(capsys, "pca", "X.npy", "-k", "1", "--tol", "0.01", "--out", "pca", "--device", "cpu")
    with open("pca/model.pkl", "rb") as file:
        assert pickle.load(file).tol == 0.01


@pytest.mark.parametrize(
    "call", ["fit logistic Xy.npy --target 2", "fit ridge X.npy --target 0", "pca X.npy -k 4"]
)
def test_text_and_plots(wine, capsys, call):
    image = pytest.importorskip("matplotlib.image")
    arguments = [*call.split(), "--out", "new", "--plot", "new/plot.png", "--device", "cpu"]
    assert main(arguments) == 0
    assert "178 x 1" in capsys.readouterr().out and image.imread("new/plot.png").std() > 0.05
    assert main(arguments) == 2 and "--overwrite" in capsys.readouterr().err


def test_an_unfinished_fit_says_so(wine, capsys):
    assert main(["fit", "logistic", "X.npy", "--target", "y.npy", "--max-iter", "2"]) == 0
    captured = capsys.readouterr()
    assert "raise --max-iter" in captured.err and "NOT converged" in captured.out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("fit linear X.npy --target 13", "has no column '13'"),
        ("fit linear X.npy --target 0 --alpha 1", "is for `fit ridge`"),
        ("fit logistic X.npy --target 0", "continuous"),
        ("fit linear X.npy --target yy.npy", "nor is there a file yy.npy"),
        ("fit linear X.npy --target 0 --target-options=--header", "is for a target file"),
        ("fit linear words.csv --target y", "use `fit logistic`"),
        ("fit logistic typo.csv --target y", "line 3, column 'y': 'l' is not a number"),
        ("fit logistic typo.csv --target y", "as a class, it would mix words with numbers"),
        ("fit logistic gap.csv --target y --exclude z", "row 1, column y; --drop-nonfinite"),
        ("fit logistic mark.csv --target y", "'#VALUE!' looks like a mistake"),
        ("fit logistic mark.csv --target z", "'5.1%' looks like a mistake"),
        ("fit logistic twin.csv --target y", "'no.' looks like another spelling of 'No'"),
        ("fit logistic gap.csv --target z --exclude y", "only one class, 'a'"),
        ("fit ridge words.csv --target y --text-labels", "is for `fit logistic`"),
        ("pca X.npy -k 14", "at most 13"),
        ("pca X.npy -k 1 --plot plot.doc", ".png"),
    ],
)
def test_wrong_calls(wine, tmp_path, capsys, call, message):
    (tmp_path / "words.csv").write_text("x,y\n1,yes\n2,no\n")
    (tmp_path / "typo.csv").write_text("x,y\n1,0\n2,l\n3,1\n")
    (tmp_path / "gap.csv").write_text("x,y,z\n1,yes,a\n2,,a\n3,no,a\n")
    (tmp_path / "twin.csv").write_text("x,y\n1,yes\n2,No\n3,no.\n")
    (tmp_path / "mark.csv").write_text("x,y,z\n1,a,5.1%\n2,#VALUE!,6%\n3,b,7%\n")
    assert main([*call.split(), "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err
