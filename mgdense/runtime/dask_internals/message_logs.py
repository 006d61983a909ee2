"""Shortens Dask's logs of the messages that it has sent, which keep tasks' arguments alive."""

from __future__ import annotations

from collections import deque
from typing import Any

_MOST_MESSAGES = 10


def shorten_log(stream: Any) -> None:
    """By default, each stream keeps its last 1,000 messages of up to 1 MB."""
    if stream is not None and stream.recent_message_log.maxlen != 0:
        stream.recent_message_log = deque(stream.recent_message_log, _MOST_MESSAGES)
