"""Kernel ridge regression by conjugate gradients, with a kernel matrix that is never stored."""

import argparse

import numpy as np

import mgdense as mg

RIDGE = 0.1


def kernel(A, B):
    return np.exp(-2 * mg.cdist(A, B) ** 2)


def truth(X):
    return np.sin(2 * X[:, 0]) * X[:, 1]


def main(ctx, rows):
    X = (2 * ctx.random((rows, 2), seed=0, dist="uniform") - 1).persist()
    y = (truth(X) + 0.1 * ctx.random(rows, seed=1)).persist()

    # Each product makes the matrix again, a tile at a time, so memory grows only with the rows.
    system = kernel(X, X) + RIDGE * ctx.eye(rows)
    solution = mg.linalg.cg(system, y, rtol=1e-4)
    print("Converged:", solution.converged)

    new = 2 * ctx.random((500, 2), seed=2, dist="uniform") - 1
    error = kernel(new, X) @ solution.x - truth(new)
    print(f"Noise in the data: 0.10. Error on new points: {float(error.std()):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="default: run in this process")
    parser.add_argument("--rows", type=int, default=1500)
    args = parser.parse_args()
    with mg.Context.local(args.workers) if args.workers else mg.Context() as context:
        main(context, args.rows)
