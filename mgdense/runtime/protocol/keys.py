"""The keys of our tasks and blocks, which name their slot and the call that made them.

A slot is a plan's number for a worker. The scheduler maps each slot to a live worker, its home.
"""

from __future__ import annotations

import uuid
from itertools import count
from typing import Any

from mgdense.plan.programs.tasks import Name

_PREFIX = "mgdense-"
_STEM, _calls = uuid.uuid4().hex[:12], count()

Key = tuple[str, int, int, str]
"""A label, a slot, a rank among the call's tasks, and the call's token."""


def new_token(client: str) -> str:
    """A new name for each call of a client: under an old key, Dask would serve an old result."""
    return f"{client}/{_STEM}-{next(_calls)}"


def task_key(name: Name, token: str) -> Key:
    """The token comes last because the scheduler keeps a record of each first part for good."""
    return f"{_PREFIX}{name.label}", name.worker, name.rank, token


def token_of(key: Key) -> str:
    return key[3]


def client_of(token: str) -> str:
    return token.rpartition("/")[0]


def slot_of(key: Any) -> int | None:
    ours = isinstance(key, tuple) and len(key) == 4 and str(key[0]).startswith(_PREFIX)
    return key[1] if ours else None
