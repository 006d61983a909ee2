"""Takes values from one worker's leg to another's, over Dask's own comms.

A leg offers what it has made. Its reader keeps one request open at each supplier, and is answered
with whatever is ready. A launching thread sees only its `Desk`; the rest runs on the event loop.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from dask.sizeof import sizeof
from distributed import Status
from distributed.protocol.serialize import to_serialize

from mgdense.plan.programs.stages import Leg, Stop, Supplier
from mgdense.plan.steps import Value

_FIRST_PULLS_AT_ONCE = 2
"""All at once, the piece that is needed first would arrive no sooner than the last."""
_MOST_ENDED = 4096

Offer = tuple[int, list[Stop], Any]
"""A value's rank, its readers, and the value."""


class CallEnded(Exception):
    """The client gave the call up, or a part of it failed."""


@dataclass(eq=False)
class _Box:
    """What one leg has ready for another."""

    parcels: dict[int, Any] = field(default_factory=dict)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    on_taken: list[Callable[[], None]] = field(default_factory=list)


class Post:
    def __init__(self, worker: Any) -> None:
        self.worker, self.loop = worker, worker.loop.asyncio_loop
        self.desks: set[Desk] = set()
        self.ended: dict[str, None] = {}
        self._boxes: dict[tuple[str, Stop, Stop], _Box] = {}
        worker.handlers.update(mgdense_pull=self._hand_out, mgdense_steps_left=self.steps_left)

    def steps_left(self, token: str) -> int:
        """Of a call's running legs, with the step that each is at."""
        desks = [desk for desk in list(self.desks) if desk.token == token]
        return sum(len(desk.leg.job.steps) - max(desk.steps_begun - 1, 0) for desk in desks)

    def tokens(self) -> set[str]:
        """The calls that hold anything here."""
        return {desk.token for desk in list(self.desks)} | {token for token, _, _ in self._boxes}

    def end(self, tokens: Collection[str]) -> None:
        """Stops these calls, and whatever is still to come of them."""
        self.ended.update(dict.fromkeys(tokens))
        while len(self.ended) > _MOST_ENDED:
            del self.ended[next(iter(self.ended))]
        for desk in list(self.desks):
            if desk.token in tokens:
                desk.fail("the call was given up")
        for channel in [channel for channel in self._boxes if channel[0] in tokens]:
            self._boxes.pop(channel).filled.set()

    def put(self, desk: Desk, offers: Sequence[tuple[int, Stop, Any, Callable[[], None]]]) -> None:
        for rank, reader, block, on_taken in offers if desk.token not in self.ended else ():
            box = self._boxes.setdefault((desk.token, desk.leg.stop, reader), _Box())
            box.parcels[rank] = block
            box.on_taken.append(on_taken)
            box.filled.set()

    async def _take(self, token: str, source: Stop, reader: Stop) -> _Box:
        if token not in self.ended:
            box = self._boxes.setdefault((token, source, reader), _Box())
            await box.filled.wait()
        if token in self.ended:
            return _Box()
        return self._boxes.pop((token, source, reader))

    async def _hand_out(self, comm: Any, token: str, source: Any, reader: Any) -> Any:
        box = await self._take(token, Stop(*source), Stop(*reader))
        blocks = [*box.parcels.values()]
        try:
            await comm.write({"ranks": [*box.parcels], "blocks": [*map(to_serialize, blocks)]})
        except OSError:
            comm.abort()  # the reader reports it, unless it has died
        self.worker.transfer_outgoing_count_total += 1
        self.worker.transfer_outgoing_bytes_total += sum(map(sizeof, blocks))
        for on_taken in box.on_taken:
            on_taken()
        return Status.dont_reply

    async def pull(self, desk: Desk, peers: Sequence[str]) -> None:
        turns = asyncio.Semaphore(_FIRST_PULLS_AT_ONCE)
        await asyncio.gather(
            *(self._pull(desk, x, peers[x.stop.worker], turns) for x in desk.leg.suppliers)
        )

    async def _pull(
        self, desk: Desk, supplier: Supplier, address: str, turns: asyncio.Semaphore
    ) -> None:
        left, stops = len(supplier.parcels), (supplier.stop, desk.leg.stop)
        # Only a pull that waits for no other work may hold a turn, or all could wait for ever.
        turn: Any = turns if supplier.prompt else nullcontext()
        try:
            while left:
                async with turn:
                    parcels = await self._fetch(address, desk.token, *stops)
                if not parcels:
                    raise CallEnded("it gave the call up")
                left, turn = left - len(parcels), nullcontext()
                desk.deliver([(supplier.parcels[rank], parcels.pop(rank)) for rank in [*parcels]])
        except Exception as error:
            desk.fail(f"nothing came from {address}: {error!r}")

    async def _fetch(self, address: str, token: str, source: Stop, reader: Stop) -> dict[int, Any]:
        if address == self.worker.address:
            box = await self._take(token, source, reader)
            for on_taken in box.on_taken:
                on_taken()
            return box.parcels
        ask = self.worker.rpc(address).mgdense_pull
        reply = await ask(token=token, source=[*source], reader=[*reader])
        return dict(zip(reply["ranks"], reply["blocks"], strict=True))


class Desk:
    """A running leg's access to the post."""

    def __init__(self, post: Post, token: str, leg: Leg, peers: Sequence[str]) -> None:
        self._post, self.token, self.leg, self._peers = post, token, leg, peers
        self._changed = threading.Condition()
        self._arrived: list[tuple[Value, Any]] = []
        self._untaken = self.steps_begun = 0
        self._failure: str | None = None

    def __enter__(self) -> Desk:
        self._post.desks.add(self)
        if self.token in self._post.ended:
            self.fail("the call was given up")
        elif self.leg.suppliers:
            pulling = self._post.pull(self, self._peers)
            self._pulling = asyncio.run_coroutine_threadsafe(pulling, self._post.loop)
        return self

    def __exit__(self, *exception: object) -> None:
        # Open requests are left to their answers: to cancel one would cost its connection.
        self._post.desks.discard(self)
        self.fail("the leg is over")

    def check(self) -> None:
        if self._failure:
            raise CallEnded(self._failure)

    def begin_step(self) -> None:
        self.check()
        self.steps_begun += 1

    def arrivals(self, wait: bool) -> list[tuple[Value, Any]]:
        with self._changed:
            self._changed.wait_for(lambda: self._arrived or self._failure or not wait)
            self.check()
            arrived, self._arrived = self._arrived, []
        return arrived

    def await_room(self) -> None:
        """Waits until readers have taken enough. They take all that is ready, whatever they do."""
        with self._changed:
            self._changed.wait_for(lambda: self._untaken <= self.leg.panel_bytes or self._failure)

    def offer(self, offers: Sequence[Offer]) -> None:
        parcels = [
            (rank, reader, block, self._counted(block, reader))
            for rank, readers, block in offers
            for reader in readers
        ]
        self._post.loop.call_soon_threadsafe(self._post.put, self, parcels)

    def _counted(self, block: Any, reader: Stop) -> Callable[[], None]:
        """Counts a parcel until the function is called. A later wave's reader is not there yet."""
        nbytes = getattr(block, "nbytes", 0) * (reader.wave == self.leg.stop.wave)
        self._count(nbytes)
        return lambda: self._count(-nbytes)

    def _count(self, nbytes: int) -> None:
        with self._changed:
            self._untaken += nbytes
            if self._untaken <= self.leg.panel_bytes < self._untaken - nbytes:
                self._changed.notify()

    def deliver(self, parcels: list[tuple[Value, Any]]) -> None:
        with self._changed:
            if not self._failure:
                self._arrived += parcels
                self._changed.notify()

    def fail(self, reason: str) -> None:
        with self._changed:
            self._failure, self._arrived = self._failure or reason, []
            self._changed.notify()
