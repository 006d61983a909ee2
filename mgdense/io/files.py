"""Picks a format by suffix, and makes every write all or nothing."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from mgdense.array import Array, checked
from mgdense.errors import InvalidDataError
from mgdense.handle import unwrapped
from mgdense.io import npy
from mgdense.ops import evaluation

PathLike = str | os.PathLike[str]


def _checked(path: PathLike) -> Path:
    # Absolute, since workers have working directories of their own.
    full = Path(path).expanduser().absolute()
    if full.suffix.lower() != ".npy":
        raise InvalidDataError(f"{full}: the suffix {full.suffix!r} is no known format; use .npy")
    return full


def open_source(path: PathLike) -> npy.NpyFile:
    return npy.open_file(_checked(path))


def write(x: Array, path: PathLike, *, overwrite: bool = False) -> None:
    """Saves `x`, with each worker writing its own blocks. Runs at the call.

    The file appears only once it is complete, so a failed write leaves an old one whole.
    """
    runtime, node = unwrapped(checked(x))
    target = _checked(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; name a file")
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists; pass overwrite=True to replace it")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent}; create it first")
    unfinished = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        sink = npy.create_file(unfinished, node.layout, node.dtype)
        evaluation.write(runtime, node, sink, sink.order)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
