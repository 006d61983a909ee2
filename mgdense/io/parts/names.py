"""What the names of parts say: the columns of `key=value` folders, and the order of writing."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from mgdense.expr.dtypes import FLOAT64, INT64, DType
from mgdense.io.common.columns import not_numeric

# Polars counts in seven or eight hexadecimal digits.
_COUNTER = re.compile(r"((?<![0-9a-z])[0-9a-f]{7,}(?![0-9a-z])|[0-9]+)", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[0-9a-f]*|[0-9A-F]*")
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_REAL = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?|nan)", re.I)


def _key_of(folder: str) -> tuple[str, str | None] | None:
    name, equals, text = folder.partition("=")
    return (unquote(name), None if text in _NULLS else unquote(text)) if name and equals else None


def keys_of(root: Path, file: Path) -> dict[str, str | None]:
    return dict(filter(None, map(_key_of, file.parts[len(root.parts) : -1])))


def _number(text: str) -> float | None:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _REAL.fullmatch(text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower())


def typed(path: Path, name: str, text: str | None) -> tuple[float, DType]:
    """A key's value, and the type that it needs."""
    if text is None:
        return np.nan, FLOAT64
    if (value := _number(text)) is None:
        raise not_numeric(path, "string", name)
    if isinstance(value, bool):
        return value, np.dtype(bool)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value, np.dtype(np.int32) if -(2**31) <= value < 2**31 else INT64
    return value, FLOAT64


def in_written_order(root: Path, files: Iterable[Path]) -> list[Path]:
    """Sorts each folder's entries by themselves, since a counter's style shows only among them."""
    depth, ordered, below = len(root.parts), list[Path](), defaultdict[str, list[Path]](list)
    for file in files:
        (below[file.parts[depth]] if file.parts[depth:] else ordered).append(file)
    for name in _sorted_siblings(sorted(below)):
        ordered += in_written_order(root / name, below[name]) if below[name][1:] else below[name]
    return ordered


def _sorted_siblings(names: list[str]) -> list[str]:
    if not any(map(_key_of, names)) and _differ_in_a_padded_counter(names):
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
    if (key := _key_of(name)) is None:
        return _natural(name), 0, 0
    column, text = key
    if text is None:
        return [column], 2, 0
    if (value := _number(text)) is None or math.isnan(value):
        return [column], 1, _natural(text)
    return [column], 0, value


def _natural(name: str) -> list[Any]:
    """So that part.10 follows part.9. Read in base 16, decimal numbers keep their order."""
    return [int(word, 16) if n % 2 else word for n, word in enumerate(_COUNTER.split(name))]
