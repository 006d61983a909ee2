"""The paths that users give, and the suffixes of compressed files."""

from __future__ import annotations

import os
from pathlib import Path

PathLike = str | os.PathLike[str]

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}


def absolute(path: PathLike) -> Path:
    """A path that is right on the workers too, which have their own working directories."""
    return Path(path).expanduser().absolute()


def codec_of(path: Path) -> str | None:
    return _CODECS.get(path.suffix.lower())


def without_codec(path: Path) -> Path:
    return path.with_suffix("") if codec_of(path) else path


def is_tsv(path: Path) -> bool:
    return without_codec(path).suffix.lower() == ".tsv"


def is_archive(path: Path) -> bool:
    return path.suffix.lower() in (*_CODECS, ".zip", ".xz", ".tar", ".tgz")
