"""What to do, and what to say, when blocks are lost with a worker."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.callers import user_frame
from mgdense.errors import DataLostError
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Stored
from mgdense.runtime.base import Runtime

CUT = "its lineage was cut after many updates"


def describe(node: Node) -> str:
    return f"the {node.dtype} array of shape {node.shape}"


def sent_origin(node: Node) -> str:
    """Names an array that is being sent from the client, by the user's line."""
    frame, _ = user_frame()
    return f"{describe(node)} that the client sent at {frame.f_code.co_filename}:{frame.f_lineno}"


def check_held(runtime: Runtime, nodes: Sequence[Node]) -> None:
    for node in nodes:
        if type(op := node.op) is Stored and any(map(runtime.lost, op.blocks)):
            raise DataLostError(_message(describe(node), op.blocks.origin, runtime))


def _message(name: str, origin: str | None, runtime: Runtime) -> str:
    lost = "lost blocks with a worker, and they cannot be recomputed"
    if runtime.backup is True:
        return (
            f"{name} {lost}: backup=True needs two workers, and survives one death at a time but "
            "no restart of the cluster; make it again"
        )
    keep = "A context with backup=True keeps such blocks on a second worker"
    if runtime.backs_up:
        keep = "No backup was finished, or no worker had room for one; backup=True insists on it"
    if origin is None:
        return (
            f"{name} {lost}: its source was scattered, or the cluster restarted; make it again. "
            f"{keep}"
        )
    if origin == CUT:
        return f"{name} {lost}, since {CUT}; make it again. {keep}"
    subject = origin if origin.startswith(name) else f"{name}, made from {origin},"
    return (
        f"{subject} {lost}; send the data again with ctx.asarray, or save it and use ctx.read, "
        f"whose blocks can be read again. {keep}"
    )
