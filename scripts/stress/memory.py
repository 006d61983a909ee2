"""Whether memory stays flat over many operations."""

from __future__ import annotations

import argparse
import gc
import itertools
import multiprocessing
from pathlib import Path

import numpy as np
import psutil

import mgdense as mg
from scripts.stress import programs


def resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def serve(args: argparse.Namespace, pipe: multiprocessing.connection.Connection) -> None:
    """A cluster in a process of its own, so that the scheduler's memory is not the client's."""
    with mg.Context.local(
        args.workers, device=args.device, rmm_pool_size="512MiB", protocol="tcp"
    ) as ctx:
        pipe.send(ctx.client.scheduler.address)
        pipe.recv()


def memory(args: argparse.Namespace, folder: Path) -> bool:
    ours, theirs = multiprocessing.Pipe()
    (
        server := multiprocessing.get_context("spawn").Process(target=serve, args=(args, theirs))
    ).start()
    marks, sizes = (args.operations // 10, args.operations), []
    try:
        with mg.Context.connect(ours.recv(), device=args.device, threads=1) as ctx:
            seeds = itertools.count(args.seed)
            for start, stop in itertools.pairwise((0, *marks)):
                for _ in range(start, stop, programs.OPERATIONS):
                    programs.run(ctx, next(seeds), folder)
                workers = max(ctx.client.run(resident).values())
                sizes.append(
                    np.array([resident(), ctx.client.run_on_scheduler(resident), workers]) / 1e6
                )
                print(
                    "MB after {:,}: client {:.1f}, scheduler {:.1f}, worker {:.1f}".format(
                        stop, *sizes[-1]
                    )
                )
    finally:
        ours.send(None)
        server.join()
    return bool((sizes[1] <= 1.1 * sizes[0]).all())
