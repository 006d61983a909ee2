"""Huber regression by gradient descent, written by hand and brought down to one pass a step."""

import argparse

import numpy as np

import mgdense as mg

COLUMNS = 20


def passes(*arrays):
    return next(line for line in mg.explain(*arrays).splitlines() if line.startswith("Passes"))


def loss_and_gradient(Z, y, w):
    residual = Z @ w - y
    pull = residual.clip(-1, 1)  # an outlier pulls no harder than any other row
    return (pull * (residual - pull / 2)).mean(), Z.T @ pull / len(Z)


def main(ctx, rows):
    planted = np.linspace(-1, 1, COLUMNS)
    X = (5 + 3 * ctx.random((rows, COLUMNS), seed=0, parts=2)).persist()
    is_outlier = ctx.random(rows, seed=1, dist="uniform", parts=2) < 0.05
    y = ((X - 5) / 3 @ planted + 100 * is_outlier).persist()
    w = np.zeros(COLUMNS)

    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    loss, gradient = loss_and_gradient(Z, y, w)
    print("Loss alone, with lazy statistics:", passes(loss))
    print("Gradient alone:", passes(gradient))

    mean, spread = mg.compute(X.mean(axis=0), X.std(axis=0))
    Z = (X - mean) / spread  # still lazy, so there is no second copy of X
    print("Both together, with the statistics known:", passes(*loss_and_gradient(Z, y, w)))

    for _ in range(30):
        loss, gradient = mg.compute(*loss_and_gradient(Z, y, w))
        w = w - gradient
    print(f"Loss: {loss:.1f}. Largest error in a weight: {abs(w - planted).max():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="default: run in this process")
    parser.add_argument("--rows", type=int, default=200_000)
    args = parser.parse_args()
    with mg.Context.local(args.workers) if args.workers else mg.Context() as context:
        main(context, args.rows)
