"""Other libraries' frames and labelled arrays, as plain values and their columns' labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mgdense import callers
from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray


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
    """To be called before these inputs are read into NumPy."""
    for name, values in inputs.items():
        if is_dask(values) and not hasattr(values, "to_dask"):  # as our own arrays have
            callers.warn(
                f"{name} is a Dask collection, and all of it is being brought into this process; "
                f"pass ctx.asarray({name}) to keep it on the workers"
            )


def labelled(values: Any) -> Labelled:
    """A frame on the host becomes NumPy. Any other array stays where it is, and as it is."""
    if isinstance(values, np.ma.MaskedArray):
        raise InvalidDataError("a masked array's mask would be lost; pass a.filled(np.nan)")
    if isinstance(values, np.ndarray):
        fields = values.dtype.names if values.ndim == 1 else None
        return Labelled(values) if fields is None else _from_records(values, fields)
    if _is_xarray(values):
        has_labels = values.ndim == 2 and values.dims[1] in getattr(values, "coords", ())
        return Labelled(values.data, list(values[values.dims[1]].values) if has_labels else None)
    if not is_dask(values) and not hasattr(values, "__cuda_array_interface__"):
        if hasattr(values, "isna") and hasattr(values, "dtypes"):
            return Labelled(_from_pandas(values), values.columns if values.ndim == 2 else None)
        if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
            return _from_arrow(values)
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


def _from_pandas(table: Any) -> HostArray:
    columns = list(table.dtypes.items()) if table.ndim == 2 else [(table.name, table.dtype)]
    for name, dtype in columns:
        if dtype.kind not in "biuf":
            raise _not_numeric(name, dtype, f" with .drop(columns=[{name!r}])")
    common = np.result_type(*(_numpy_type(dtype) for _, dtype in columns), bool)
    if table.isna().to_numpy().any():
        return np.asarray(table.to_numpy(common if common.kind == "f" else float, na_value=np.nan))
    return np.asarray(table.to_numpy(common))


def _numpy_type(dtype: Any) -> Any:
    """Of a nullable column, a sparse one or a plain one."""
    return getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))


def _from_records(records: HostArray, fields: Sequence[str]) -> Labelled:
    for name in fields:
        if records[name].dtype.kind not in "biuf":
            raise _not_numeric(name, records[name].dtype)
    return _side_by_side(len(records), [(name, records[name]) for name in fields])


def _from_arrow(values: Any) -> Labelled:
    import pyarrow as pa  # it takes a tenth of a second

    # Read once, since a stream cannot be read again. A table arrives as one column of structs.
    whole = pa.chunked_array(
        values if hasattr(values, "__arrow_c_stream__") else [pa.array(values)]
    )
    if not pa.types.is_struct(whole.type):
        return Labelled(_arrow_column(None, whole))
    from_pandas = getattr(getattr(values, "schema", None), "pandas_metadata", None) or {}
    columns = [
        (field.name, _arrow_column(field.name, column))
        for field, column in zip(whole.type, whole.flatten(), strict=True)
        if field.name not in from_pandas.get("index_columns", ())
    ]
    return _side_by_side(len(whole), columns)


def is_list(kind: Any) -> bool:
    """Of an Arrow type."""
    import pyarrow as pa

    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    return isinstance(kind, (*lists, pa.ListViewType, pa.LargeListViewType))


def _arrow_column(name: str | None, column: Any) -> HostArray:
    """A vector, or a matrix for a column of lists. A null is NaN."""
    import pyarrow as pa

    kind, types = column.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        stored = [chunk.storage for chunk in column.chunks]
        return _arrow_column(name, pa.chunked_array(stored, kind.storage_type))
    if types.is_dictionary(kind):
        _arrow_column(name, pa.chunked_array([], kind.value_type))
        return _arrow_column(name, column.cast(kind.value_type))
    if is_list(kind):
        return _arrow_lists(name, column)
    if types.is_decimal(kind):  # a direct cast is not always the nearest float
        column = column.cast(pa.string()).cast(pa.float64())
    elif types.is_null(kind) or (types.is_boolean(kind) and column.null_count):
        column = column.cast(pa.float64())
    elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        raise _not_numeric(name, kind)
    return np.asarray(column.to_numpy())


def _arrow_lists(name: str | None, column: Any) -> HostArray:
    import pyarrow.compute as pc

    items = _arrow_column(name, pc.list_flatten(column))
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
    matrix = np.full((len(column), width), np.nan, items.dtype if items.dtype.kind == "f" else None)
    matrix[rows] = present
    return matrix


def _side_by_side(height: int, columns: Sequence[tuple[str, HostArray]]) -> Labelled:
    """One matrix, in which a column that holds several values a row is spread out."""
    names, blocks = [], []
    for name, values in columns:
        width = int(np.prod(values.shape[1:]))
        names += [name] if values.ndim == 1 else [f"{name}[{n}]" for n in range(width)]
        blocks.append(values.reshape(height, width))
    if len(blocks) == 1:
        return Labelled(blocks[0], names)
    matrix = np.empty((height, len(names)), np.result_type(bool, *{b.dtype for b in blocks}), "F")
    return Labelled(np.concatenate(blocks, axis=1, out=matrix) if blocks else matrix, names)
