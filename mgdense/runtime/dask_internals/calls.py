"""What a worker needs of Dask to serve calls that have no task."""

from __future__ import annotations

from concurrent.futures import Executor
from typing import Any

from distributed import Status
from distributed.core import clean_exception, error_message
from distributed.protocol.serialize import to_serialize
from distributed.sizeof import safe_sizeof


def pickle_error(error: BaseException) -> bytes:
    """Pickles an error with its traceback, as Dask does a task's."""
    pickled: bytes = error_message(error)["exception"].data
    return pickled


def unpickle_error(pickled: bytes) -> BaseException:
    error = clean_exception(pickled)[1]
    assert error is not None
    return error


def shut_down_with(worker: Any, name: str, threads: Executor) -> None:
    worker.executors[name] = threads


def listening_tls(worker: Any) -> Any:
    return worker.security.get_listen_args("worker")["ssl_context"]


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
