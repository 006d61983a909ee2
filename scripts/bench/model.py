"""Predicted times for a square float32 product by rows, from the planner's count of bytes."""

from __future__ import annotations

import argparse

from mgdense.layout import Layout, even_parts
from mgdense.plan.variants import cheapest
from scripts.bench.timing import heading, row

FLOPS = 53e12  # one Hopper GPU in true float32, from the gemm section
LINKS = {"NVLink, 300 GB/s": 300e9, "InfiniBand, 25 GB/s": 25e9}
ROUND_TRIP = 0.015


def run(args: argparse.Namespace) -> None:
    print("A model, not a measurement.\n")
    heading("Side", "GPUs", "GB to each GPU", *(f"ms over {link}" for link in LINKS))
    for size in (16_384, 65_536):
        for gpus in (2, 8, 64):
            layout = Layout((size, size), 0, even_parts(size, gpus))
            each = cheapest(layout, layout, 4).moved / gpus
            computing = 2 * size**3 / gpus / FLOPS
            # Transfers overlap the arithmetic, and each source block costs a trip to the scheduler.
            times = [max(computing, each / rate) + gpus * ROUND_TRIP for rate in LINKS.values()]
            row(f"{size:,}", str(gpus), each / 1e9, *(f"{1e3 * time:,.0f}" for time in times))
