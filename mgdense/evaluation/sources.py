"""What to check, and what to say, when a file may have changed under its array."""

from __future__ import annotations

from mgdense.errors import InvalidDataError
from mgdense.evaluation.snapshot import Snapshot
from mgdense.expr.files import SourceChanged, SourceUnseen
from mgdense.expr.operations import Stored
from mgdense.expr.work import Load
from mgdense.plan.steps import Plan
from mgdense.runtime.base import Runtime


def _loads(plan: Plan) -> list[Load]:
    return [step.work for step in plan.steps if isinstance(step.work, Load)]


def check_on_client(plan: Plan) -> None:
    """A worker may take a new file for its host's copy. The client knows which file it opened."""
    for load in plan.derived(_loads):
        load.source.check(load.region)


def explained(
    error: SourceChanged | SourceUnseen, runtime: Runtime, snapshot: Snapshot, plan: Plan
) -> Exception:
    """The error with its remedy, which differs if Dask was making a lost block again."""
    reads = bool(plan.derived(_loads))
    lost = "a block was lost with a worker, and could not be read again"
    was_lost = runtime.client is not None and any(
        isinstance(op, Stored) and not (reads and all(map(runtime.holds, op.blocks)))
        for op in (node.op for node in snapshot.stored)
    )
    if isinstance(error, SourceUnseen):
        cause = f"{lost}: {error.strerror}" if was_lost else error.strerror
        return FileNotFoundError(error.errno, cause, error.filename)
    if was_lost:
        return InvalidDataError(
            f"{lost}: {error}; make the array again, and keep a file as it is for as long as "
            "arrays that came from it are in use"
        )
    return InvalidDataError(
        f"{error}; read it again, or persist() the array before the file changes"
    )
