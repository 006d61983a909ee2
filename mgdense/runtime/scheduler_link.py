"""The client's questions to the placement plugin, each bounded by the context's timeout."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from mgdense.errors import DeviceError

POLL_SECONDS = 1.0


class SchedulerLink:
    def __init__(self, client: Any, timeout: float) -> None:
        self.client = client
        self.timeout = timeout

    def check_connected(self) -> None:
        if self.client.status != "running":
            raise DeviceError(
                f"the Dask client is {self.client.status}, not connected to a scheduler; "
                "make a new Client and a new Context"
            )

    def ask(self, handler: str, **arguments: Any) -> Any:
        self.check_connected()

        async def ask() -> Any:
            answer = getattr(self.client.scheduler, f"mgdense_{handler}")(**arguments)
            return await asyncio.wait_for(answer, self.timeout)

        try:
            return self.client.sync(ask)
        except OSError as error:
            raise DeviceError(f"the scheduler did not answer within {self.timeout:g} s") from error

    def await_workers(self) -> int:
        """Gives up on silent workers, and counts the rest once there is one."""
        deadline = time.monotonic() + self.timeout
        while not (count := self.ask("live_workers", timeout=self.timeout)):
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"the cluster has had no workers for {self.timeout:g} s; "
                    "start some, or raise timeout="
                )
            time.sleep(0.1)
        return int(count)

    def homes(self, count: int) -> list[str]:
        """The addresses of the first `count` slots' workers."""
        self.await_workers()
        return list(self.ask("homes", count=count))
