"""Carries values between the worker programs of a direct call, over Dask's own comms.

A receiver keeps one request open at each sender, and is answered with whatever is ready. The thread
that runs a program sees only its `Mailbox`. The `Exchange` runs on the event loop.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mgdense.plan.programs.stages import ProgramId, Sender, WorkerProgram
from mgdense.plan.steps import Step, Value
from mgdense.runtime.dask_internals import servers
from mgdense.runtime.execution.dataflow import Message

_FIRST_PULLS_AT_ONCE = 2
"""All at once, the piece that is needed first would arrive no sooner than the last."""
_MOST_ENDED = 4096


class CallEnded(Exception):
    """The client gave the call up, or a peer cannot be reached."""


@dataclass(eq=False)
class _Outbox:
    """What one program has ready for another."""

    blocks: dict[int, Any] = field(default_factory=dict)
    """By rank."""
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    on_taken: list[Callable[[], None]] = field(default_factory=list)

    def mark_taken(self) -> None:
        for callback in self.on_taken:
            callback()


class Exchange:
    def __init__(self, worker: Any) -> None:
        self._worker, self.loop = worker, servers.event_loop(worker)
        self.mailboxes: set[Mailbox] = set()
        self.ended: dict[str, None] = {}
        """The tokens of the latest calls that are over."""
        self._outboxes: dict[tuple[str, ProgramId, ProgramId], _Outbox] = {}
        """By token, sender and receiver."""
        servers.handlers(worker).update(mgdense_pull=self._serve, mgdense_steps_left=self._left)

    def _left(self, token: str) -> int:
        """The steps of a call's running programs that are not finished."""
        own = [mailbox for mailbox in list(self.mailboxes) if mailbox.token == token]
        return sum(len(x.program.steps) - max(x.steps_begun - 1, 0) for x in own)

    def tokens(self) -> set[str]:
        """The calls that hold anything here."""
        return {x.token for x in list(self.mailboxes)} | {token for token, _, _ in self._outboxes}

    def end(self, tokens: Collection[str]) -> None:
        """Stops these calls, and whatever is still to come of them."""
        self.ended.update(dict.fromkeys(tokens))
        while len(self.ended) > _MOST_ENDED:
            del self.ended[next(iter(self.ended))]
        for mailbox in list(self.mailboxes):
            if mailbox.token in tokens:
                mailbox.fail("the call was given up")
        for channel in [channel for channel in self._outboxes if channel[0] in tokens]:
            self._outboxes.pop(channel).filled.set()

    def put(
        self, mailbox: Mailbox, copies: Sequence[tuple[int, ProgramId, Any, Callable[[], None]]]
    ) -> None:
        for rank, receiver, block, on_taken in copies if mailbox.token not in self.ended else ():
            channel = mailbox.token, mailbox.program.id, receiver
            outbox = self._outboxes.setdefault(channel, _Outbox())
            outbox.blocks[rank] = block
            outbox.on_taken.append(on_taken)
            outbox.filled.set()

    async def _take(self, token: str, sender: ProgramId, receiver: ProgramId) -> _Outbox:
        """Waits for a message. The outbox is empty if the call has ended."""
        if token not in self.ended:
            await self._outboxes.setdefault((token, sender, receiver), _Outbox()).filled.wait()
        return _Outbox() if token in self.ended else self._outboxes.pop((token, sender, receiver))

    async def _serve(self, comm: Any, token: str, sender: Any, receiver: Any) -> Any:
        outbox = await self._take(token, ProgramId(*sender), ProgramId(*receiver))
        ranks, blocks = [*outbox.blocks], [*outbox.blocks.values()]
        try:
            return await servers.reply_with_blocks(self._worker, comm, ranks, blocks)
        finally:
            outbox.mark_taken()

    async def pull(self, mailbox: Mailbox, addresses: Sequence[str]) -> None:
        turns, senders = asyncio.Semaphore(_FIRST_PULLS_AT_ONCE), mailbox.program.senders
        await asyncio.gather(
            *(self._pull(mailbox, x, addresses[x.id.worker], turns) for x in senders)
        )

    async def _pull(
        self, mailbox: Mailbox, sender: Sender, address: str, turns: asyncio.Semaphore
    ) -> None:
        left = len(sender.values)
        # Only a pull that waits for no other work may hold a turn, or all could wait for ever.
        turn: Any = turns if sender.is_prompt else nullcontext()
        try:
            while left:
                async with turn:
                    blocks = await self._fetch(address, mailbox, sender.id)
                if not blocks:
                    raise CallEnded("it gave the call up")
                left, turn = left - len(blocks), nullcontext()
                mailbox.deliver({sender.values[rank]: blocks.pop(rank) for rank in [*blocks]})
        except Exception as error:
            mailbox.fail(f"nothing came from {address}: {error!r}")

    async def _fetch(self, address: str, mailbox: Mailbox, sender: ProgramId) -> dict[int, Any]:
        token, receiver = mailbox.token, mailbox.program.id
        if address == self._worker.address:
            (outbox := await self._take(token, sender, receiver)).mark_taken()
            return outbox.blocks
        pull = servers.rpc(self._worker, address).mgdense_pull
        reply = await pull(token=token, sender=[*sender], receiver=[*receiver])
        return dict(zip(reply["ranks"], reply["blocks"], strict=True))


class Mailbox:
    """A running program's access to its peers. The client also stops the program through it."""

    def __init__(
        self, exchange: Exchange, token: str, program: WorkerProgram, addresses: Sequence[str]
    ) -> None:
        self._exchange, self._addresses = exchange, addresses
        self.token, self.program = token, program
        self._changed = threading.Condition()
        self._arrived: dict[Value, Any] = {}
        self._untaken_bytes = self.steps_begun = 0
        self._failure: str | None = None

    def __enter__(self) -> Mailbox:
        self._exchange.mailboxes.add(self)
        if self.token in self._exchange.ended:
            self.fail("the call was given up")
        elif self.program.senders:
            pulling = self._exchange.pull(self, self._addresses)
            self._pulling = asyncio.run_coroutine_threadsafe(pulling, self._exchange.loop)
        return self

    def __exit__(self, *exception: object) -> None:
        # Open requests are left to their answers: to cancel one would cost its connection.
        self._exchange.mailboxes.discard(self)
        self.fail("the program is over")

    def begin_step(self, step: Step) -> None:
        if self._failure:
            raise CallEnded(self._failure)
        self.steps_begun += 1

    def receive(self, wait: bool) -> dict[Value, Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._arrived or self._failure or not wait)
            if self._failure:
                raise CallEnded(self._failure)
            arrived, self._arrived = self._arrived, {}
        return arrived

    def await_room(self) -> None:
        """This cannot deadlock, since receivers take all that is ready, whatever they are doing."""
        most = self.program.panel_bytes
        with self._changed:
            self._changed.wait_for(lambda: self._untaken_bytes <= most or self._failure)

    def send(self, messages: Sequence[Message]) -> None:
        copies = []
        for rank, receivers, block in messages:
            for receiver in receivers:
                # A receiver in a later stage is not running yet, so it must not be waited for.
                nbytes = getattr(block, "nbytes", 0) * (receiver.stage == self.program.id.stage)
                self._count_untaken(nbytes)
                copies.append((rank, receiver, block, partial(self._count_untaken, -nbytes)))
        self._exchange.loop.call_soon_threadsafe(self._exchange.put, self, copies)

    def _count_untaken(self, nbytes: int) -> None:
        with self._changed:
            self._untaken_bytes += nbytes
            if self._untaken_bytes <= self.program.panel_bytes < self._untaken_bytes - nbytes:
                self._changed.notify()

    def deliver(self, blocks: dict[Value, Any]) -> None:
        with self._changed:
            if not self._failure:
                self._arrived |= blocks
                self._changed.notify()

    def fail(self, reason: str) -> None:
        with self._changed:
            self._failure, self._arrived = self._failure or reason, {}
            self._changed.notify()
