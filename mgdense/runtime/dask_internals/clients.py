"""A client's connection to its scheduler, its futures and its connection pool."""

from __future__ import annotations

import logging
import socket
import ssl
from collections.abc import Iterator
from typing import Any

from distributed import Future, KilledWorker

from mgdense.runtime.dask_internals.servers import call_soon


def status(client: Any) -> str:
    """It is "running", "connecting" during a reconnection, or a word for closed."""
    return str(client.status)


def is_running(client: Any) -> bool:
    return bool(client.status == "running")


def name(client: Any) -> str:
    """The name by which the scheduler knows the client."""
    return str(client.id)


def session(client: Any) -> object:
    """Changes when Dask drops all of the client's futures: at a reconnection or a restart."""
    return client.scheduler_comm, client.generation


def new_future(key: Any, client: Any) -> Future[Any]:
    """One more reference to a key. It does not ask the scheduler to hold the key."""
    return Future(key, client)


def clear_metadata(client: Any, key: str) -> None:
    """It does not wait, so that a finalizer may call it."""
    if is_running(client):
        call_soon(client, client.scheduler.set_metadata, keys=[key], value={})


async def death_record(client: Any, killed: KilledWorker) -> tuple[str, int | None, list[str]]:
    """The worker's address, its memory if its nanny killed it for that, and why it was removed."""
    address = killed.last_worker.address
    kills, events = [await client.get_events(x) for x in ("worker-restart-memory", address)]
    nbytes = next((kill["rss"] for _, kill in kills if kill["worker"] == address), None)
    return address, nbytes, [str(x.get("stimulus_id")) for _, x in events if isinstance(x, dict)]


def tls_context(client: Any) -> ssl.SSLContext | None:
    context: ssl.SSLContext | None = client.connection_args["ssl_context"]
    return context


def busy_sockets(client: Any) -> Iterator[socket.socket]:
    """The sockets of the RPCs that are under way. Call it on the event loop."""
    for comms in client.rpc.occupied.values():
        for stream in (getattr(comm, "stream", None) for comm in comms):  # UCX has none
            if stream and not stream.closed():
                yield stream.socket


def hide_cancellation_errors() -> None:
    """Ctrl-C has Dask cancel the call that it waits for, which fails if that has yet to begin."""
    logging.getLogger("tornado.application").addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, NameError) and "sync.<locals>.cancel" in record.getMessage())
