"""A small job in a new process, with an empty cache of kernels and then with a full one."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import numpy as np

import mgdense as mg
from scripts.bench.timing import agree, heading, row


def job(ctx: mg.Context) -> None:
    x = ctx.random((1_000_000, 64), seed=0, dtype="float32").persist()
    x = mg.drop_nonfinite(x)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    gram, size = mg.compute(z.T @ z, mg.nrm2(z))
    agree("gram", np.trace(gram), size**2)
    agree("median", np.median(x, axis=0).compute() + 1, np.ones(64), 0.01)
    w = np.full(64, 0.01, np.float32)
    agree("gradient", (x.T @ (x @ w)).compute() / len(x), w, 0.05)


def _seconds(workers: int, cache: str) -> float:
    caches = ("XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
    environment = os.environ | dict.fromkeys(caches, cache)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", __name__, str(workers)], env=environment, check=True)
    return time.perf_counter() - start


def run(args: argparse.Namespace) -> None:
    heading("Five calls", "First run, s", "Second run, s", "Ratio")
    for label, workers in (("Embedded", 0), ("4 workers sharing the card", 4)):
        with TemporaryDirectory() as cache:
            first, second = (_seconds(workers, cache) for _ in range(2))
        row(label, first, second, first / second)


if __name__ == "__main__":
    count = int(sys.argv[1])
    with mg.Context.local(count, rmm_pool_size="2GB") if count else mg.Context() as own:
        job(own)
