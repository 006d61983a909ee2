"""Other libraries' frames and labelled arrays, as plain values and their columns' labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mgdense import callers
from mgdense.errors import InvalidDataError
from mgdense.expr import rounding
from mgdense.expr.dtypes import FLOAT64, DType, HostArray

_FRAME = "the frame"


class Labelled(NamedTuple):
    values: Any
    labels: Sequence[Any] | None = None

    @property
    def names(self) -> tuple[str, ...] | None:
        return None if self.labels is None else tuple(map(str, self.labels))


def is_dask(values: Any) -> bool:
    """Whether Dask computes `values`. Every xarray object has the method, if only to give None."""
    return hasattr(values.data if _is_xarray(values) else values, "__dask_graph__")


def warn_of_gather(**inputs: Any) -> None:
    """Warns of each input that is a Dask collection. Call it before reading them into NumPy."""
    for name, values in inputs.items():
        if is_dask(values) and not hasattr(values, "to_dask"):  # as our own arrays have
            callers.warn(
                f"{name} is a Dask collection, and all of it is being brought into this process; "
                f"pass ctx.asarray({name}) to keep it on the workers"
            )


def labelled(values: Any, may_round: bool = False) -> Labelled:
    """A frame on the host becomes NumPy. Any other array stays where it is, and as it is.

    Unless it `may_round`, an integer that must become a real and would change is an error.
    """
    if isinstance(values, np.ndarray):
        if values.ndim == 1 and (fields := values.dtype.names) is not None:
            return _from_records(values, fields, may_round)
        return Labelled(unmasked(values, may_round))
    if _is_xarray(values):
        has_labels = values.ndim == 2 and values.dims[1] in getattr(values, "coords", ())
        return Labelled(values.data, list(values[values.dims[1]].values) if has_labels else None)
    if not is_dask(values) and not hasattr(values, "__cuda_array_interface__"):
        if hasattr(values, "isna") and hasattr(values, "dtypes"):
            return Labelled(
                from_pandas(values, may_round), values.columns if values.ndim == 2 else None
            )
        if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
            return _from_arrow(values, may_round)
        if hasattr(values, "collect"):
            raise TypeError(f"a {type(values).__name__} holds no values yet; pass its .collect()")
    return Labelled(values, getattr(values, "columns", None))


def _is_xarray(values: Any) -> bool:
    return hasattr(type(values), "dims") and hasattr(type(values), "data")


def _not_numeric(name: Any, kind: object, how: str = "") -> TypeError:
    if name is None:
        return TypeError(f"the values are {kind}, not numeric; convert them to numbers first")
    return TypeError(
        f"column {name!r} is {kind}, not numeric; convert it to numbers, or leave it out{how}"
    )


def unmasked(values: HostArray, may_round: bool, column: str | None = None) -> HostArray:
    """`values` as a plain array, with NaN in any masked cells."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if values.dtype.kind not in "biuf" or not np.ma.is_masked(values):
        return np.asarray(values)
    real = values.dtype if values.dtype.kind == "f" else FLOAT64
    if not may_round:
        rounding.check_exact(values.filled(0), "the masked array", [column])
    return np.asarray(np.ma.filled(values.astype(real), np.nan))


def pandas_type(table: Any, may_round: bool) -> DType:
    """The common type of a frame's columns, or a series's, if it has no nulls."""
    for name, dtype in (columns := _pandas_columns(table)):
        if dtype.kind not in "biuf":
            raise _not_numeric(name, dtype, f" with .drop(columns=[{name!r}])")
    return rounding.common_type((np.dtype(_numpy_type(x)) for _, x in columns), may_round)


def is_nullable(table: Any) -> bool:
    return any(not isinstance(dtype, np.dtype) for _, dtype in _pandas_columns(table))


def _pandas_columns(table: Any) -> list[tuple[Any, Any]]:
    return list(table.dtypes.items()) if table.ndim == 2 else [(table.name, table.dtype)]


def from_pandas(table: Any, may_round: bool, common: DType | None = None) -> HostArray:
    common = pandas_type(table, may_round) if common is None else common
    if has_nulls := table.isna().to_numpy().any():
        common = common if common.kind == "f" else FLOAT64
    for number, (name, dtype) in enumerate(_pandas_columns(table)):
        own = np.dtype(_numpy_type(dtype))
        if own != common and rounding.can_fail(own, common, asked=may_round):
            column = table.iloc[:, number] if table.ndim == 2 else table
            _check(column.dropna().to_numpy(own), common, _FRAME, name, may_round)
    return np.asarray(
        table.to_numpy(common, na_value=np.nan) if has_nulls else table.to_numpy(common)
    )


def _check(values: HostArray, dtype: DType, holder: object, name: Any, may_round: bool) -> None:
    """Checks that one column keeps its values in the common type of several."""
    if dtype.kind in "iu":
        rounding.check_range(values, dtype, holder, [name])
    elif not may_round:
        rounding.check_exact(values, holder, [name])


def _numpy_type(dtype: Any) -> Any:
    """The NumPy type of a nullable, sparse or plain column."""
    return getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))


def _from_records(records: HostArray, fields: Sequence[str], may_round: bool) -> Labelled:
    for name in fields:
        if records[name].dtype.kind not in "biuf":
            raise _not_numeric(name, records[name].dtype)
    columns = [(name, unmasked(records[name], may_round, name)) for name in fields]
    return _side_by_side(len(records), columns, may_round)


def _from_arrow(values: Any, may_round: bool) -> Labelled:
    import pyarrow as pa  # it takes a tenth of a second

    # Read once, since a stream cannot be read again. A table arrives as one column of structs.
    whole = pa.chunked_array(
        values if hasattr(values, "__arrow_c_stream__") else [pa.array(values)]
    )
    if not pa.types.is_struct(whole.type):
        return Labelled(_arrow_column(None, whole, may_round))
    noted = getattr(getattr(values, "schema", None), "pandas_metadata", None) or {}
    columns = [
        (field.name, _arrow_column(field.name, column, may_round))
        for field, column in zip(whole.type, whole.flatten(), strict=True)
        if field.name not in noted.get("index_columns", ())
    ]
    return _side_by_side(len(whole), columns, may_round)


def is_list(kind: Any) -> bool:
    import pyarrow as pa

    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    return isinstance(kind, (*lists, pa.ListViewType, pa.LargeListViewType))


def arrow_as(column: Any, kind: Any, holder: object, name: str | None, may_round: bool) -> Any:
    """An Arrow column of numbers in the Arrow type `kind`, by the rule for rounding integers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    own, types = column.type, pa.types
    dtype = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
    if column.null_count and dtype.kind != "f":
        raise rounding.out_of_range(holder, name, np.nan, dtype)
    if types.is_decimal(own) and dtype.kind == "i":
        for number in filter(None, pc.min_max(column).as_py().values()):
            if not -(2**63) <= number < 2**63:
                raise rounding.out_of_range(holder, name, number, dtype)
    elif types.is_decimal(own):
        reals = column.cast(pa.string()).cast(kind)  # a direct cast is not always the nearest float
        if not may_round:
            values = reals.to_numpy(zero_copy_only=False)
            rounding.check_originals(values, lambda x: column.filter(x).to_pylist(), holder, name)
        return reals
    elif own != kind and own in (pa.int64(), pa.uint64()):
        _check(column.drop_null().to_numpy(), dtype, holder, name, may_round)
    return column if own == kind else column.cast(kind, safe=False)


def _arrow_column(name: str | None, column: Any, may_round: bool) -> HostArray:
    """A vector, or a matrix for a column of lists. A null is NaN."""
    import pyarrow as pa

    kind, types = column.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        stored = [chunk.storage for chunk in column.chunks]
        return _arrow_column(name, pa.chunked_array(stored, kind.storage_type), may_round)
    if types.is_dictionary(kind):
        _arrow_column(name, pa.chunked_array([], kind.value_type), may_round)
        return _arrow_column(name, column.cast(kind.value_type), may_round)
    if is_list(kind):
        return _arrow_lists(name, column, may_round)
    is_whole = types.is_integer(kind) or types.is_boolean(kind)
    if types.is_decimal(kind) or types.is_null(kind) or (is_whole and column.null_count):
        column = arrow_as(column, pa.float64(), _holder(name), name, may_round)
    elif not (is_whole or types.is_floating(kind)):
        raise _not_numeric(name, kind)
    return np.asarray(column.to_numpy())


def _holder(column: str | None) -> str:
    return "the Arrow array" if column is None else _FRAME


def _arrow_lists(name: str | None, column: Any, may_round: bool) -> HostArray:
    import pyarrow.compute as pc

    items = _arrow_column(name, pc.list_flatten(column), may_round)
    if items.ndim != 1:
        raise _not_numeric(name, column.type)
    rows = np.flatnonzero(column.is_valid().to_numpy())
    lengths = pc.list_value_length(column).drop_null().to_numpy()
    width = int(lengths[0]) if len(rows) else getattr(column.type, "list_size", 0)
    if (ragged := np.flatnonzero(lengths != width)).size:
        raise InvalidDataError(
            f"{'the column' if name is None else f'column {name!r}'} has {lengths[ragged[0]]} "
            f"values at row {rows[ragged[0]]} and {width} at row {rows[0]}; lists must be of "
            "equal length"
        )
    present = items.reshape(len(rows), width)
    if len(rows) == len(column):
        return present
    _check(items, FLOAT64, _holder(name), name, may_round)
    matrix = np.full((len(column), width), np.nan, items.dtype if items.dtype.kind == "f" else None)
    matrix[rows] = present
    return matrix


def _side_by_side(
    height: int, columns: Sequence[tuple[str, HostArray]], may_round: bool
) -> Labelled:
    """One matrix, in which a column that holds several values a row is spread out."""
    names, blocks = [], []
    for name, values in columns:
        width = int(np.prod(values.shape[1:]))
        names += [name] if values.ndim == 1 else [f"{name}[{n}]" for n in range(width)]
        blocks.append(values.reshape(height, width))
    if len(blocks) == 1:
        return Labelled(blocks[0], names)
    common = rounding.common_type((block.dtype for block in blocks), may_round)
    for name, values in columns:
        _check(values.reshape(-1), common, _FRAME, name, may_round)
    matrix = np.empty((height, len(names)), common, "F")
    if blocks:
        np.concatenate(blocks, axis=1, out=matrix, casting="unsafe")
    return Labelled(matrix, names)
