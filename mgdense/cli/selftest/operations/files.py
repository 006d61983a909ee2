"""Rows that write and read files. A row that only writes gives the path as its result."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.selftest.operands import Operands
from mgdense.cli.selftest.operations.row import (
    EXACT,
    ROUNDED,
    Operation,
    timed,
)

FILES = "files"
_FILE_LIBRARIES = {
    "npy": "numpy",
    "zarr": "zarr",
    "parquet": "pyarrow",
    "h5": "h5py",
    "csv": "pyarrow",
}
MISSING_LIBRARIES = {suffix: x for suffix, x in _FILE_LIBRARIES.items() if not find_spec(x)}
SUFFIXES = [suffix for suffix in _FILE_LIBRARIES if suffix not in MISSING_LIBRARIES]


def _round_trip(suffix: str, d: Operands) -> Any:
    mg.write(d.x[::8], path := _path(d, f"{d.layout.partition}.{suffix}"))
    return d.ctx.read(path, dtype=d.layout.dtype, **d.like_x)


def _path(d: Operands, name: str) -> Path:
    assert d.folder is not None
    return d.folder / name


def _write(suffix: str, d: Operands) -> Path:
    mg.write(d.x, path := _path(d, f"ours.{suffix}"), overwrite=True)
    return path


def _read(suffix: str, d: Operands) -> Any:
    return d.ctx.read(d.once(suffix, partial(_write, suffix, d)), dtype=d.layout.dtype)


def _library_write(suffix: str, d: Operands) -> Path:
    path = _path(d, f"{d.x.dtype}.{suffix}")
    if suffix == "npy":
        np.save(path, d.x)
    elif suffix == "zarr":
        import_module("zarr").create_array(path, data=d.x, overwrite=True)
    elif suffix == "h5":
        with import_module("h5py").File(path, "w") as file:
            file["data"] = d.x
    else:
        table = import_module("pyarrow").table({f"c{j}": x for j, x in enumerate(d.x.T)})
        _arrow("write", suffix)(table, path)
    return path


def _library_read(suffix: str, d: Operands) -> Any:
    path = d.once(suffix, partial(_library_write, suffix, d))
    if suffix == "npy":
        return np.load(path)
    if suffix == "zarr":
        return import_module("zarr").open_array(path)[:]
    if suffix == "h5":
        with import_module("h5py").File(path) as file:
            return file["data"][:]
    return np.array(_arrow("read", suffix)(path).columns, d.x.dtype).T


def _arrow(verb: str, suffix: str) -> Any:
    noun = "csv" if suffix == "csv" else "table"
    return getattr(import_module(f"pyarrow.{suffix}"), f"{verb}_{noun}")


def _names(d: Operands) -> Any:
    return d.once("names", lambda: {"name": (np.arange(len(d.x)) % 9 + 1).astype(str)})


def _names_file(d: Operands) -> Any:
    def write() -> Path:
        table = import_module("pyarrow").table(_names(d) | {"row": np.arange(len(d.x))})
        _arrow("write", "parquet")(table, path := _path(d, "names.parquet"))
        return path

    return d.once("file of names", write)


def _numbers(table: Any) -> Any:
    return table["name"].cast("int64").to_numpy()


def _arrow_names(d: Operands) -> Any:
    return _arrow("read", "parquet")(_names_file(d), columns=["name"])


def _arrow_width(d: Operands) -> int:
    return len(import_module("pyarrow.parquet").read_schema(_names_file(d)))


# fmt: off
FAMILIES: dict[str, list[Operation]] = {
    FILES: [
        *(
            Operation(f".{suffix}", EXACT, partial(_round_trip, suffix), lambda d: d.x[::8])
            for suffix in SUFFIXES
        ),
        *(
            timed(covers, ROUNDED, partial(ours, suffix), partial(reference, suffix), suffix)
            for covers, ours, reference in [
                ("mg.write", _write, _library_write), ("Context.read", _read, _library_read)
            ]
            for suffix in SUFFIXES
        ),
        timed("Context.read_labels", EXACT, lambda d: d.ctx.read_labels(_names_file(d), "name")[0],
              lambda d: _arrow_names(d)["name"].combine_chunks().dictionary_encode().indices),
        timed("Context.read_keys Keys.compute", EXACT,
              lambda d: _numbers(d.ctx.read_keys(_names_file(d), "name").compute()),
              lambda d: _numbers(_arrow_names(d))),
        timed("Context.schema", EXACT, lambda d: len(d.ctx.schema(_names_file(d)).columns),
              _arrow_width),
        timed("Context.askeys Keys.__getitem__", EXACT,
              lambda d: _numbers(d.ctx.askeys(_names(d))[d.index].compute()),
              lambda d: _numbers(import_module("pyarrow").table(_names(d)).take(d.index))),
    ],
}
# fmt: on
