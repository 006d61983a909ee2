"""Records what a release stores: `python -m tests.release.record FOLDER`, with it imported.

Run it once for each stored format. The tests then hold every later version to the folder.
"""

import json
import pickle
import sys
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd

import mgdense as mg
from mgdense.cli.main import main
from tests.release.samples import ARRAYS, CLASSES, GAPPY, KEYS, NAMES, SUFFIXES, TYPED, X, Y

METHODS = ("predict", "predict_proba", "decision_function", "transform", "kneighbors")
MODEL_FOLDERS = {
    "logistic": "fit logistic table.csv --target kind --exclude id,y --standardize",
    "imputed": "fit logistic gappy.csv --target kind --exclude id,y --impute median",
    "linear": "fit linear table.csv --target y --exclude id,kind --test-size 0.25",
    "ridge": "fit ridge gappy.csv --target y --exclude id,kind --impute mean --standardize",
    "numbered": "fit linear table.csv --target y --columns 2020",
    "pca": "pca table.csv -k 2 --exclude id,y,kind",
    "kmeans": "kmeans table.csv -k 3 --exclude id,y,kind --standardize --seed 0",
}
OUTPUTS = {
    "clean": "clean gappy.csv OUT --keep id,kind",
    "dedup": "dedup table.csv OUT --keep id --exclude kind --radius 2",
    "neighbors": "neighbors table.csv OUT --keep id --exclude kind -k 2",
    "predict": "predict imputed gappy.csv OUT --keep id",
}


def answers(model, x):
    """What a fitted model says of `x`, and the attributes of its last step."""
    last = model[-1] if hasattr(model, "steps") else model
    found = {name: getattr(model, name)(x) for name in METHODS if hasattr(model, name)}
    found |= {name: value for name, value in vars(last).items() if name[-1] == "_" != name[0]}
    found.pop("indicator_", None)  # an estimator, which `transform` shows at work
    if "kneighbors" in found:
        found["kneighbors"] = np.hstack(mg.compute(*found["kneighbors"]))
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def described(x):
    return {"shape": list(x.shape), "dtype": str(x.dtype), "columns": x.columns and [*x.columns]}


def cells(ctx, path, names):
    return ctx.read_keys(path, names).compute().to_pydict()


def run(command):
    with redirect_stdout(StringIO()):
        assert main([*command.split(), "--header", "--device", "cpu"]) == 0


def record_files(ctx, folder):
    for name, (values, columns, layout) in ARRAYS.items():
        for suffix in SUFFIXES:
            x = ctx.asarray(values, **layout)
            mg.write(x.with_columns(columns) if columns else x, folder / f"{name}.{suffix}")
    return {path.name: described(ctx.read(path)) for path in sorted(folder.iterdir())}


def record_typed(ctx, folder):
    for name, (values, dtype) in TYPED.items():
        for suffix in SUFFIXES[:5]:
            mg.write(ctx.asarray(values, dtype=dtype), folder / f"{name}.{suffix}")
    return {
        path.name: described(ctx.read(path, dtype=TYPED[path.stem][1]))
        for path in sorted(folder.iterdir())
    }


def record_tables(ctx, folder):
    x = ctx.asarray(GAPPY, parts=2)
    table = {"key": ctx.askeys(KEYS), "v": x[:, :2], None: x[:, 2:].with_columns(NAMES[2:])}
    for suffix in ("csv", "parquet"):
        mg.write(table, folder / f"keyed.{suffix}")
        mg.write(table, folder / f"nulls.{suffix}", nulls=True)
    names = [*KEYS, "v[0]", "v[1]", *NAMES[2:]]
    return {path.name: cells(ctx, path, names) for path in sorted(folder.iterdir())}


def record_models(ctx, folder):
    x, gappy = (ctx.asarray(values, parts=2).with_columns(NAMES) for values in (X, GAPPY))
    kinds = mg.estimators
    models = {
        "LinearRegression": kinds.LinearRegression().fit(x, Y),
        "Ridge": kinds.Ridge(0.5).fit(x, Y),
        "LogisticRegression": kinds.LogisticRegression().fit(x, np.median(Y) < Y),
        "LogisticRegression-text": kinds.LogisticRegression().fit(x, CLASSES),
        "PCA": kinds.PCA(2, whiten=True).fit(x),
        "StandardScaler": kinds.StandardScaler().fit(gappy),
        "MinMaxScaler": kinds.MinMaxScaler((-1, 2), clip=True).fit(gappy),
        "RobustScaler": kinds.RobustScaler().fit(gappy),
        "SimpleImputer": kinds.SimpleImputer(strategy="median", add_indicator=True).fit(gappy),
        "KMeans": kinds.KMeans(3, random_state=0).fit(x),
        "KMeans-numpy": kinds.KMeans(3, random_state=0, device="cpu").fit(X),
        "NearestNeighbors": kinds.NearestNeighbors(n_neighbors=3).fit(x),
    }
    for name, model in models.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(model))
    return {p.name: answers(pickle.loads(p.read_bytes()), x) for p in sorted(folder.iterdir())}


def record_commands(ctx, folder):
    """Model folders, each with what `predict` made of it, and the other commands' tables."""
    with chdir(folder):
        for name, values in {"table": X, "gappy": GAPPY}.items():
            frame = pd.DataFrame(values, columns=NAMES)
            frame = frame.assign(id=[f"{row:03}" for row in range(12)], y=Y, kind=CLASSES)
            frame.to_csv(f"{name}.csv", index=False)
        for name, command in MODEL_FOLDERS.items():
            run(f"{command} --out {name}")
            run(f"predict {name} gappy.csv {name}-predicted.csv --keep id")
        found = {}
        for name, command in OUTPUTS.items():
            for path in (f"{name}.parquet", f"{name}.csv"):
                run(command.replace("OUT", path))
                found[path] = cells(ctx, path, [*pd.read_parquet(f"{name}.parquet")])
    return found


def save(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    with mg.Context(device="cpu") as context:
        for record in (record_files, record_typed, record_tables, record_models, record_commands):
            part = record.__name__.removeprefix("record_")
            (root / part).mkdir(parents=True)
            save(root / f"{part}.json", record(context, root / part))
