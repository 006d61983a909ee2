import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgdense as mg
from mgdense.cli.main import main
from tests.cli.test_models import report
from tests.conftest import setups
from tests.eager.distances.reference import brute_force, normal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_kmeans_saves_a_model_and_a_plot(device, capsys, folder):
    groups = np.arange(900) % 3
    np.save("X.npy", a := (normal((900, 5)) + 20 * groups[:, None]).astype(np.float16))
    found = report(capsys, *f"kmeans X.npy -k 3 --out m --plot m/p.png --device {device}".split())
    assert (found["dtype"], found["sizes"]) == ("float16", [300] * 3)
    assert found["inertia_curve"][-1] == found["inertia"] < 5000
    model = pickle.loads((folder / "m/model.pkl").read_bytes())
    assert len({*zip(model.predict(a), groups, strict=True)}) == 3
    assert np.array_equal(np.load("m/centers.npy"), model.cluster_centers_)
    assert (folder / "m/p.png").read_bytes().startswith(b"\x89PNG")


def test_kmeans_describes_standardized_clusters(capsys):
    np.save("X.npy", np.repeat([[0.0, 1], [1, 900], [np.nan, 0]], [3, 1, 2], axis=0))
    assert (
        main(["kmeans", "X.npy", "-k", "2", "--standardize", "--drop-nonfinite", "--device", "cpu"])
        == 0
    )
    assert "75.00%" in (out := capsys.readouterr().out) and "without 2 bad rows" in out


@pytest.mark.parametrize("out", ["pairs.parquet", "pairs.csv", "pairs.npy"])
def test_neighbors_writes_a_row_for_each_pair(device, capsys, out):
    np.save("X.npy", a := normal((50, 4)))
    found = report(capsys, *f"neighbors X.npy {out} -k 3 --metric cosine --device {device}".split())
    assert found["shape"] == [150, 3]
    if out.endswith("npy"):
        table = pd.DataFrame(np.load(out), columns=["query", "neighbor", "distance"])
    else:
        table = pd.read_csv(out) if out.endswith("csv") else pd.read_parquet(out)
        assert [kind.kind for kind in table.dtypes] == ["i", "i", "f"]
    everything = brute_force(a, a, "cosine") + np.diag(np.full(50, np.inf))
    assert table["query"].tolist() == np.repeat(range(50), 3).tolist()
    assert table["neighbor"].tolist() == np.argsort(everything)[:, :3].ravel().tolist()
    np.testing.assert_allclose(table["distance"], np.sort(everything)[:, :3].ravel(), 1e-6)


def test_queries_are_matched_by_name(capsys):
    pd.DataFrame({"id": [7, 8], "a": [0, 9], "b": [9, 0]}).to_csv("X.csv", index=False)
    pd.DataFrame({"b": [1], "a": [8]}).to_parquet("Q.parquet")
    command = [
        "neighbors",
        "X.csv",
        "out.csv",
        "-k",
        "1",
        "--queries",
        "Q.parquet",
        "--device",
        "cpu",
    ]
    assert main(command) == 2 and "no column 'id'" in capsys.readouterr().err
    report(capsys, *command, "--exclude", "id")
    assert pd.read_csv("out.csv").values.tolist() == [[0, 1, pytest.approx(2**0.5)]]


@pytest.mark.parametrize("place", setups("cpu", "cuda"))
def test_dedup_finds_planted_copies_in_lists_on_several_workers(place, capsys, folder, context_for):
    a = normal((3000, 48))
    copies = np.arange(1500, 3000, 7)
    a[copies] = a[copies - 1499] * 1.5 + 0.01 * normal((len(copies), 48), seed=1)
    (folder / "in").mkdir()
    for number, part in enumerate(np.split(a := a.astype(np.float16), 3)):
        lists = pa.FixedSizeListArray.from_arrays(pa.array(part.ravel()), 48)
        pq.write_table(pa.table({"embedding": lists}), f"in/part-{number}.parquet")
    where = context_for(f"{place}-cluster").client.scheduler.address
    options = f"--radius 0.01 --metric cosine --scheduler {where} --device {place}"
    found = report(capsys, *f"dedup in out.parquet {options}".split())
    assert (found["rows_dropped"], found["dtype"]) == (len(copies), "float16")
    assert "2 workers" in found["ran_on"]
    assert np.array_equal(
        np.stack(pd.read_parquet("out.parquet").embedding), np.delete(a, copies, 0)
    )


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("kmeans X.npy -k 9", "at most the number of rows, 4, got 9"),
        ("neighbors X.npy o.csv -k 4", "other rows, 3, got 4"),
        ("neighbors bad.npy o.csv -k 1", "bad.npy: 1 NaN"),
        ("neighbors X.npy o.csv -k 1 --queries none.npy", "none.npy"),
        ("dedup X.npy o.csv --radius -1", "0 or more"),
        ("dedup bad.npy o.csv --radius 1", "row 1, column 0; `mgdense clean`"),
    ],
)
def test_wrong_input_writes_nothing(capsys, folder, command, words):
    np.save("X.npy", normal((4, 2))), np.save("bad.npy", [[0, 1], [np.nan, 2]])
    assert main([*command.split(), "--device", "cpu"]) == 2
    assert words in capsys.readouterr().err and not (folder / "o.csv").exists()


@pytest.mark.parametrize("name", ["x.npy", "x.h5", "x.parquet"])
def test_a_file_can_be_read_in_its_own_half_precision(cpu, name):
    mg.write(cpu.asarray(a := normal((9, 2), np.float16), dtype="float16", parts=2), name)
    assert (cpu.read(name).dtype, cpu.read(name, widen=False).dtype) == (np.float32, np.float16)
    assert np.array_equal(cpu.read(name, widen=False).compute(), a)


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_a_table_keeps_each_columns_type(ctx, name):
    ids, p = 2**62 + np.arange(23), normal((23, 2))
    members = {
        "id": ctx.asarray(ids, parts=3),
        "p": ctx.asarray(p, partition="cols"),
        "=x": ids > 0,
    }
    mg.write(members, name)
    table = pd.read_csv(name) if name.endswith("csv") else pd.read_parquet(name)
    assert [x.lstrip("'") for x in table] == ["id", "p[0]", "p[1]", "=x"]
    assert table["id"].tolist() == ids.tolist()
    assert np.array_equal(table.iloc[:, 1:3].to_numpy(np.float32), p)


@pytest.mark.parametrize(
    ("members", "name", "words"),
    [
        (lambda x: {"a": x, "b": x[1:]}, "t.csv", r"'a': \(3,\), 'b': \(2,\)"),
        (lambda x: {"a": x}, "t.npy", "use .parquet or .csv"),
        (lambda x: {"a": x[:, None], "a[0]": x}, "t.parquet", "distinct names"),
    ],
)
def test_bad_tables(cpu, members, name, words):
    with pytest.raises(ValueError, match=words):
        mg.write(members(cpu.arange(3)), name)
