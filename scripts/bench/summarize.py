"""`mgdense summarize` on real data and on a large file, in each runtime, checked against NumPy."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import mgdense as mg
from scripts.bench.timing import agree, heading, row

RUNTIMES = {
    "Embedded": [],
    "`LocalCUDACluster`": ["--workers", "1"],
    "3 workers on one GPU": ["--workers", "3"],
}


def spoil(path: Path) -> None:
    a = np.load(path, mmap_mode="r+")
    a[5::997, 3], a[11::1009, 0], a[-1, -1] = np.nan, np.inf, -np.inf


def by_numpy(path: Path) -> dict[str, Any]:
    a = np.load(path, mmap_mode="r")

    def sums(start: int) -> list[Any]:
        part = a[start : start + 4096]
        good = np.isfinite(part).all(axis=1)
        bad, kept = part[~good], part[good].astype(np.float64)
        counts = [np.isnan(bad).sum(), np.isposinf(bad).sum(), np.isneginf(bad).sum(), len(kept)]
        size, squares = np.abs(kept), np.square(kept).sum(axis=0)
        return [
            counts,
            size.sum(),
            size.max(initial=0),
            kept.sum(axis=0),
            squares,
            kept.T @ kept[:, :4],
        ]

    with ThreadPoolExecutor() as pool:
        parts = map(np.array, zip(*pool.map(sums, range(0, len(a), 4096)), strict=True))
    counts, nrm1, largest, first, second, gram = parts
    found = dict(zip(("nan", "posinf", "neginf", "rows_kept"), counts.sum(axis=0), strict=True))
    mean = first.sum(axis=0) / found["rows_kept"]
    std = np.sqrt(second.sum(axis=0) / found["rows_kept"] - mean**2)
    norms = {"nrm1": nrm1.sum(), "nrm2": np.sqrt(second.sum()), "nrm_max": largest.max()}
    return (
        found
        | norms
        | {"mean": mean, "std": std, "gram_trace": second.sum(), "gram": gram.sum(axis=0)}
    )


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "digits.npy", load_digits().data)
        with mg.Context(device="cuda") as ctx:
            mg.write(ctx.random((args.rows, 256), seed=0, dtype=np.float32), folder / "large.npy")
        heading("File", "Runtime", "Whole command, s", "Reading, s", "The rest, s", "Against NumPy")
        for path in sorted(folder.glob("*.npy")):
            spoil(path)
            expected = by_numpy(path)
            for runtime, options in RUNTIMES.items():
                command = ["summarize", str(path), "--json", "--device", "cuda", *options]
                command += ["--out", str(folder / "out"), "--overwrite"]
                start = time.perf_counter()
                found = json.loads(
                    subprocess.check_output([sys.executable, "-m", "mgdense", *command])
                )
                taken, reading = time.perf_counter() - start, found["seconds"].pop("read")
                found["gram"] = np.load(folder / "out" / "gram.npy")[:, :4]
                for key, value in expected.items():
                    agree(
                        f"{key} of {path.name}", found[key], value, 1e-5 if key == "gram" else 1e-9
                    )
                size = f"{path.stem}, {path.stat().st_size / 1e6:,.0f} MB"
                row(size, runtime, taken, reading, sum(found["seconds"].values()), "agrees")
