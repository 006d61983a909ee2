"""`predict`, `--keep`, `--test-size` and `--impute`."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from mgdense.cli.arguments import parser
from mgdense.cli.commands.fit import auc
from mgdense.cli.main import main
from tests.conftest import setups
from tests.release.samples import NAMES, X
from tests.release.test_release import RELEASE, recorded

N = 200
IDS = 2**60 + np.arange(N)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runner(capsys, where):
    def run(line, status=0):
        assert main([*line.split(), *where, "--json"]) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


@pytest.fixture
def run(capsys):
    return runner(capsys, ["--device", "cpu"])


@pytest.fixture(params=setups("cpu", "cpu-cluster", "cuda", "cuda-cluster"))
def anywhere(request, capsys, context_for):
    if request.param.endswith("cluster"):
        return runner(capsys, ["--scheduler", context_for(request.param).client.scheduler.address])
    return runner(capsys, ["--device", request.param])


def customers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(N, 3)), columns=["a", "b", "c"])
    frame.insert(0, "id", IDS)
    frame.insert(2, "name", [f"{n:03}" for n in range(N)])
    frame["kind"] = np.where(frame.a - frame.b + rng.normal(size=N) > 0, "stays", "leaves")
    return frame


def loaded(folder="m"):
    return pickle.loads(Path(folder, "model.pkl").read_bytes())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_job_is_joined_back_by_key(anywhere, suffix):
    frame = customers()
    frame.loc[[3, 150], "a"], frame.loc[7, "b"] = np.nan, np.inf
    getattr(frame, f"to_{suffix}")(raw := f"raw.{suffix}", index=False)
    assert anywhere(f"clean {raw} clean.{suffix} --keep id,name,kind")["shape"] == [N - 3, 6]
    anywhere(f"fit logistic clean.{suffix} --target kind --exclude id,name --standardize --out m")
    found = anywhere(f"predict m {raw} scores.{suffix} --keep id,name")
    assert (found["rows"], found["bad_rows"], found["shape"]) == (N, 3, [N, 5])
    if suffix == "csv":
        scores = pd.read_csv("scores.csv", dtype={"name": str})
    else:
        scores = pd.read_parquet("scores.parquet")
    joined = frame.merge(scores, on=["id", "name"], validate="1:1")
    assert scores.id.tolist() == joined.id.tolist() == IDS.tolist()
    assert scores.iloc[[3, 7, 150], 2:].isna().all(axis=None)
    good = joined.drop([3, 7, 150])
    assert good.prediction.tolist() == loaded().predict(good[[*"abc"]]).tolist()
    chances = good[["probability_leaves", "probability_stays"]]
    np.testing.assert_allclose(chances, loaded().predict_proba(good[[*"abc"]]), 1e-10)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    "name", sorted(recorded("format-1/models").keys() - {"StandardScaler.pkl"})
)
def test_released_models_predict_what_they_did(run, name):
    pd.DataFrame(X, columns=NAMES).iloc[:, ::-1].assign(note="x").to_parquet("in.parquet")
    Path("m").mkdir()
    Path("m/model.pkl").write_bytes((RELEASE / "format-1" / "models" / name).read_bytes())
    run("predict m in.parquet out.parquet")
    found, expected = pd.read_parquet("out.parquet"), recorded("format-1/models")[name]
    if "predict_proba" in expected:
        assert found.pop("prediction").tolist() == expected["predict"]
    values = next(expected[x] for x in ("predict_proba", "predict", "transform") if x in expected)
    np.testing.assert_allclose(found.to_numpy().squeeze(), values, 1e-9, 1e-12)


def test_clusters_and_components_leave_bad_rows_empty(anywhere):
    a = np.random.default_rng(1).normal(size=(N, 3)) + 20 * (np.arange(N) % 2)[:, None]
    a[5, 1] = np.nan
    np.save("X.npy", a)
    good = np.delete(a, 5, axis=0)
    anywhere("kmeans X.npy -k 2 --drop-nonfinite --standardize --out m")
    assert anywhere("predict m X.npy clusters.csv")["bad_rows"] == 1
    clusters = pd.read_csv("clusters.csv").cluster
    assert np.isnan(clusters[5]) and clusters.dropna().tolist() == loaded().predict(good).tolist()
    anywhere("predict m X.npy clusters.npy")
    np.testing.assert_array_equal(np.load("clusters.npy")[:, 0], clusters)
    anywhere("pca X.npy -k 2 --drop-nonfinite --out p")
    anywhere("predict p X.npy z.parquet")
    z = pq.read_table("z.parquet")
    assert z.column_names == ["component_1", "component_2"] and z[0].null_count == 1
    np.testing.assert_allclose(z.drop_null().to_pandas(), loaded("p").transform(good), 1e-9)


@pytest.mark.parametrize("fit", ["kmeans X.npy -k 2", "fit logistic X.npy --target y.npy"])
def test_a_file_that_is_not_stored_gives_the_same(run, monkeypatch, fit):
    np.save("X.npy", a := customers()[[*"abc"]].to_numpy())
    np.save("y.npy", np.digitize(a[:, 0], [-0.5, 0.5]))
    run(f"{fit} --out m")
    run("predict m X.npy stored.csv")
    monkeypatch.setattr("mgdense.Context.can_hold", lambda *_: False)
    monkeypatch.setattr("mgdense.runtime.embedded.Embedded.file_parts", lambda *_: 4)
    run("predict m X.npy streamed.csv")
    pd.testing.assert_frame_equal(pd.read_csv("streamed.csv"), pd.read_csv("stored.csv"))


def test_columns_are_matched_by_name_or_refused(run):
    frame = customers().rename(columns={"a": "2019", "b": "2020"})
    frame.to_parquet("in.parquet")
    run("fit linear in.parquet --target c --columns 2019,2020 --out m")
    frame.iloc[:, ::-1].to_parquet("turned.parquet")
    run("predict m turned.parquet out.csv --keep 2019")
    expected = loaded().predict(frame[["2019", "2020"]].to_numpy())
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected)
    frame[["2019", "2020"]].set_axis(["2020", "2021"], axis=1).to_parquet("later.parquet")
    assert "no column '2019'" in run("predict m later.parquet no.csv", 2)

    customers().to_csv("in.csv", index=False)
    run("fit logistic in.csv --target kind --columns a,b --out named")
    assert "no column 'a'" in run("predict named in.parquet no.csv", 2)
    np.save("X.npy", np.ones((4, 3)))
    assert "gives 3 columns and the model takes 2" in run("predict named X.npy no.csv", 2)
    assert run("predict named X.npy yes.csv --exclude 2")["rows"] == 4
    assert "classes are text" in run("predict named in.csv no.npy", 2)
    assert "cannot be loaded" in run("predict in.csv in.csv no.csv", 2)
    assert "model.pkl" in run("predict . in.csv no.csv", 2)
    assert not [*Path().glob("no.*")]


@pytest.mark.parametrize("columns", ["--exclude id,c", "--columns e", "--exclude id"])
def test_embeddings_are_fitted_and_scored_with_their_keys(run, columns):
    frame = customers()
    table = {"id": frame.name, "e": frame[["a", "b"]].to_numpy().tolist(), "c": frame.c}
    pq.write_table(pa.table(table), "in.parquet")
    run(f"pca in.parquet -k 1 {columns} --out m")
    run(f"predict m in.parquet out.parquet --keep id {'--exclude c' * (columns != '--exclude id')}")
    found = pd.read_parquet("out.parquet")
    values = frame[[*"abc"[: loaded().n_features_in_]]].to_numpy()
    assert found.id.tolist() == frame.name.tolist()
    np.testing.assert_allclose(
        found.component_1, (values - loaded().mean_) @ loaded().components_[0]
    )


@pytest.mark.parametrize("fit", ["kmeans in.csv -k 2", "fit logistic in.csv --target kind"])
def test_no_rows_give_no_predictions(run, fit):
    customers().to_csv("in.csv", index=False)
    customers()[:0].to_parquet("none.parquet")
    run(f"{fit} --columns a,b --out m")
    assert run("predict m none.parquet out.csv --keep id")["rows"] == 0
    assert pd.read_csv("out.csv").columns[0] == "id"


def test_a_fault_in_a_named_column_is_not_taken_for_a_missing_one(run):
    customers().to_csv("in.csv", index=False)
    run("fit linear in.csv --target c --columns a,b --out m")
    Path("word.csv").write_text("note,b,a\nx,1,2\ny,1, has no column \n")
    error = run("predict m word.csv no.csv", 2)
    assert "is not a number" in error and "add it" not in error
    Path("short.csv").write_text("0,note,b\n1,x,1\n")
    assert "no column 'a'" in run("predict m short.csv no.csv --header", 2)

    expected = loaded().intercept_ + loaded().coef_ @ [1, 2]
    Path("bare.csv").write_text("x,1,2\ny,1,2\n")
    np.save("row.npy", [1.0, 2.0])
    for given in ("bare.csv out.csv --keep 0", "row.npy out.csv"):
        run(f"predict m {given} --overwrite")
        np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected)


def test_the_report_counts_the_columns_of_each_type(run, capsys):
    customers().to_parquet("in.parquet")
    run("fit logistic in.parquet --target kind --columns a,b --out m")
    for line, said in [
        ("predict m in.parquet o.csv --keep id", "200 x 4 (1 int64, 1 text, 2 float64)"),
        ("predict m in.parquet o.csv --keep name", "200 x 4 (2 text, 2 float64)"),
        ("neighbors in.parquet o.csv -k 2 --columns a", "400 x 3 (2 int64, 1 float64)"),
        ("convert in.parquet o.csv --columns a,b --keep c", "200 x 3 float64"),
        ("convert in.parquet o.npy --columns a,b --dtype bfloat16", "200 x 2 float32"),
    ]:
        assert main([*line.split(), "--overwrite", "--device=cpu"]) == 0
        assert capsys.readouterr().out.splitlines()[0].endswith(f", {said}")
    found = run("neighbors in.parquet pairs.csv -k 2 --columns a --keep name")
    assert found["column_types"] == {"int64": 2, "float64": 1, "text": 2}
    assert (found["shape"], found["dtype"]) == ([400, 5], "int64, int64, float64")


def test_the_help_warns_of_pickles(capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["predict", "--help"])
    words = " ".join(capsys.readouterr().out.split())
    assert "is a pickle" in words and "source that you trust" in words


def test_dedup_and_neighbors_carry_keys(anywhere):
    pd.DataFrame({"x": [0, 5, 0, 6], "id": ["01", "02", "03", "04"]}).to_csv("in.csv", index=False)
    anywhere("dedup in.csv out.parquet --radius 0 --keep id")
    assert pq.read_table("out.parquet").to_pydict() == {"id": ["01", "02", "04"], "x": [0, 5, 6]}
    anywhere("neighbors in.csv pairs.parquet -k 1 --keep id")
    pairs = pd.read_parquet("pairs.parquet")
    assert pairs.query_id.tolist() == ["01", "02", "03", "04"]
    assert pairs.neighbor_id.tolist() == ["03", "04", "01", "02"]


def test_queries_have_their_own_keys_or_none(run):
    pd.DataFrame({"x": [0, 5], "id": ["a", "b"]}).to_csv("in.csv", index=False)
    pd.DataFrame({"id": IDS[:1], "x": [4.0]}).to_parquet("same.parquet")
    pd.DataFrame({"who": ["q"], "x": [4.0]}).to_parquet("other.parquet")
    np.save("bare.npy", [[4.0]])
    for queries, keys in [
        ("same.parquet", {"query_id": 2**60}),
        ("other.parquet --queries-options=--keep=who", {"query_who": "q"}),
        ("bare.npy", {}),
    ]:
        run(f"neighbors in.csv out.parquet -k 1 --keep id --overwrite --queries {queries}")
        expected = {"query": 0, "neighbor": 1, "distance": 1, "neighbor_id": "b", **keys}
        assert pq.read_table("out.parquet").to_pylist() == [expected]


def test_keep_works_in_place_and_by_number(run):
    Path("in.csv").write_text("1.5,007,2\nnan,008,3\n2.5,009,4\n")
    run("clean in.csv in.csv --overwrite --keep 1")
    assert Path("in.csv").read_text() == '"1","0","2"\n"007",1.5,2\n"009",2.5,4\n'


def test_convert_carries_keys_and_gaps_into_a_folder_of_parts(run):
    Path("in.csv").write_text("x,id\n1.5,007\n,008\n")
    Path("parts").mkdir()
    pd.DataFrame({"old": [1.0]}).to_parquet("parts/part-0.parquet")
    run("convert in.csv parts --keep id --overwrite")
    expected = pd.DataFrame({"id": ["007", "008"], "x": [1.5, np.nan]})
    pd.testing.assert_frame_equal(pd.read_parquet("parts"), expected)


def test_keep_refuses_what_cannot_carry_keys(run):
    customers().to_csv("in.csv", index=False)
    np.save("X.npy", np.eye(2))
    assert "Parquet or CSV output" in run("clean in.csv out.npy --keep id", 2)
    run("convert X.npy X.h5")
    for line in ("convert in.csv X.h5", "neighbors X.npy X.h5 -k 1 --queries in.csv"):
        keep = "--queries-options=--keep=id" if "-k" in line else "--keep id"
        assert "Parquet or CSV output" in run(f"{line} {keep} --overwrite", 2)
    assert "no column 'key'" in run("clean in.csv out.csv --keep key", 2)
    assert "CSV and Parquet" in run("clean X.npy out.csv --keep 0", 2)


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
@pytest.mark.parametrize("command", ["clean", "convert", "dedup --radius 0"])
def test_large_ids_are_never_merged_unasked(run, name, command):
    ids = [*range(500), 2**53, 2**53 + 1]
    frame = pd.DataFrame({"id": ids, "x": np.arange(502) / 7 * 1e20})
    if name == "in.csv":
        frame.to_csv(name, index=False)
    else:
        frame.to_parquet(name, write_statistics=False)
    error = run(f"{command} {name} out.csv", 2)
    assert str(2**53 + 1) in error and "--keep" in error
    run(f"{command} {name} out.csv --keep id")
    assert pd.read_csv("out.csv").id.tolist() == ids
    assert run(f"{command} {name} rounded.csv --dtype float64")["shape"] == [502, 2]


@pytest.mark.parametrize("command", ["convert", "clean --impute mean"])
@pytest.mark.parametrize(
    ("head", "row", "odd", "late"),
    [
        ("id,x", "1,0.5", ",0.5", "{},0.5"),
        ("id,x", "1,0.5", "inf,0.5", "-{},0.5"),
        ("id;x", "1;0,5", "2;0,5", "{},0;0,5"),
        ("x,x", "1,0.5", "2,0.5", "1,{}"),
        ("1,0.5", "1,0.5", "2,0.5", "1,{}"),
        ("id", "1", "2", "{}"),
    ],
)
def test_a_late_id_is_found_among_anything(run, command, head, row, odd, late):
    Path("in.csv").write_text("\n".join([head, *[row] * 500, odd, late.format(2**60 + 1), ""]))
    assert str(2**60 + 1) in run(f"{command} in.csv out.csv", 2)
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("command", ["convert", "clean", "dedup --radius 0"])
def test_ids_in_any_format_are_exact_or_refused(run, command):
    ids = [[2**60 + 1, 1], [2, 3]]
    np.save("ids.npy", np.array(ids, np.uint64))
    lists = pa.table({"a": [0.5, 1], "e": pa.array(ids, pa.list_(pa.uint64()))})
    pq.write_table(lists, "lists.parquet")
    for given in ("ids.npy", "lists.parquet --columns e"):
        run(f"{command} {given} out.npy --overwrite")
        assert np.load("out.npy").tolist() == ids
    assert str(2**60 + 1) in run(f"{command} lists.parquet out.csv", 2)


def test_held_out_scores_are_those_of_unseen_rows(anywhere, cpu):
    frame = customers().round({"a": 0, "b": 0})
    frame.to_parquet("in.parquet")
    fit = "in.parquet --columns a,b --test-size 0.25 --seed 3"
    found = anywhere(f"fit logistic {fit} --target kind --out m")
    held = frame[cpu.permutation(N, seed=3).compute() < 50]
    assert (found["shape"], found["test_rows"], found["rows_dropped"]) == ([150, 2], 50, 0)
    assert found["test_score"] == pytest.approx(loaded().score(held[["a", "b"]], held.kind))
    scores = loaded().decision_function(held[["a", "b"]])
    assert found["test_auc"] == pytest.approx(roc_auc_score(held.kind, scores))
    found = anywhere(f"fit ridge {fit} --target c --out r")
    assert "test_auc" not in found
    expected = r2_score(held.c, loaded("r").predict(held[["a", "b"]]))
    assert found["test_score"] == pytest.approx(expected)


def test_auc_counts_ties_as_half(ctx):
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(5, size=999).astype(np.float32), rng.random(999) < 0.3
    found = auc(ctx.asarray(scores, parts=3), ctx.asarray(truth, parts=2))
    assert found == pytest.approx(roc_auc_score(truth, scores), rel=1e-12)
    assert np.isnan(auc(ctx.asarray(scores), ctx.asarray(truth | True)))


@pytest.mark.parametrize("strategy", ["mean", "median"])
def test_gaps_are_filled_from_the_training_rows(device, capsys, cpu, strategy):
    run, frame = runner(capsys, ["--device", device]), customers()
    frame.loc[::7, "a"] = np.nan
    frame.to_parquet("in.parquet")
    fit = f"fit linear in.parquet --columns a,b --target c --impute {strategy} --standardize"
    found = run(f"{fit} --test-size 0.5 --out m")
    training = frame[cpu.permutation(N, seed=0).compute() >= 100]
    assert found["values_imputed"] == training.a.isna().sum()
    np.testing.assert_allclose(loaded()[0].statistics_, training[["a", "b"]].agg(strategy))
    frame.loc[1, "b"], frame.loc[2, "c"] = np.inf, np.nan
    frame.to_parquet("in.parquet")
    assert run("predict m in.parquet out.csv")["bad_rows"] == 1
    assert np.flatnonzero(pd.read_csv("out.csv").prediction.isna()).tolist() == [1]
    assert "0 NaN and 1 infinite values, the first at row 1, column b" in run(fit, 2)
    assert run(f"{fit} --drop-nonfinite")["rows_dropped"] == 2


def test_clean_fills_gaps_and_drops_infinite_rows(anywhere):
    Path("in.csv").write_text("id,a,b,c\nw,1,,\nx,,5,\ny,inf,100,\nz,2,7,\n")
    assert "--exclude 'c'" in anywhere("clean in.csv out.csv --keep id --impute mean", 2)
    found = anywhere("clean in.csv out.csv --keep id --exclude c --impute median")
    assert (found["rows_dropped"], found["values_imputed"]) == (1, 2)
    assert Path("out.csv").read_text() == '"id","a","b"\n"w",1,6\n"x",1.5,5\n"z",2,7\n'


def test_reports_are_described_and_wrong_splits_refused(run, capsys):
    customers().to_parquet("in.parquet")
    fit = "fit logistic in.parquet --target kind --columns a,b"
    assert main(f"{fit} --test-size 0.07 --impute mean --out m --device cpu".split()) == 0
    assert main(["predict", "m", "in.parquet", "out.csv", "--device", "cpu"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert "Held-out rows 14 " in words and "Held-out AUC" in words and "left empty 0" in words
    assert "leaves none" in run(f"{fit} --test-size 0.999", 2)
    assert "give that too" in run(f"{fit} --seed 1", 2)


@pytest.mark.parametrize(
    "command",
    ["m/model.pkl new.parquet o.csv", "m new.parquet o.csv --columns 2021,2020 --keep 2020"],
)
def test_years_are_names_however_the_model_is_given(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"2020": [1.0, 0, 2, 5], "2021": [0.0, 1, 7, 3]})
    table.assign(t=table["2020"] - 3 * table["2021"]).to_parquet("old.parquet")
    table[["2021", "2020"]].to_parquet("new.parquet")
    assert main(["fit", "linear", "old.parquet", "--target=t", "--out=m", "--device=cpu"]) == 0
    assert main(["predict", *command.split(), "--device=cpu"]) == 0
    np.testing.assert_allclose(pd.read_csv("o.csv")["prediction"], [1, -3, -19, -4])
