"""From a table with gaps to a prediction for each customer, with scikit-learn's model selection."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

import mgdense as mg
from mgdense.estimators import LogisticRegression, SimpleImputer, StandardScaler


def make_table(path, rows):
    """Made-up customers, with a text key and one value in ten missing."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(rows, 3))
    left = values @ [-2, 1, 2] + rng.logistic(size=rows) > 0
    cells = np.round(values * [10, 200, 3] + [40, 900, 12], 1).astype(str)
    cells[rng.random(cells.shape) < 0.1] = ""
    with open(path, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["customer", "age", "spend", "visits", "left"])
        table.writerows([f"C{n:07}", *cells[n], int(left[n])] for n in range(rows))


def main(ctx, folder, rows):
    make_table(source := folder / "customers.csv", rows)

    X = ctx.read(source, exclude=["customer", "left"])
    y = ctx.read(source, columns="left")
    customers = ctx.read_keys(source, "customer")  # stays in the file until it is written
    print("Gaps:", mg.validate(X).nan)

    # The imputer and the scaler are lazy, so the fit reads X itself, and no copy of it.
    pipeline = make_pipeline(
        SimpleImputer(strategy="median"), StandardScaler(), LogisticRegression()
    )
    search = GridSearchCV(pipeline, {"logisticregression__C": [1e-4, 1]}, cv=KFold(3)).fit(X, y)
    print("Best C:", search.best_params_["logisticregression__C"])
    print(f"Held-out accuracy: {search.best_score_:.2f}")

    risk = search.predict_proba(X)[:, 1]
    is_likely = risk > 0.99
    mg.write({"customer": customers[is_likely], "risk": risk[is_likely]}, folder / "calls.csv")
    header, first, *_ = csv.reader((folder / "calls.csv").read_text().splitlines())
    print("First to call:", dict(zip(header, [first[0], round(float(first[1]), 2)], strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="default: run in this process")
    parser.add_argument("--rows", type=int, default=5000)
    args = parser.parse_args()
    context = mg.Context.local(args.workers) if args.workers else mg.Context()
    with context, tempfile.TemporaryDirectory() as folder:
        main(context, Path(folder), args.rows)
