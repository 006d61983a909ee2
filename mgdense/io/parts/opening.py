"""Opens each part, and matches their columns by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any

from mgdense.errors import InvalidDataError
from mgdense.expr import rounding
from mgdense.expr.dtypes import DType
from mgdense.io.common.columns import Schema, Selection, excluding, numbered
from mgdense.io.common.requests import MAP_HERE, ReadRequest
from mgdense.io.common.source import FileSource, library_errors
from mgdense.io.common.tables import index_names
from mgdense.io.formats import PARQUET, TEXT, Format, load
from mgdense.io.parquet.opening import expanded_names, list_lengths
from mgdense.io.parts.listing import Found
from mgdense.io.parts.names import keys_of, typed
from mgdense.io.parts.stack import Part, Run, StackSource
from mgdense.io.storage.versions import FileVersion
from mgdense.io.text.dialect import open_text

Column = tuple[str, int]
"""A name, and how many columns before it have the same."""


class _Table:
    """The columns of all the parts, and those that the names of `key=value` folders give."""

    def __init__(self, found: Found, parts: dict[FileVersion, Schema], has_keys: bool) -> None:
        # A part with no rows has no say in names and types, which its writer may only have guessed.
        self.parts = {x: own for x, own in parts.items() if not own.is_empty} or parts
        self.keys = {x: keys_of(found.root, x.path) if has_keys else {} for x in self.parts}
        self.positions = {x: _positions(own.columns) for x, own in self.parts.items()}
        types: dict[Column, str] = {}
        for version, own in self.parts.items():
            types |= zip(self.positions[version], own.types, strict=True)
        for name in (name for own in self.keys.values() for name in own):
            types.setdefault((name, 0), "text")
        index = tuple(dict.fromkeys(name for own in self.parts.values() for name in own.index))
        # As in a single file, Parquet's index comes last, and R's row names first.
        self.columns = sorted(types, key=lambda x: x[0] in index and found.format is PARQUET)
        names = tuple(name for name, _ in self.columns)
        self.schema = Schema(found.path, names, tuple(types[x] for x in self.columns), index)

    def check_all_have(self, wanted: list[Column], is_named: bool) -> None:
        path, widest = self.schema.path, max(map(len, self.positions.values()))
        for part, own in self.positions.items():
            absent = [x[0] for x in wanted if x not in own and x[0] not in self.keys[part]]
            if not absent:
                continue
            if not is_named:
                raise InvalidDataError(
                    f"the files of {path} are joined by rows, and {part.path} has {len(own)} "
                    f"columns where another has {widest}; name fewer files with a glob"
                )
            raise InvalidDataError(
                f"only some files of {path} have the column {absent[0]!r}; {part.path} does not",
                excluding(*absent[:10]),
                "name fewer files with a glob",
            )


def read_schema(found: Found, request: ReadRequest) -> Schema:
    table = _Table(found, _schemas(found, request), has_keys=True)
    whole, index = table.schema, index_names(table.parts.values())
    # An unnamed index that only some parts store cannot be read.
    kept = [j for j, name in enumerate(whole.columns) if name in index or name not in whole.index]
    names, types = (tuple(x[j] for j in kept) for x in (whole.columns, whole.types))
    is_empty = all(own.is_empty for own in table.parts.values())
    return Schema(found.path, names, types, tuple(index), is_empty=is_empty)


def open_source(found: Found, request: ReadRequest) -> FileSource:
    """For labels and keys, the values of `key=value` folders stay text."""
    selection, numeric = request.selection, request.purpose == "numbers"
    open_one, sources = load(found.format.reader).open_source, {}
    if found.format.is_table:
        schemas = _schemas(found, request)
    else:
        sources = {version: open_one(version, request) for version in _versions(found)}
        schemas = {version: source.schema() for version, source in sources.items()}
    # HDF5 tables of fields have picked their own columns, to which no key is added.
    if picked := any(source.selected for source in sources.values()):
        selection = Selection()
    table = _Table(found, schemas, has_keys=not picked)
    wanted = [table.columns[number] for number in selection.among(table.schema)]
    names = [name for name, _ in wanted]
    is_named = table.schema.is_named or any(name in table.schema.index for name in names)
    table.check_all_have(wanted, is_named)

    lengths = list_lengths([*table.parts], names) if found.format is PARQUET and numeric else {}
    widths = [lengths.get(name, 1) for name in names]
    picks = {x: [own.get(column) for column in wanted] for x, own in table.positions.items()}
    if not sources:
        each = replace(request, map=MAP_HERE, list_lengths=lengths)
        opened = _for_each(found, request, partial(_open_table, open_one, each), [*picks.items()])
        sources = dict(zip(picks, opened, strict=True))
        picks = {version: _renumbered(own, widths) for version, own in picks.items()}

    parts, constants = [], {}
    for version, firsts in picks.items():
        values: list[Any] = [table.keys[version].get(name) for name in names]
        for j in (j for j, first in enumerate(firsts) if first is None and numeric):
            values[j], kind = typed(found.path, names[j], values[j])
            constants[names[j], values[j]] = kind
        parts.append(Part(sources[version], _runs(widths, firsts, values)))
    parts = [part for part in parts if _height(part.source)] or parts[:1]
    may_round = rounding.accepts_rounding(request.dtype)
    common = _common_type(found.path, parts, constants, may_round)

    edges = tuple(accumulate((_height(part.source) for part in parts), initial=0))
    are_vectors = selection.everything and all(len(x.source.shape) < 2 for x in parts)
    if are_vectors and len(table.parts) == len(wanted) == 1:
        return parts[0].source  # which may be a scalar
    ndim = 1 if sum(widths) == 1 and (selection.vector or are_vectors) else 2
    return StackSource(
        FileVersion.of(found.root),
        (edges[-1], sum(widths))[:ndim],
        common,
        parts[0].source.order,
        expanded_names(names, lengths) if is_named and ndim == 2 else None,
        tuple(parts),
        edges,
        may_round=may_round,
        skipped_rows=sum(part.source.skipped_rows for part in parts),
    )


def _height(source: FileSource) -> int:
    return (*source.shape, 1)[0]


def _versions(found: Found) -> list[FileVersion]:
    return [FileVersion.of(file, len(found.parts)) for file in found.parts]


def _for_each(found: Found, request: ReadRequest, work: Any, items: list[Any]) -> list[Any]:
    """Text parts take long to open, so the workers do it. The client opens the others."""
    return request.map(work, items) if found.format is TEXT else [*map(work, items)]


def _schemas(found: Found, request: ReadRequest) -> dict[FileVersion, Schema]:
    read = partial(_part_schema, found.format, replace(request, map=MAP_HERE))
    answers = zip(each := _versions(found), _for_each(found, request, read, each), strict=True)
    if not (schemas := {version: own for version, own in answers if own is not None}):
        raise InvalidDataError(f"every file of {found.path} is empty")
    if found.format is not TEXT:
        return schemas
    # Some writers give only the first part a header.
    first = next(iter(schemas.values()))
    bare = numbered(len(first.columns))
    return {version: first if own.columns == bare else own for version, own in schemas.items()}


def _part_schema(kind: Format, request: ReadRequest, version: FileVersion) -> Schema | None:
    """None for an empty text file."""
    if kind == TEXT:
        with library_errors(version.path, "a text table"), open_text(version.path) as file:
            if not file.read(16).strip() and not file.read(1):
                return None
    schema: Schema = load(kind.reader).read_schema(version, request)
    return schema


def _open_table(open_one: Any, request: ReadRequest, job: tuple[FileVersion, list[Any]]) -> Any:
    version, picks = job
    selection = replace(request.selection, positions=tuple(n for n in picks if n is not None))
    return open_one(version, replace(request, selection=selection))


def _positions(names: Sequence[str]) -> dict[Column, int]:
    seen: dict[str, Iterator[int]] = defaultdict(count)
    return {(name, next(seen[name])): number for number, name in enumerate(names)}


def _common_type(
    path: Path, parts: list[Part], constants: dict[tuple[str, Any], DType], may_round: bool
) -> DType:
    stored = [part.source for part in parts if any(run.first is not None for run in part.runs)]
    common = rounding.common_type([*(x.dtype for x in stored), *constants.values()], may_round)
    for name, value in constants if common.kind == "f" and not may_round else ():
        if isinstance(value, int) and rounding.is_rounded(value):
            raise rounding.would_round(path, name, value)
    return common


def _renumbered(picks: list[int | None], widths: list[int]) -> list[int | None]:
    """Where each column starts in a source that holds only the picked ones."""
    stored = (0 if n is None else width for n, width in zip(picks, widths, strict=True))
    starts = accumulate(stored, initial=0)
    return [None if n is None else start for n, start in zip(picks, starts, strict=False)]


def _runs(widths: list[int], firsts: list[int | None], values: list[Any]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for stop, width, first, value in zip(accumulate(widths), widths, firsts, values, strict=True):
        last = runs[-1] if runs else None
        if last and last.first is not None and last.first + len(last.columns) == first:
            runs[-1] = Run(range(last.columns.start, stop), last.first)
        else:
            runs.append(Run(range(stop - width, stop), first, value if first is None else None))
    return tuple(runs)
