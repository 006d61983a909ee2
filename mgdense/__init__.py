"""Dense matrices split across the GPUs of a Dask cluster.

The public interface is `__all__` here, in `linalg` and in `estimators`. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mgdense import testing
from mgdense.arrays.array import Array
from mgdense.arrays.distances import cdist, duplicated, neighbors, pairs_within
from mgdense.arrays.functions import (
    all_finite,
    all_of,
    any_of,
    compress,
    compute,
    concatenate,
    copy_if,
    dot,
    drop_nonfinite,
    explain,
    flatnonzero,
    gemm,
    gemv,
    gram,
    group_reduce,
    map_reduce,
    none_of,
    nrm1,
    nrm2,
    nrm_max,
    persist,
    remove_if,
    shuffle,
    sigmoid,
    squared_norm,
    topk,
    validate,
    vdot,
)
from mgdense.arrays.loops import loop
from mgdense.arrays.numpy_api.functions import BY_MODULE
from mgdense.context import Context, gpus
from mgdense.eager.validity import ValidityReport
from mgdense.errors import (
    ContextError,
    DataLostError,
    DeviceError,
    InvalidDataError,
    MgdenseError,
    OutOfMemoryError,
    ShapeError,
)
from mgdense.io.common.columns import Schema
from mgdense.io.formats import output_format
from mgdense.io.keys.public import Keys
from mgdense.io.writing import write
from mgdense.version import __version__

if TYPE_CHECKING:
    from mgdense import estimators as estimators
    from mgdense import linalg as linalg

__all__ = [
    "Array",
    "Context",
    "ContextError",
    "DataLostError",
    "DeviceError",
    "InvalidDataError",
    "Keys",
    "MgdenseError",
    "OutOfMemoryError",
    "Schema",
    "ShapeError",
    "ValidityReport",
    "__version__",
    "all_finite",
    "all_of",
    "any_of",
    "cdist",
    "compress",
    "compute",
    "concatenate",
    "copy_if",
    "dot",
    "drop_nonfinite",
    "duplicated",
    "explain",
    "flatnonzero",
    "gemm",
    "gemv",
    "gpus",
    "gram",
    "group_reduce",
    "loop",
    "map_reduce",
    "neighbors",
    "none_of",
    "nrm1",
    "nrm2",
    "nrm_max",
    "output_format",
    "pairs_within",
    "persist",
    "remove_if",
    "shuffle",
    "sigmoid",
    "squared_norm",
    "testing",
    "topk",
    "validate",
    "vdot",
    "write",
]


def __getattr__(name: str) -> Any:
    # SciPy and scikit-learn take a second to import, in every worker too.
    if name in ("linalg", "estimators"):
        return import_module(f"mgdense.{name}")
    raise AttributeError(f"module 'mgdense' has no attribute {name!r}")


def _call_solver(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """NumPy's solvers are built on arrays, and need SciPy, so they load at their first call."""
    from mgdense.linalg import numpy_api

    return numpy_api.call(function, args, kwargs)


BY_MODULE["numpy.linalg"] = _call_solver
