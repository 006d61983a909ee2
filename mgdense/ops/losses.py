"""What to do, and what to say, when blocks have gone with a worker."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from mgdense.errors import DataLostError, TransferLost
from mgdense.expr.nodes import Node, Stored
from mgdense.plan.snapshot import Snapshot
from mgdense.runtime.base import Runtime

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_RETRIES = 3
_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]
CUT = "its lineage was cut after many updates"


def _named(node: Node) -> str:
    return f"the {node.dtype} array of shape {node.shape}"


def sent_origin(node: Node) -> str:
    """Names an array that is being sent from the client, by the user's line."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    line = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return f"{_named(node)} that the client sent{line}"


def check_held(runtime: Runtime, snapshot: Snapshot) -> None:
    for node, op in zip(snapshot.nodes, snapshot.found, strict=True):
        if isinstance(op, Stored) and any(map(runtime.lost, op.blocks)):
            raise DataLostError(_message(_named(node), op.origin))


def _message(name: str, origin: str | None) -> str:
    lost = "lost blocks with a worker, and they cannot be recomputed"
    if origin is None:
        return f"{name} {lost}: its source was scattered, or the cluster restarted; make it again"
    if origin == CUT:
        return f"{name} {lost}, since {CUT}; make it again, and mg.write it now and then"
    subject = origin if origin.startswith(name) else f"{name}, made from {origin},"
    return (
        f"{subject} {lost}; send the data again with ctx.asarray, or save it and use ctx.read, "
        "whose blocks can be read again"
    )


def retried(evaluate: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Plans and runs again if all that was lost is a copy of something that the client has."""

    @wraps(evaluate)
    def attempts(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for _ in range(_RETRIES):
            with suppress(TransferLost):
                return evaluate(*args, **kwargs)
        return evaluate(*args, **kwargs)

    return attempts
