"""Handlers, RPC and the event loop. A *node* is a scheduler, a worker or a client."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dask.utils import key_split
from distributed import Status
from distributed.core import clean_exception, error_message
from distributed.protocol.serialize import to_serialize
from distributed.sizeof import safe_sizeof
from tornado.ioloop import PeriodicCallback

_MOST_LOGGED_MESSAGES, _MOST_CACHED_KEYS = 10, 2000


def handlers(server: Any) -> dict[str, Callable[..., Any]]:
    """The functions that answer RPCs, by name. A call of a name that is missing returns None."""
    table: dict[str, Callable[..., Any]] = server.handlers
    return table


def rpc(node: Any, address: str) -> Any:
    """An object whose async methods call the handlers at `address`, over pooled connections."""
    return node.rpc(address)


def scheduler_rpc(node: Any) -> Any:
    return node.scheduler


def event_loop(node: Any) -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = node.loop.asyncio_loop
    return loop


def call_soon(node: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Runs a function or a coroutine function on the node's event loop, from any thread."""
    node.loop.add_callback(function, *args, **kwargs)


def call_later(node: Any, seconds: float, function: Callable[..., Any], *args: Any) -> None:
    call_soon(node, node.loop.call_later, seconds, function, *args)


def call_periodically(server: Any, name: str, seconds: float, function: Callable[[], Any]) -> None:
    """The calls stop when the server closes."""
    server.periodic_callbacks[name] = PeriodicCallback(function, 1e3 * seconds)
    server.periodic_callbacks[name].start()


def shorten_logs(node: Any) -> None:
    """A batched stream logs its last 1,000 messages of up to 1 MB, with their tasks' arguments."""
    is_scheduler = hasattr(node, "stream_comms")
    for stream in node.stream_comms.values() if is_scheduler else [node.scheduler_comm]:
        if stream is not None and stream.recent_message_log.maxlen != 0:
            stream.recent_message_log = deque(stream.recent_message_log, _MOST_LOGGED_MESSAGES)


def trim_key_cache() -> None:
    """Dask caches each key's prefix, for up to 100,000 keys, and ours never come again."""
    if key_split.cache_info().currsize > _MOST_CACHED_KEYS:
        key_split.cache_clear()


def pickle_error(error: BaseException) -> bytes:
    """Pickles an error with its traceback, as Dask does a task's."""
    pickled: bytes = error_message(error)["exception"].data
    return pickled


def unpickle_error(pickled: bytes) -> BaseException:
    error = clean_exception(pickled)[1]
    assert error is not None
    return error


def new_threads(worker: Any, name: str, most: int) -> ThreadPoolExecutor:
    """The worker shuts them down when it closes."""
    worker.executors[name] = threads = ThreadPoolExecutor(most, name)
    return threads


def listening_tls(worker: Any) -> Any:
    return worker.security.get_listen_args("worker")["ssl_context"]


def connecting_tls(worker: Any) -> Any:
    return worker.security.get_connection_args("worker")["ssl_context"]


async def reply_with_blocks(worker: Any, comm: Any, ranks: list[int], blocks: list[Any]) -> Any:
    """Sends a handler's reply, and counts it as a transfer. The handler must return the result."""
    try:
        await comm.write({"ranks": ranks, "blocks": [*map(to_serialize, blocks)]})
    except OSError:
        comm.abort()  # the receiver reports it, unless it has died
    worker.transfer_outgoing_count_total += 1
    worker.transfer_outgoing_bytes_total += sum(map(safe_sizeof, blocks))
    return Status.dont_reply


async def connect(node: Any, address: str) -> None:
    """Makes sure that the node's pool has a connection to `address`."""
    node.rpc.reuse(address, await node.rpc.connect(address))


def unconnected_peers(worker: Any) -> list[str]:
    """The addresses that the worker is trying to connect to, and has no connection to yet."""
    if (pool := worker.rpc).semaphore.locked():  # it is waiting for a turn, and not for a peer
        return []
    return [x for x in pool._connecting if not (pool.available.get(x) or pool.occupied.get(x))]
