"""The other files that hold an HDF5 dataset's values.

Where one is missing or too short, HDF5 gives fill values and no error. So each is looked for here,
in the places and the order that HDF5 uses, and its extent is checked.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from mgdense.errors import InvalidDataError
from mgdense.io.hdf5.access import call_with_file, check_can_follow_links, flushed_members
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Shape


class Links(NamedTuple):
    versions: tuple[FileVersion, ...] = ()
    virtual_folder: Path | None = None
    """The folder of sources that are not beside their file, which a worker could not guess."""
    raw_folder: Path | None = None
    """The working folder, if raw files are named from it."""

    def opened(self, file: Any, name: str) -> Any:
        """The dataset, such that HDF5 finds the same files from any working folder."""
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if self.virtual_folder is not None:
            access.set_virtual_prefix(os.fsencode(self.virtual_folder))
        if self.raw_folder is not None and self.raw_folder != Path.cwd():
            access.set_efile_prefix(os.fsencode(self.raw_folder))
        return h5py.Dataset(h5py.h5d.open(file.id, os.fsencode(name), access), readonly=True)


_Mapping = tuple[str, Any, int]
"""A part of a virtual dataset: the source's name, the selection in it, and its size."""


def links_of(path: Path, name: str, file: Any, found: Any) -> Links:
    search = _Search(path, name)
    search.add(path, file, found)
    if others := search.files - {path}:
        check_can_follow_links(path, file)
    for other in others:
        call_with_file(other, flushed_members)
    versions = tuple(map(FileVersion.of, sorted(others | search.raw_files)))
    return Links(versions, search.virtual_folder(), search.raw_folder)


class _Search:
    def __init__(self, path: Path, name: str) -> None:
        self._subject = f"{path}: {name!r}"
        self.files, self.raw_files = set[Path](), set[Path]()
        self.raw_folder: Path | None = None
        self._seen = set[tuple[Path, str]]()
        self._found = set[tuple[Path, str]]()
        self._folders = set[Path]()

    def add(self, path: Path, file: Any, found: Any, is_nested: bool = False) -> None:
        """`found` is a member of the `file` at `path`, or lies behind one of its links."""
        home = path if found.file == file else Path(os.fsdecode(found.file.filename)).absolute()
        self.files |= {path, home}
        if not isinstance(found, h5py.Dataset) or (home, found.name) in self._seen:
            return
        self._seen.add((home, found.name))
        self._add_raw(home, found)
        for name, mappings in _mappings(found).items() if found.is_virtual else ():
            if name == ".":
                self._add_sources(home, mappings, found.file)
            else:
                check_can_follow_links(home, found.file)
                other = self._located(home, name, is_nested)
                call_with_file(other, partial(self._add_sources, other, mappings))

    def _add_sources(self, path: Path, mappings: list[_Mapping], file: Any) -> None:
        for name, selection, size in mappings:
            if not isinstance(source := file.get(name), h5py.Dataset):
                raise self._missing(f"the dataset {name!r}, which {path} does not have")
            if (held := _size_within(selection, source.shape or ())) < size:
                raise self._missing(
                    f"{size} values of {name!r} in {path}, whose shape {source.shape} gives {held}"
                )
            self.add(path, file, source, is_nested=True)

    def _located(self, home: Path, name: str, is_nested: bool) -> Path:
        if (given := Path(name)).is_absolute() and given.is_file():
            return given
        relative = given.name if given.is_absolute() else name
        for folder in (*_prefixes("VDS", home), home.parent, Path.cwd(), home.resolve().parent):
            if (path := folder / relative).is_file():
                if folder != home.parent and is_nested:  # HDF5 passes no folder on to it
                    raise InvalidDataError(
                        f"{self._subject} has a virtual source, in {home}, that names {name!r} "
                        f"from {folder}, where workers would not look; name it from its own folder"
                    )
                if folder != home.parent:
                    self._folders.add(folder)
                if not is_nested:
                    self._found.add((path, relative))
                return path
        raise self._missing(f"the missing file {home.parent / name}")

    def virtual_folder(self) -> Path | None:
        """HDF5 takes one folder to look in first, which must lead to the files that were found."""
        for folder in self._folders:
            for path, relative in self._found:
                first = folder / relative
                if self._folders != {folder} or (first.is_file() and not first.samefile(path)):
                    raise InvalidDataError(
                        f"{self._subject} takes its sources from several folders, such as {folder} "
                        f"and {path.parent}, which workers could confuse; put them in one"
                    )
            return folder
        return None

    def _add_raw(self, home: Path, found: Any) -> None:
        needed = found.size * found.id.get_type().get_size() if found.external else 0
        for name, offset, size in found.external or ():
            if not needed:
                return
            path = (folder := next(_prefixes("EXTFILE", home), Path.cwd())) / name
            if not path.is_file():
                raise self._missing(f"the missing file {path}")
            if (held := path.stat().st_size) < (end := offset + min(size, needed)):
                raise self._missing(f"{end} bytes of {path}, which has {held}")
            self.raw_files.add(path)
            if not Path(name).is_absolute():
                self.raw_folder = folder
            needed -= end - offset

    def _missing(self, what: str) -> InvalidDataError:
        return InvalidDataError(f"{self._subject} needs {what}; restore that, or read the sources")


def _prefixes(kind: str, home: Path) -> Iterator[Path]:
    folders = os.environ.get(f"HDF5_{kind}_PREFIX", "").replace("${ORIGIN}", f"{home.parent}/")
    return (Path(folder).absolute() for folder in folders.split(os.pathsep) if folder)


def _mappings(found: Any) -> dict[str, list[_Mapping]]:
    """A virtual dataset's parts, by file. A name with `%b` stands for one part for each block."""
    by_file = defaultdict(list)
    for target, *names, selection in found.virtual_sources():
        size = _size_within(target, found.shape)
        pieces = [name.split("%%") for name in names]
        count = 1
        if any("%b" in piece for own in pieces for piece in own):
            _, _, counts, block = target.get_regular_hyperslab()
            each = math.prod(block) * math.prod(n for n in counts if n != h5py.h5s.UNLIMITED)
            count, size = size // each, each
        for number in range(count if size else 0):
            file, dataset = ("%".join(x.replace("%b", str(number)) for x in own) for own in pieces)
            by_file[file].append((dataset, selection, size))
    return by_file


def _size_within(selection: Any, shape: Shape) -> int:
    """How many of the selected cells an array of `shape` has. A selection may have no end."""
    if (kind := selection.get_select_type()) != h5py.h5s.SEL_HYPERSLABS:
        return math.prod(shape) if kind == h5py.h5s.SEL_ALL else 0
    if selection.get_simple_extent_ndims() != len(shape):
        return 0
    if not selection.is_regular_hyperslab():
        fits = all(end < n for end, n in zip(selection.get_select_bounds()[1], shape, strict=True))
        return int(selection.get_select_npoints()) * fits
    size = 1
    for length, start, stride, count, block in zip(
        shape, *selection.get_regular_hyperslab(), strict=True
    ):
        starts = range(start, length, stride)[:count]
        size *= (len(starts) - 1) * block + min(block, length - starts[-1]) if starts else 0
    return int(size)
