"""Finds the files that a path or glob stands for, and their format."""

from __future__ import annotations

import errno
import glob
import pickletools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mgdense.errors import InvalidDataError
from mgdense.io import formats
from mgdense.io.common.source import library_errors
from mgdense.io.formats import NPY, PARQUET, TEXT, ZARR, Format
from mgdense.io.parts.names import in_written_order
from mgdense.io.storage.paths import is_archive, without_codec

_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_TABLE_LOGS = {
    "_delta_log": "a Delta",
    ".hoodie": "a Hudi",
    "metadata/*.metadata.json": "an Iceberg",
}
_DASK_TEXT = re.compile(r"\d+\.part")
_NOTES = re.compile(r"(readme|licen[cs]e)(\.(txt|md))?", re.IGNORECASE)


class Found(NamedTuple):
    path: Path
    format: Format
    parts: Sequence[Path] = ()
    """In order, and none for a single file or store."""
    root: Path = Path()
    """The folder below which the parts lie."""


def find(path: Path, format_name: str | None) -> Found:
    kind = None if format_name is None else formats.by_name(format_name)
    if not path.exists() and re.search(r"[*?]|\[.+\]", str(path)):
        root = next(folder for folder in path.parents if folder.is_dir())
        return _as_parts(path, root, _matches(path, root), kind)
    if kind is None and _is_zarr(path):
        kind = ZARR
    if path.is_dir() and not (kind is ZARR and _is_zarr(path)):
        return _as_parts(path, path, list(_files_below(path)), kind or formats.by_suffix(path))
    if (kind := kind or formats.by_suffix(path)) is None:
        raise formats.unknown_suffix(path)
    return Found(path, kind)


def _is_store(path: Path) -> bool:
    return formats.by_suffix(path) is ZARR or any((path / mark).exists() for mark in _ZARR_MARKS)


def _is_zarr(path: Path) -> bool:
    """A store, or a name within one."""
    if _is_store(path):
        return True
    if path.is_file() or not any(formats.by_suffix(folder) is ZARR for folder in path.parents):
        return False
    return not (path.is_dir() and (formats.by_suffix(path) or any(path.rglob("*.parquet"))))


def _is_marker(name: str) -> bool:
    """Whether it holds no data, as _SUCCESS and .crc files do. A folder _id=1 holds data."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _files_below(path: Path) -> Iterator[Path]:
    for entry in path.iterdir():
        if not _is_marker(entry.name):
            yield from _files_at(entry)


def _files_at(path: Path) -> Iterator[Path]:
    return _files_below(path) if path.is_dir() and not _is_store(path) else iter([path])


def _matches(path: Path, root: Path) -> list[Path]:
    pattern = path.relative_to(root)
    wants_markers = any(map(_is_marker, pattern.parts))
    matches = map(Path, glob.glob(str(pattern), root_dir=root, recursive=True))
    kept = [root / x for x in matches if wants_markers or not any(map(_is_marker, x.parts))]
    if not kept:
        raise FileNotFoundError(errno.ENOENT, "No file matches", str(path))
    return list({file for match in kept for file in _files_at(match)})


def _format_of_part(file: Path) -> Format | None:
    if _DASK_TEXT.fullmatch(without_codec(file).name):
        return TEXT
    if (found := formats.by_suffix(file)) or file.is_dir():
        return found or ZARR
    # Hive and Trino give Parquet parts no suffix.
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return PARQUET if stream.read(4) == b"PAR1" else None
    return None


def _as_parts(path: Path, root: Path, files: list[Path], kind: Format | None) -> Found:
    for log, table in _TABLE_LOGS.items():
        if any(root.glob(log)):
            raise InvalidDataError(
                f"{root} is {table} table, whose log drops rows; export it first"
            )
    if not (files := [file for file in files if not _NOTES.fullmatch(file.name)]):
        raise InvalidDataError(f"{path} holds no file to read")
    kinds = {file: _format_of_part(file) for file in sorted(files, key=str)}
    examples = {found: file for file, found in kinds.items() if found is not None}
    is_given = kind is not None
    if kind is None:
        if not examples:
            raise formats.unknown_suffix(next(iter(kinds)))
        if len(examples) > 1:
            one, other, *_ = examples.values()
            raise InvalidDataError(
                f"{path} holds files of several formats, such as {one.name} and {other.name}",
                "pick one with {format}",
                f"with a glob such as '*{one.suffix}'",
            )
        (kind,) = examples
    if kind in examples:
        files = [file for file, found in kinds.items() if found is kind]
        odd = _named_like(files, [file for file, found in kinds.items() if found is None])
        if unsure := [file for file in odd if file.suffix and not is_given]:
            raise formats.unknown_suffix(unsure[0])
        files += odd
    if kind is NPY:
        _check_stacked_by_rows(root / "info")
    return Found(path, kind, in_written_order(root, files), root)


def _named_like(parts: list[Path], others: list[Path]) -> list[Path]:
    """The files among `others` that seem to be parts too, and not notes or checksums."""
    starts = {_before_counter(file) for file in parts} - {None}
    taken = {*parts, *(without_codec(file).with_suffix("") for file in parts)}

    def is_like(file: Path) -> bool:
        if not file.suffix:
            return _before_counter(file) is not None
        is_compressed = is_archive(file) and formats.by_suffix(file.with_suffix(""))
        return bool(is_compressed) or _before_counter(file) in starts

    return [file for file in others if is_like(file) and file.with_suffix("") not in taken]


def _before_counter(file: Path) -> str | None:
    start, *rest = re.split(r"\d", file.stem)
    return start if rest else None


def _check_stacked_by_rows(info: Path) -> None:
    """Dask's to_npy_stack notes its axis in a pickle, which is scanned and never loaded."""
    if info.is_file() and (content := info.read_bytes()).startswith(b"\x80"):
        with library_errors(info, "Dask's note on a stack"):
            values = [x for op, x, _ in pickletools.genops(content) if "PUT" not in op.name]
        for name, axis in pairwise(x for x in values if x is not None):
            if name == "axis" and axis != 0:
                raise InvalidDataError(
                    f"{info.parent} was split along axis {axis}, and parts are joined by rows; "
                    "read it with ctx.asarray(dask.array.from_npy_stack(path))"
                )
