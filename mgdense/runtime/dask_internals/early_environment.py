"""A nanny whose worker has its environment from its first instruction on.

Dask sets a worker's own variables only after the new process has imported the user's script. Any
use of CUDA there would fix every worker on the same GPU.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from distributed import Nanny

_spawning = threading.Lock()  # the environment is the whole process's
_POLL_SECONDS = 0.002


@contextmanager
def environment(variables: Mapping[str, str], restoring: Iterable[str] = ()) -> Iterator[None]:
    """Sets `variables`. Afterwards they, and those named in `restoring`, are as they were."""
    before = {name: os.environ.get(name) for name in (*variables, *restoring)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class EarlyEnvironmentNanny(Nanny):
    async def instantiate(self) -> Any:
        while not _spawning.acquire(blocking=False):
            await asyncio.sleep(_POLL_SECONDS)
        try:
            with environment(self.env):
                starting = asyncio.ensure_future(super().instantiate())
                while not (starting.done() or self.is_alive()):  # type: ignore[no-untyped-call]
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            _spawning.release()
        return await starting


def with_early_environment(worker_class: type | None) -> dict[str, Any]:
    """The class and options that run a user's `worker_class`, a nanny or a worker, that way."""
    if worker_class is None or worker_class is Nanny:
        return {"cls": EarlyEnvironmentNanny, "options": {}}
    if issubclass(worker_class, Nanny):
        both = type(worker_class.__name__, (EarlyEnvironmentNanny, worker_class), {})
        return {"cls": both, "options": {}}
    return {"cls": EarlyEnvironmentNanny, "options": {"worker_class": worker_class}}
