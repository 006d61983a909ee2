"""The largest singular triplets of a matrix with two long sides, beside `torch.svd_lowrank`."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch

import mgdense as mg
from mgdense.estimators import PCA
from scripts.bench.timing import finished, heading, milliseconds, row, verdict

COLUMNS, COUNT, ACCURACY = 20_000, 50, 1e-4
PEER_WIDTHS, MOST_ITERATIONS = (60, 100, 128, 192), 40
VALUES = 1 / np.arange(1, COLUMNS + 1)


def matrix(ctx: mg.Context, copies: int) -> mg.Array:
    """Dense, with exactly `VALUES`: both sides' vectors are cosine bases with random signs."""
    rows, k = copies * COLUMNS, ctx.arange(COLUMNS, partition="replicated")

    def cosines(length: int) -> Any:
        angles = (ctx.arange(length)[:, None] + 0.5) * (k + 0.5) * (np.pi / length)
        return np.cos(angles) * np.sqrt(2 / length)

    # With equal signs the two bases would cancel away from the diagonal.
    signs = np.random.default_rng(0).choice([-1, 1], COLUMNS)
    left = (cosines(rows) * (signs * VALUES)).astype(np.float32).persist()
    return (left @ cosines(COLUMNS).astype(np.float32).persist().T).persist()


def error(values: Any) -> float:
    return float(np.abs(np.asarray(values)[:COUNT] / VALUES[:COUNT] - 1).max())


def peer(same: Any, width: int, iterations: int) -> Any:
    torch.manual_seed(0)
    return finished(torch.svd_lowrank(same, q=width, niter=iterations))[1].cpu()


def run(args: argparse.Namespace) -> None:
    with mg.Context(device="cuda") as ctx:
        x = matrix(ctx, 10)
        if not (off := error(mg.linalg.svd(x, COUNT)[1])) <= ACCURACY:
            raise SystemExit(f"svd is wrong: a singular value is off by {off:g} of itself")
        same, peers = torch.from_dlpack(x), {}
        for width in PEER_WIDTHS:
            for iterations in range(MOST_ITERATIONS + 1):
                if (theirs := error(peer(same, width, iterations))) <= ACCURACY:
                    break
            taken = milliseconds(partial(peer, same, width, iterations), 5)
            peers[f"`svd_lowrank(q={width}, niter={iterations})`"] = theirs, taken
        ours = milliseconds(lambda: mg.linalg.svd(x, COUNT), 15, 3)
        print(f"The top {COUNT} of {len(x):,} x {COLUMNS:,} float32, with singular values 1/i.\n")
        heading("Method", "Largest error", "ms", "mgdense's share", "Bar")
        row("`mg.linalg.svd`", f"{off:.0e}", ours, None, None)
        row(f"`PCA({COUNT})`", None, milliseconds(lambda: PCA(COUNT).fit(x), 7), None, None)
        for label, (theirs, taken) in peers.items():
            row(label, f"{theirs:.0e}", taken, ours / taken, verdict(ours / taken, 0.6))
