"""Predicted times on several GPUs, from measured costs and the planner's bytes."""

from __future__ import annotations

import argparse

from mgdense.layout import Layout, even_parts
from mgdense.primitives.products.variants import cheapest
from mgdense.tuning import DEFAULT
from scripts.bench.timing import heading, row

FLOPS = {"float32": 185e12, "TF32": 350e12}  # one Hopper GPU, from tensor_cores and gemm
LINKS = {"NVLink": 300e9, "InfiniBand": 25e9}
CALL, CALL_PER_WORKER = 0.3e-3, 0.04e-3  # from the calls and scaling sections
PULL = 3.5e-3  # rows to columns in the shared_card section, for each of a worker's 7 peers
PASS_RATE = 3.4e12  # bytes a second of the logistic gradient in the core section
STEP, STEP_PER_PEER = 0.28e-3, 0.07e-3  # a tiny step of `mg.loop` in the scaling section
GPUS = 2, 8, 64


def step_seconds(nbytes: float, gpus: int) -> float:
    """Each worker makes one pass over its rows, and sends its partial gradient to every other."""
    return nbytes / gpus / PASS_RATE + STEP + (gpus - 1) * STEP_PER_PEER


def product_seconds(size: int, gpus: int, flops: float, moved: float, rate: float) -> float:
    """A worker multiplies one block of B while the next travels, and the last after all have."""
    computing = 2 * size**3 / gpus / flops
    arriving = moved / rate + (gpus - 1) * PULL
    return CALL + gpus * CALL_PER_WORKER + max(computing, arriving + computing / gpus)


def run(args: argparse.Namespace) -> None:
    print("A prediction, not a measurement.\n")
    cases = (f"{precision} over {link}, ms" for precision in FLOPS for link in LINKS)
    heading("Side", "GPUs", "GB to each GPU", *cases)
    for size in (16_384, 65_536):
        for gpus in GPUS:
            layout = Layout((size, size), 0, even_parts(size, gpus))
            each = cheapest(layout, layout, 4, DEFAULT.large_bytes).moved / gpus
            times = (
                product_seconds(size, gpus, flops, each, rate)
                for flops in FLOPS.values()
                for rate in LINKS.values()
            )
            row(f"{size:,}", str(gpus), each / 1e9, *(f"{1e3 * time:,.0f}" for time in times))
    print()
    heading("A logistic step, GPUs", "8 GB in all, ms", "60 GB on each, ms", "Its efficiency")
    for gpus in GPUS:
        fixed, growing = step_seconds(8e9, gpus), step_seconds(60e9 * gpus, gpus)
        row(str(gpus), 1e3 * fixed, 1e3 * growing, 60e9 / PASS_RATE / growing)
