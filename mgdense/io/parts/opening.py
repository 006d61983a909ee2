"""Opens each part, and matches their columns by name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError, MgdenseError
from mgdense.expr import rounding
from mgdense.expr.dtypes import DType
from mgdense.io import parquet
from mgdense.io.common.columns import Heading, Selection, how_to_exclude, numbered
from mgdense.io.common.source import FileSource, Stamp, library_errors
from mgdense.io.formats import HDF5, PARQUET, TEXT
from mgdense.io.parts.keys import keys_of, typed
from mgdense.io.parts.listing import Found
from mgdense.io.parts.stack import Part, Run, StackSource
from mgdense.io.text.compressed import unpacking
from mgdense.runtime.base import Runtime
from mgdense.runtime.execution.executor import run_each

Column = tuple[str, int]
"""A name, and how many columns before it have the same."""
Opener = Callable[..., FileSource]


@dataclass(frozen=True)
class _Settled(Selection):
    """What was asked of the table, as one part's own columns."""

    picks: tuple[int, ...]

    def among(self, names: Sequence[str], path: Path, index: Collection[str] = ()) -> list[int]:
        return list(self.picks)


class _NamesFound(MgdenseError):
    pass


class _Inquiry(Selection):
    """Ends the opening of a text file as soon as its names are known."""

    def among(self, names: Sequence[str], path: Path, index: Collection[str] = ()) -> list[int]:
        raise _NamesFound(*names)


class _ThisWorker:
    """Takes the runtime's place, so that a text part costs no round trips of its own."""

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return run_each(None, function, items)


def open_parts(
    runtime: Runtime,
    found: Found,
    selection: Selection,
    dtype: DType | None,
    given: dict[str, Any],
    entry: str = "open_source",
) -> FileSource:
    """`entry` names the format's opener. For labels and keys, the constants stay text."""
    numeric = entry == "open_source"
    module = import_module(f"mgdense.io.{found.format.module}")
    opener = partial(getattr(module, entry), **given)
    if numeric:
        opener = partial(opener, dtype=dtype)
    if found.format is HDF5:
        opener = partial(opener, selection=selection)
    if found.format is TEXT:
        opener = partial(opener, runtime=_ThisWorker())
    stamps, sources = [Stamp.of(file, len(found.parts)) for file in found.parts], {}
    if found.format is TEXT:
        headings = _text_headings(runtime, opener, stamps, selection)
    elif found.format is PARQUET:
        headings = {stamp: parquet.heading(stamp) for stamp in stamps}
    else:
        sources = {stamp: opener(stamp) for stamp in stamps}
        headings = {stamp: _heading_of(source) for stamp, source in sources.items()}
    # Tables of fields have picked their own columns, to which no key is added.
    if picked := any(source.selected for source in sources.values()):
        selection = Selection(None, None)
    if not headings:
        raise InvalidDataError(f"every file of {found.path} is empty")
    # A part with no rows has no say in names and types, which its writer may only have guessed.
    headings = {x: own for x, own in headings.items() if own.has_rows} or headings
    keys = {stamp: {} if picked else keys_of(found.root, stamp.path) for stamp in headings}
    wanted, named = _wanted(found.path, headings, keys, selection)
    places = {stamp: _places(heading.names) for stamp, heading in headings.items()}
    _check_all_have(found.path, wanted, places, keys, named)

    lengths: dict[str, int] = {}
    if found.format is PARQUET and numeric:
        lengths = parquet.list_lengths(list(headings), [name for name, _ in wanted])
        opener = partial(opener, lengths=lengths)
    widths = [lengths.get(name, 1) for name, _ in wanted]
    picks = {x: [own.get(column) for column in wanted] for x, own in places.items()}
    if not sources:
        sources = _tables(runtime if found.format is TEXT else None, opener, selection, picks)
        if found.format is TEXT and (name := _row_names(headings, sources, picks)) is not None:
            others = np.ravel(
                np.array([] if selection.exclude is None else selection.exclude, object)
            )
            return open_parts(runtime, found, Selection(None, [*others, name]), dtype, given, entry)
        picks = {stamp: _renumbered(own, widths) for stamp, own in picks.items()}

    parts, constants = [], {}
    for stamp, firsts in picks.items():
        values: list[Any] = [keys[stamp].get(name) for name, _ in wanted]
        for j in (j for j, first in enumerate(firsts) if first is None and numeric):
            values[j], kind = typed(found.path, wanted[j][0], values[j])
            constants[wanted[j][0], values[j]] = kind
        parts.append(Part(sources[stamp], _runs(widths, firsts, values)))
    parts = [part for part in parts if _height(part.source)] or parts[:1]
    stored = [part.source for part in parts if any(run.first is not None for run in part.runs)]
    may_round = rounding.accepts_rounding(dtype)
    common = rounding.common_type([*(x.dtype for x in stored), *constants.values()], may_round)
    for name, value in constants if common.kind == "f" and not may_round else ():
        if isinstance(value, int) and rounding.is_rounded(value):
            raise rounding.would_round(found.path, name, value)

    edges = tuple(accumulate((_height(part.source) for part in parts), initial=0))
    are_vectors = selection.everything and all(len(x.source.shape) < 2 for x in parts)
    if are_vectors and len(headings) == len(wanted) == 1:
        return parts[0].source  # which may be a scalar
    ndim = 1 if sum(widths) == 1 and (selection.vector or are_vectors) else 2
    names = parquet.spread_names([name for name, _ in wanted], lengths)
    return StackSource(
        Stamp.of(found.root),
        (edges[-1], sum(widths))[:ndim],
        common,
        parts[0].source.order,
        names if named and ndim == 2 else None,
        tuple(parts),
        edges,
        may_round=may_round,
    )


def _height(source: FileSource) -> int:
    return (*source.shape, 1)[0]


def _heading_of(source: FileSource) -> Heading:
    names = source.columns or numbered((*source.shape, 1, 1)[1])
    return Heading(names, has_rows=_height(source) > 0)


def _text_headings(
    runtime: Runtime, opener: Opener, stamps: list[Stamp], selection: Selection
) -> dict[Stamp, Heading]:
    inquiry = _Inquiry(selection.columns, selection.exclude)
    answers = zip(stamps, runtime.map(partial(_text_names, opener, inquiry), stamps), strict=True)
    names = {stamp: own for stamp, own in answers if own is not None}
    # Some writers give only the first part a header.
    first = next(iter(names.values()), ())
    bare = numbered(len(first))
    return {stamp: Heading(first if own == bare else own) for stamp, own in names.items()}


def _text_names(opener: Opener, inquiry: _Inquiry, stamp: Stamp) -> tuple[str, ...] | None:
    """`None` for an empty part."""
    with library_errors(stamp.path, "a text table"), unpacking(stamp.path) as file:
        if not file.read(16).strip() and not file.read(1):
            return None
    try:
        opener(stamp, inquiry)
    except _NamesFound as found:
        return found.args
    raise AssertionError("a text file is opened through its selection")


def _places(names: Sequence[str]) -> dict[Column, int]:
    seen: Counter[str] = Counter()
    places = {}
    for number, name in enumerate(names):
        places[name, seen[name]] = number
        seen[name] += 1
    return places


def _wanted(
    path: Path,
    headings: dict[Stamp, Heading],
    keys: dict[Stamp, dict[str, str | None]],
    selection: Selection,
) -> tuple[list[Column], bool]:
    """The columns to read, and whether their names are more than numbers."""
    distinct = dict.fromkeys(headings.values())
    index = {name for heading in distinct for name in heading.index}
    stored = [column for heading in distinct for column in _places(heading.names)]
    in_folders = [(name, 0) for own in keys.values() for name in own]
    columns = sorted(dict.fromkeys(stored + in_folders), key=lambda column: column[0] in index)
    names = [name for name, _ in columns]
    wanted = [columns[number] for number in selection.among(names, path, index)]
    data = tuple(name for name in names if name not in index)
    return wanted, data != numbered(len(data)) or any(name in index for name, _ in wanted)


def _check_all_have(
    path: Path,
    wanted: list[Column],
    places: dict[Stamp, dict[Column, int]],
    keys: dict[Stamp, dict[str, str | None]],
    named: bool,
) -> None:
    for stamp, own in places.items():
        if not (absent := [x[0] for x in wanted if x not in own and x[0] not in keys[stamp]]):
            continue
        if not named:
            raise InvalidDataError(
                f"the files of {path} are joined by rows, and {stamp.path} has {len(own)} columns "
                f"where another has {max(map(len, places.values()))}; name fewer files with a glob"
            )
        raise InvalidDataError(
            f"only some files of {path} have the column {absent[0]!r}, and {stamp.path} does "
            f"not; {how_to_exclude(*absent[:10])}, or name fewer files with a glob"
        )


def _tables(
    runtime: Runtime | None,
    opener: Opener,
    selection: Selection,
    picks: dict[Stamp, list[int | None]],
) -> dict[Stamp, FileSource]:
    """Each part with only the wanted columns, opened by the workers if there is a `runtime`."""
    jobs = [
        (x, _Settled(selection.columns, selection.exclude, tuple(n for n in own if n is not None)))
        for x, own in picks.items()
    ]
    open_one = partial(_open_one, opener)
    opened = map(open_one, jobs) if runtime is None else runtime.map(open_one, jobs)
    return dict(zip(picks, opened, strict=True))


def _open_one(opener: Opener, job: tuple[Stamp, Selection]) -> FileSource:
    return opener(*job)


def _row_names(
    headings: dict[Stamp, Heading],
    sources: dict[Stamp, FileSource],
    picks: dict[Stamp, list[int | None]],
) -> str | None:
    """The first column of text parts, if it was picked and they left it out, as R's row names."""
    for stamp, source in sources.items():
        if (*source.shape, 1)[1] < sum(n is not None for n in picks[stamp]):
            return headings[stamp].names[0]
    return None


def _renumbered(picks: list[int | None], widths: list[int]) -> list[int | None]:
    """Where each column starts in a source that holds only the picked ones."""
    starts = accumulate(
        (w * (n is not None) for n, w in zip(picks, widths, strict=True)), initial=0
    )
    return [None if n is None else start for n, start in zip(picks, starts, strict=False)]


def _runs(widths: list[int], firsts: list[int | None], values: list[Any]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for stop, width, first, value in zip(accumulate(widths), widths, firsts, values, strict=True):
        if (
            runs
            and (last := runs[-1]).first is not None
            and last.first + len(last.columns) == first
        ):
            runs[-1] = Run(range(last.columns.start, stop), last.first)
        else:
            runs.append(Run(range(stop - width, stop), first, value if first is None else None))
    return tuple(runs)
