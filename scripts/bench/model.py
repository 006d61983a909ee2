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


def seconds(size: int, gpus: int, flops: float, moved: float, rate: float) -> float:
    """A worker multiplies one block of B while the next travels, and the last after all have."""
    computing = 2 * size**3 / gpus / flops
    arriving = moved / rate + (gpus - 1) * PULL
    return CALL + gpus * CALL_PER_WORKER + max(computing, arriving + computing / gpus)


def run(args: argparse.Namespace) -> None:
    print("A prediction, not a measurement.\n")
    cases = (f"{precision} over {link}, ms" for precision in FLOPS for link in LINKS)
    heading("Side", "GPUs", "GB to each GPU", *cases)
    for size in (16_384, 65_536):
        for gpus in (2, 8, 64):
            layout = Layout((size, size), 0, even_parts(size, gpus))
            each = cheapest(layout, layout, 4, DEFAULT.large_bytes).moved / gpus
            times = (
                seconds(size, gpus, flops, each, rate)
                for flops in FLOPS.values()
                for rate in LINKS.values()
            )
            row(f"{size:,}", str(gpus), each / 1e9, *(f"{1e3 * time:,.0f}" for time in times))
