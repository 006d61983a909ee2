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
from mgdense.io.storage.versions import Stamp, unchanged


class FolderStamps:
    """Held in two flat arrays, which are far smaller and quicker to send than objects."""

    def __init__(self, folder: Path) -> None:
        files = {
            os.fsencode((path := Path(inside, name)).relative_to(folder)): path
            for inside, _, names in os.walk(folder, followlinks=True)
            for name in names
        }
        keys = sorted(files)
        self._folder, self._keys = folder, np.array(keys, bytes)
        self._stamps = np.array([pickle.dumps(Stamp.of(files[x], len(keys))) for x in keys], bytes)

    def only(self, keys: Sequence[str]) -> FolderStamps:
        places = sorted(place for key in keys if (place := self._place(key)) is not None)
        part = copy(self)
        part._keys, part._stamps = self._keys[places], self._stamps[places]
        return part

    def check(self, keys: Sequence[str]) -> None:
        for stamp in self._stamps_of(keys):
            stamp.check()

    @contextmanager
    def unchanged(self, keys: Sequence[str]) -> Iterator[None]:
        try:
            with unchanged(self._stamps_of(keys)):
                yield
        finally:
            self._places(keys)

    def _stamps_of(self, keys: Sequence[str]) -> list[Stamp]:
        return [pickle.loads(self._stamps[place]) for place in self._places(keys)]

    def _places(self, keys: Sequence[str]) -> list[int]:
        """Of the keys that have a file. A chunk of fill values has none, and must get none."""
        places = []
        for key in keys:
            existed = (place := self._place(key)) is not None
            if existed != (self._folder / key).exists():
                raise SourceChanged(
                    f"{self._folder} has changed since ctx.read() opened it: {key} was "
                    f"{'deleted' if existed else 'added'}"
                )
            if place is not None:
                places.append(place)
        return places

    def _place(self, key: str) -> int | None:
        place = int(self._keys.searchsorted(name := os.fsencode(key)))
        return place if place < len(self._keys) and self._keys[place] == name else None
