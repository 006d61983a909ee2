"""Puts parts in the order in which they were written, going by their names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mgdense.io.parts.keys import key_of, number

# Polars counts in seven or eight hexadecimal digits.
_COUNTER = re.compile(r"((?<![0-9a-z])[0-9a-f]{7,}(?![0-9a-z])|[0-9]+)", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[0-9a-f]*|[0-9A-F]*")


def in_written_order(root: Path, files: Iterable[Path]) -> list[Path]:
    paths = {file.parts[len(root.parts) :]: file for file in files}
    folders: dict[tuple[str, ...], set[str]] = {}
    for names in paths:
        for depth, name in enumerate(names):
            folders.setdefault(names[:depth], set()).add(name)
    ranks = {
        (*folder, name): rank
        for folder, names in folders.items()
        for rank, name in enumerate(_sorted_siblings(sorted(names)))
    }
    order = sorted(paths, key=lambda names: [ranks[names[: n + 1]] for n in range(len(names))])
    return [paths[names] for names in order]


def _sorted_siblings(names: list[str]) -> list[str]:
    if not any(map(key_of, names)) and _differ_in_a_padded_counter(names):
        return names
    return sorted(names, key=_by_value)


def _differ_in_a_padded_counter(names: list[str]) -> bool:
    if len(set(map(len, names))) > 1:
        return False
    varied = [n for n, letters in enumerate(zip(*names, strict=True)) if len(set(letters)) > 1]
    counters = "".join(name[varied[0] : varied[-1] + 1] for name in names) if varied else ""
    return bool(_HEXADECIMAL.fullmatch(counters))


def _by_value(name: str) -> tuple[Any, ...]:
    """Keys go by their numbers, then by their texts, and null is last."""
    if (key := key_of(name)) is None:
        return _natural(name), 0, 0
    column, text = key
    if text is None:
        return [column], 2, 0
    if (value := number(text)) is None or math.isnan(value):
        return [column], 1, _natural(text)
    return [column], 0, value


def _natural(name: str) -> list[Any]:
    """So that part.10 follows part.9. Read in base 16, decimal numbers keep their order."""
    return [int(word, 16) if n % 2 else word for n, word in enumerate(_COUNTER.split(name))]
