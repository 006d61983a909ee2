"""Opens the context that the command line asks for."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import mgdense as mg


def open_context(args: argparse.Namespace) -> mg.Context:
    common: dict[str, Any] = {
        "device": args.device,
        "precision": getattr(args, "precision", "auto"),
        "progress": getattr(args, "shows_progress", False) and sys.stderr.isatty(),
    }
    tls = {name: getattr(args, name) for name in ("tls_ca_file", "tls_cert", "tls_key")}
    if args.scheduler or args.scheduler_file:
        return mg.Context.connect(
            args.scheduler,
            scheduler_file=args.scheduler_file,
            timeout=args.timeout,
            n_workers=args.wait_for_workers or 1,
            **common,
            **tls,
        )
    if args.wait_for_workers or any(tls.values()):
        raise argparse.ArgumentTypeError(
            "--wait-for-workers and the TLS options need --scheduler or --scheduler-file"
        )
    if args.workers:
        return mg.Context.local(args.workers, timeout=args.timeout, **common)
    return mg.Context(**common)


def describe_workers(ctx: mg.Context) -> str:
    workers = ctx.workers()
    names = ", ".join(sorted({worker.name for worker in workers}))
    count = f"{len(workers)} worker{'s' * (len(workers) > 1)}"
    return f"{names}, {'embedded' if ctx.client is None else count}"
