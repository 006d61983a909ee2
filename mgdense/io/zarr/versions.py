"""The files of a Zarr array as they were when it was opened, to be checked a block at a time."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path

import numpy as np

from mgdense.expr.files import SourceChanged
from mgdense.io.storage.versions import FileVersion, unchanged


class FolderVersions:
    """MemoryStore in two flat arrays, which are far smaller and quicker to send than objects."""

    def __init__(self, folder: Path) -> None:
        files = {
            os.fsencode((path := Path(inside, name)).relative_to(folder)): path
            for inside, _, names in os.walk(folder, followlinks=True)
            for name in names
        }
        keys = sorted(files)
        self._folder, self._keys = folder, np.array(keys, bytes)
        self._versions = np.array(
            [pickle.dumps(FileVersion.of(files[x], len(keys))) for x in keys], bytes
        )

    def only(self, keys: Sequence[str]) -> FolderVersions:
        positions = sorted(
            position for key in keys if (position := self._position(key)) is not None
        )
        part = copy(self)
        part._keys, part._versions = self._keys[positions], self._versions[positions]
        return part

    def check(self, keys: Sequence[str]) -> None:
        for version in self._versions_of(keys):
            version.check()

    @contextmanager
    def unchanged(self, keys: Sequence[str]) -> Iterator[None]:
        try:
            with unchanged(self._versions_of(keys)):
                yield
        finally:
            self._positions(keys)

    def _versions_of(self, keys: Sequence[str]) -> list[FileVersion]:
        return [pickle.loads(self._versions[position]) for position in self._positions(keys)]

    def _positions(self, keys: Sequence[str]) -> list[int]:
        """The positions of the keys that have a file. A chunk that had none must not gain one."""
        positions = []
        for key in keys:
            existed = (position := self._position(key)) is not None
            if existed != (self._folder / key).exists():
                raise SourceChanged(
                    f"{self._folder} has changed since ctx.read() opened it: {key} was "
                    f"{'deleted' if existed else 'added'}"
                )
            if position is not None:
                positions.append(position)
        return positions

    def _position(self, key: str) -> int | None:
        position = int(self._keys.searchsorted(name := os.fsencode(key)))
        return position if position < len(self._keys) and self._keys[position] == name else None
