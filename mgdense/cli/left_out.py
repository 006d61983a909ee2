"""Counts the totals and empty rows that the reader leaves out of a command's inputs."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def counting(args: argparse.Namespace) -> Iterator[None]:
    """Fills `args.left_out` by path, since a command may open one file several times."""

    def note(record: logging.LogRecord) -> bool:
        args.left_out.update([record.args])
        return False

    args.left_out, level = {}, (logger := logging.getLogger("mgdense.read")).level
    logger.setLevel(logging.INFO)
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)


def count(args: argparse.Namespace) -> dict[str, int]:
    return {"rows_left_out": sum(args.left_out.values())}


def facts(result: dict[str, Any]) -> list[tuple[str, object]]:
    rows = result.get("rows_left_out")
    return [("Rows left out", f"{rows:,}, as totals or empty rows")] if rows else []
