"""The keys of our tasks and blocks, which name their slot and the call that made them."""

from __future__ import annotations

import uuid
from itertools import count
from typing import Any

from dask.utils import key_split

from mgdense.plan.programs.jobs import Name

_MOST_CACHED_KEYS = 2000
_PREFIX = "mgdense-"

Key = tuple[str, int, int, str]


class Tokens:
    """A new name for each call of a client: under an old key, Dask would serve an old result."""

    def __init__(self, client: str) -> None:
        self._stem, self._calls = f"{client}/{uuid.uuid4().hex[:12]}-", count()

    def __next__(self) -> str:
        return f"{self._stem}{next(self._calls)}"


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


def forget_old_keys() -> None:
    """Dask caches each key's prefix, for up to 100,000 keys, and ours never come again."""
    if key_split.cache_info().currsize > _MOST_CACHED_KEYS:
        key_split.cache_clear()
