"""Dense matrices split across the GPUs of a Dask cluster.

The names in `__all__` are the public interface; every other submodule path is private.
"""

from mgdense import testing
from mgdense.array import Array
from mgdense.context import Context, gpus
from mgdense.errors import (
    ContextError,
    DataLostError,
    DeviceError,
    InvalidDataError,
    MgdenseError,
    OutOfMemoryError,
    ShapeError,
)
from mgdense.functions import (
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
    map_reduce,
    none_of,
    nrm1,
    nrm2,
    nrm_max,
    remove_if,
    sigmoid,
    squared_norm,
    validate,
    vdot,
)
from mgdense.io.files import write
from mgdense.ops.validity import ValidityReport
from mgdense.version import __version__

__all__ = [
    "Array",
    "Context",
    "ContextError",
    "DataLostError",
    "DeviceError",
    "InvalidDataError",
    "MgdenseError",
    "OutOfMemoryError",
    "ShapeError",
    "ValidityReport",
    "__version__",
    "all_finite",
    "all_of",
    "any_of",
    "compress",
    "compute",
    "concatenate",
    "copy_if",
    "dot",
    "drop_nonfinite",
    "explain",
    "flatnonzero",
    "gemm",
    "gemv",
    "gpus",
    "gram",
    "map_reduce",
    "none_of",
    "nrm1",
    "nrm2",
    "nrm_max",
    "remove_if",
    "sigmoid",
    "squared_norm",
    "testing",
    "validate",
    "vdot",
    "write",
]
