"""MATLAB's classes, and its files before version 7.3, which SciPy reads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import DType, HostArray
from mgdense.io.common.source import FileSource, library_errors, only_dataset
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Region, Shape, as_index

_TYPES = {
    "logical": "bool",
    **{name: name for name in ("double", "single")},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_REMEDIES = {
    "sparse": "full({})",
    "complex": "real({0}) and imag({0})",
    "table": "table2array({})",
    "cell": "cell2mat({})",
    "struct": "its fields with save -struct",
}


def element_type(path: Path, name: str, matlab_class: str) -> DType:
    if matlab_class not in _TYPES:
        raise InvalidDataError(
            f"{path}: {name!r} is a MATLAB {matlab_class} array, not a dense matrix of real "
            f"numbers; save {_REMEDIES.get(matlab_class, 'such a matrix').format(name)} instead"
        )
    return np.dtype(_TYPES[matlab_class])


@dataclass(frozen=True)
class MatlabSource(FileSource):
    variable: str

    kind = "a MATLAB file"

    def fill(self, region: Region, out: HostArray) -> None:
        out[...] = _loaded(self.path, self.variable)[as_index(region)]


def _loaded(path: Path, name: str) -> Any:
    from scipy.io import loadmat

    with path.open("rb") as file:
        return loadmat(file, variable_names=[name])[name]


def open_source(version: FileVersion, dataset: str | None) -> MatlabSource:
    name, shape, dtype = _variable(replace(version, opened=0), dataset)
    return MatlabSource(version, shape, dtype, "F", None, name)


@lru_cache(8)  # it loads the values, and a caller may ask for both the array and its schema
def _variable(version: FileVersion, dataset: str | None) -> tuple[str, Shape, DType]:
    from scipy.io import whosmat
    from scipy.sparse import issparse

    with library_errors(path := version.path, MatlabSource.kind), path.open("rb") as file:
        classes = {name: kind for name, _, kind in whosmat(file) if not name.startswith("__")}
        data = [name for name, kind in classes.items() if kind != "char"]
        name = only_dataset(path, data if data and dataset is None else [*classes], dataset)
        dtype = element_type(path, name, classes[name])
        values = _loaded(path, name)  # the listing does not tell all
    if issparse(values) or np.iscomplexobj(values):
        element_type(path, name, "sparse" if issparse(values) else "complex")
    return name, values.shape, dtype
