"""What a run of chaos leaves behind, and how often it struck during a direct call."""

from __future__ import annotations

import gc
import logging
import time
from typing import Any

import mgdense as mg


def _left_on(dask_worker: Any) -> int:
    server = dask_worker.extensions.get("mgdense")
    return len(dask_worker.data) + (len(server.exchange.tokens()) if server else 0)


def leaked(ctx: mg.Context) -> int:
    """Blocks, messages and tasks that stay, once no array is left."""
    gc.collect()
    for _ in range(100):
        tasks = ctx.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        if not (count := tasks + sum(ctx.client.run(_left_on).values())):
            break
        time.sleep(0.1)
    return count


class GraphFallbacks(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        (logger := logging.getLogger("mgdense")).addHandler(self)
        logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # The causes that lie in a plan start with "it".
        self.count += message.startswith("running as a graph") and "since it " not in message
