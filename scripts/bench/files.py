"""Files in the page cache to the GPU, beside each format's own library."""

from __future__ import annotations

import argparse
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy as cp
import numpy as np
import psutil
import pyarrow.csv
import pyarrow.parquet

import mgdense as mg
from scripts.bench.timing import agree, finished, heading, milliseconds, row, verdict

COLUMNS = 256
PEERS: dict[str, tuple[int, float, Callable[[Path], Any]]] = {
    "npy": (1, 0.5, lambda path: finished(cp.asarray(np.load(path)))),
    "parquet": (2, 1.5, pyarrow.parquet.read_table),
    "csv": (32, 1.5, pyarrow.csv.read_csv),
}
"""What divides the rows, the bar, and the peer."""
EMBEDDING_LENGTH = 768
EMBEDDING_BAR = 1.3


def extra_megabytes(call: Callable[[], Any]) -> float:
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    call()
    done.set()
    watcher.join()
    return (max(sizes) - sizes[0]) / 1e6


def measured(ctx: mg.Context, path: Path, rows: int) -> tuple[float, float]:
    x = ctx.random((rows, COLUMNS), seed=0, dtype=np.float32)
    mg.write(x, path, overwrite=True)
    memory = extra_megabytes(lambda: ctx.read(path).persist())
    agree(path.name, float(mg.nrm2(ctx.read(path) - x)) + 1, 1, 0)
    return milliseconds(lambda: ctx.read(path).persist(), 5), memory


def embeddings(ctx: mg.Context, folder: Path, rows: int) -> None:
    """A column of fixed-size lists, as PyArrow writes it by default."""
    values = np.random.default_rng(0).random((rows, EMBEDDING_LENGTH), np.float32)
    lists = pyarrow.FixedSizeListArray.from_arrays(values.ravel(), EMBEDDING_LENGTH)
    table = pyarrow.table({"embedding": lists})
    pyarrow.parquet.write_table(table, one := folder / "embeddings.parquet")
    (parts := folder / "embeddings").mkdir()
    height = -(-rows // 16)
    for number in range(16):
        part = table.slice(number * height, height)
        pyarrow.parquet.write_table(part, parts / f"part-{number}.parquet")
    heading("Embeddings", "GB", "mgdense, ms", "PyArrow, ms", "Share", "Bar", "Extra host MB")
    for name, path in {"One file": one, "A folder of 16": parts}.items():
        agree(name, ctx.read(path).persist()[::101].compute(), values[::101], 0)
        memory = extra_megabytes(lambda path=path: ctx.read(path).persist())
        ours = milliseconds(lambda path=path: ctx.read(path).persist(), 3)
        theirs = milliseconds(lambda path=path: pyarrow.parquet.read_table(path), 3)
        share = ours / theirs
        row(name, values.nbytes / 1e9, ours, theirs, share, verdict(share, EMBEDDING_BAR), memory)


def run(args: argparse.Namespace) -> None:
    names = ("File", "GB", "mgdense, ms", "Peer, ms", "Share", "Bar", "Extra host MB")
    heading(*names, "A tenth of the rows: ms", "MB")
    with mg.Context(device="cuda") as ctx, tempfile.TemporaryDirectory() as folder:
        for suffix, (divisor, bar, peer) in PEERS.items():
            path, rows = Path(folder, f"x.{suffix}"), args.rows // divisor
            small = measured(ctx, path, rows // 10)
            ours, memory = measured(ctx, path, rows)
            theirs = milliseconds(lambda peer=peer, path=path: peer(path), 2)
            size, share = path.stat().st_size / 1e9, ours / theirs
            row(f"`.{suffix}`", size, ours, theirs, share, verdict(share, bar), memory, *small)
            path.unlink()
        print()
        embeddings(ctx, Path(folder), args.rows // 16)
