"""Records a release: `python -m tests.release.record FOLDER`, with that release imported.

Run it once for each stored format. The tests then hold every later version to the folder.
"""

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import mgdense as mg
from tests.release import interface
from tests.release.samples import ARRAYS, CLASSES, NAMES, SUFFIXES, X, Y

METHODS = ("predict", "predict_proba", "decision_function", "transform")
COMMANDS = {
    "logistic": ["fit", "logistic", "--target", "kind", "--exclude", "y", "--standardize"],
    "linear": ["fit", "linear", "--target", "y", "--exclude", "kind"],
    "ridge": ["fit", "ridge", "--target", "y", "--exclude", "kind", "--standardize"],
    "pca": ["pca", "-k", "2", "--exclude", "y,kind"],
}


def answers(model, x):
    """What a fitted model says of `x`, and the attributes of its last step."""
    last = model[-1] if hasattr(model, "steps") else model
    found = {name: getattr(model, name)(x) for name in METHODS if hasattr(model, name)}
    found |= {name: value for name, value in vars(last).items() if name[-1] == "_" != name[0]}
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def read_back(ctx, path):
    x = ctx.read(path)
    return {"shape": list(x.shape), "dtype": str(x.dtype), "columns": x.columns and [*x.columns]}


def record_files(ctx, folder):
    folder.mkdir()
    for name, (values, columns, layout) in ARRAYS.items():
        for suffix in SUFFIXES:
            x = ctx.asarray(values, **layout)
            mg.write(x.with_columns(columns) if columns else x, folder / f"{name}.{suffix}")
    return {path.name: read_back(ctx, path) for path in sorted(folder.iterdir())}


def record_models(ctx, folder):
    folder.mkdir()
    x, kinds = ctx.asarray(X, parts=2).with_columns(NAMES), mg.estimators
    models = {
        "LinearRegression": kinds.LinearRegression().fit(x, Y),
        "Ridge": kinds.Ridge(0.5).fit(x, Y),
        "LogisticRegression": kinds.LogisticRegression().fit(x, np.median(Y) < Y),
        "LogisticRegression-text": kinds.LogisticRegression().fit(x, CLASSES),
        "PCA": kinds.PCA(2, whiten=True).fit(x),
        "StandardScaler": kinds.StandardScaler().fit(x),
    }
    for name, model in models.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(model))
    with tempfile.TemporaryDirectory() as scratch:
        import pandas as pd

        table = Path(scratch, "table.csv")
        pd.DataFrame(X, columns=NAMES).assign(y=Y, kind=CLASSES).to_csv(table, index=False)
        for name, words in COMMANDS.items():
            out = Path(scratch, name)
            command = [sys.executable, "-m", "mgdense", *words, table, "--header", "--out", out]
            subprocess.run([*command, "--device", "cpu"], check=True, capture_output=True)
            (folder / f"command-{name}.pkl").write_bytes((out / "model.pkl").read_bytes())
    return {p.name: answers(pickle.loads(p.read_bytes()), x) for p in sorted(folder.iterdir())}


def save(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir(exist_ok=True)
    save(root / "names.json", interface.names())
    save(root / "flags.json", interface.flags())
    with mg.Context(device="cpu") as context:
        save(root / "files.json", record_files(context, root / "files"))
        save(root / "models.json", record_models(context, root / "models"))
