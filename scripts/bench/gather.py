"""Rows in a random order on one GPU, beside PyTorch."""

from __future__ import annotations

import argparse

import cupy as cp
import numpy as np

import mgdense as mg
from scripts.bench import peers
from scripts.bench.timing import agree, finished, heading, in_turns, row, verdict


def compare(ctx: mg.Context, shape: tuple[int, int]) -> None:
    import torch

    values = cp.random.default_rng(0).standard_normal(shape, np.float32)
    listed = ctx.permutation(shape[0], seed=0).compute()
    x, index = ctx.asarray(values, copy=False), ctx.asarray(listed)
    theirs, their_index = torch.from_dlpack(values), torch.as_tensor(listed, device="cuda")
    for taken in (x[index], x[listed], mg.shuffle(x, seed=0)):
        agree("gather", taken.persist()[-99:], values[cp.asarray(listed[-99:])].get(), 0)
    by_array, by_list, shuffled, *peer_times = in_turns(
        lambda: x[index].persist(),
        lambda: x[listed].persist(),
        lambda: mg.shuffle(x, seed=0).persist(),
        lambda: finished(theirs[their_index]),
        lambda: finished(theirs.index_select(0, their_index)),
    )
    peer = min(peer_times)
    cells = [(x, x / peer, verdict(x / peer, bar)) for x, bar in ((by_array, 1.3), (by_list, 4))]
    row("{:,} x {:,}".format(*shape), peer, *cells[0], *cells[1], shuffled)


def run(args: argparse.Namespace) -> None:
    ways = ("Array index, ms", "Share", "Bar", "NumPy index, ms", "Share", "Bar")
    heading("`X[index]`, float32", "PyTorch, ms", *ways, "`mg.shuffle`, ms")
    for columns in (256, 4096, 100):
        with mg.Context(device="cuda") as ctx:
            compare(ctx, (args.rows * 256 // columns, columns))
        peers.release_memory()
