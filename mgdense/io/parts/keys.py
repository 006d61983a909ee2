"""Partition keys: columns whose values are in the names of `key=value` folders."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from mgdense.expr.dtypes import FLOAT64, INT64, DType
from mgdense.io.common.columns import not_numeric

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_REAL = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?|nan)", re.I)


def key_of(folder: str) -> tuple[str, str | None] | None:
    name, equals, text = folder.partition("=")
    return (unquote(name), None if text in _NULLS else unquote(text)) if name and equals else None


def keys_of(root: Path, file: Path) -> dict[str, str | None]:
    return dict(filter(None, map(key_of, file.parts[len(root.parts) : -1])))


def number(text: str) -> float | None:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _REAL.fullmatch(text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower())


def typed(path: Path, name: str, text: str | None) -> tuple[float, DType]:
    """A key's value, and the type that it needs."""
    if text is None:
        return np.nan, FLOAT64
    if (value := number(text)) is None:
        raise not_numeric(path, "string", name)
    if isinstance(value, bool):
        return value, np.dtype(bool)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value, np.dtype(np.int32) if -(2**31) <= value < 2**31 else INT64
    return value, FLOAT64
