"""Embeddings in half precision: drop their near-copies, search them and cluster them."""

import argparse

import numpy as np

import mgdense as mg
from mgdense.estimators import KMeans

TOPICS, WIDTH = 8, 64


def make_embeddings(ctx, rows):
    """Row n belongs to topic n % 8. A tenth as many again are slightly changed copies."""
    topics = ctx.random((TOPICS, WIDTH), seed=0, dtype="float32")
    noise = ctx.random((rows, WIDTH), seed=1, dtype="float32")
    originals = topics[ctx.arange(rows) % TOPICS] + 0.4 * noise
    copies = originals[::10]
    copies = copies + 0.02 * ctx.random(copies.shape, seed=2, dtype="float32")
    return mg.concatenate([originals, copies]).astype("float16").persist()


def main(ctx, rows):
    X = make_embeddings(ctx, rows)  # or ctx.read("embeddings.parquet", widen=False).persist()

    distinct = X[~mg.duplicated(X, 0.01, metric="cosine")]
    print(f"Kept {len(distinct):,} of {len(X):,} rows, in {distinct.dtype}")

    queries = X[rows : rows + 3]  # the copies of rows 0, 10 and 20
    distances, found = mg.compute(*mg.neighbors(distinct, queries, k=5, metric="cosine"))
    print(f"Nearest: {found[:, 0]}, within {distances[:, 0].max():.4f}")
    print("Topics of all five:", [np.unique(row % TOPICS).tolist() for row in found])

    model = KMeans(TOPICS, n_init=3, random_state=0).fit(distinct)
    print("Cluster sizes:", model.cluster_sizes_)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="default: run in this process")
    parser.add_argument("--rows", type=int, default=4000)
    args = parser.parse_args()
    with mg.Context.local(args.workers) if args.workers else mg.Context() as context:
        main(context, args.rows)
