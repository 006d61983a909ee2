"""The rule for values that change type as they are decoded or copied in.

An integer is never rounded unless the user asked for a real type. Whatever was asked for, no value
wraps around, and no finite one becomes infinite. `astype` and arithmetic keep NumPy's meaning.

In each function, `holder` is a file's path or a description of the values, and `columns` names the
columns of a matrix, or the one column that a vector is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT64,
    UINT64,
    DType,
    HostArray,
    as_type,
    held,
)

EXACT = 2**53
"""float64 holds every integer of up to this size."""

Names = Sequence[Any] | None


def accepts_rounding(wanted: DType | None) -> bool:
    """Whether a user's `dtype=` asks for integers to be rounded."""
    return wanted is not None and wanted.kind not in "iu"


def common_type(dtypes: Iterable[DType], may_round: bool = False) -> DType:
    """The type of columns or parts side by side. NumPy's is float64 for int64 with uint64."""
    own = set(dtypes)
    common: DType = np.result_type(BOOL, *own) if own else FLOAT64
    are_whole = bool(own) and all(x.kind in "biu" for x in own)
    return INT64 if common.kind == "f" and are_whole and not may_round else common


def converted(
    values: HostArray, dtype: DType, holder: object, columns: Names = None, *, asked: bool
) -> HostArray:
    """Converts `values` to `dtype` by this rule. `asked` says that the user named the type."""
    if dtype.kind in "iu":
        check_range(values, dtype, holder, columns)
        if dtype == UINT64:
            check_range(values, INT64, holder, columns)
    elif not asked:
        check_exact(values, holder, columns)
    with np.errstate(over="ignore"):
        result = as_type(values, held(dtype))
    is_narrowed = _is_real(dtype) and can_fail(values.dtype, dtype, asked=True)
    # NumPy is slow to compare half types.
    if is_narrowed and _reaches(values if dtype in HALVES else result, _largest(dtype)):
        infinite = np.isinf(result) & np.isfinite(values)
        if infinite.any():
            raise out_of_range(holder, *_first(values, infinite, columns), dtype)
    return result


def can_fail(own: DType, dtype: DType, *, asked: bool) -> bool:
    """Whether `converted` refuses any value of the type `own`."""
    if "b" in (own.kind, dtype.kind):
        return False
    if dtype.kind in "iu":
        return not (np.can_cast(own, dtype) and np.can_cast(own, held(dtype)))
    return _largest(own) > _largest(dtype) or (not asked and _has_long_integers(own))


def check_fits(array: Any, dtype: DType, holder: object) -> None:
    """Makes the checks of `converted(..., asked=True)` without moving `array` off its device."""
    if not array.size or not can_fail(array.dtype, dtype, asked=True):
        return
    array = array.astype(FLOAT32) if array.dtype in HALVES else array
    extremes = np.array([array.min().item(), array.max().item()], array.dtype)
    if _is_real(dtype) and not np.isfinite(extremes).all():
        check_fits(np.where(np.isfinite(array), array, 0), dtype, holder)
    else:
        converted(extremes, dtype, holder, asked=True)


def check_whole(own: DType, dtype: DType, holder: object) -> None:
    """Refuses to read reals as integers, since the client cannot check the values in advance."""
    if dtype.kind in "iu" and own.kind not in "biu":
        raise InvalidDataError(
            f"{holder} holds {own}, which dtype={dtype} may not fit; leave it out, and use astype"
        )


def check_exact(values: HostArray, holder: object, columns: Names = None) -> None:
    """Refuses integers that float64 would round."""
    if not _has_long_integers(values.dtype) or not values.size:
        return
    is_long = values.min() < -EXACT or values.max() > EXACT
    if is_long and (changed := changed_as_reals(values)).any():
        raise would_round(holder, *_first(values, changed, columns))


def changed_as_reals(integers: Any) -> Any:
    """Flags those that float64 would round, in a NumPy or CuPy array."""
    reals = integers.astype(FLOAT64)
    inside = reals < float(np.iinfo(integers.dtype).max)  # which itself rounds up
    return np.where(inside, reals, 0).astype(integers.dtype) != integers


def check_range(values: HostArray, dtype: DType, holder: object, columns: Names = None) -> None:
    """Refuses values that the integer type `dtype` cannot hold, NaN included."""
    if not values.size or np.can_cast(values.dtype, dtype):
        return
    limits = np.iinfo(dtype)
    for extreme in (values.min(), values.max()):
        if not (np.isfinite(extreme) and limits.min <= int(extreme) <= limits.max):
            cells = np.isnan(values) if np.isnan(extreme) else values == extreme
            raise out_of_range(holder, *_first(values, cells, columns), dtype)


def suspects(reals: HostArray) -> HostArray | None:
    """Flags the float64 values that may be rounded integers, or is None if there are none.

    After another library has converted some numbers, only the flagged ones need `is_rounded`.
    """
    return np.abs(reals) >= EXACT if _reaches(reals, EXACT) else None


def check_originals(
    reals: HostArray, originals: Callable[[HostArray], Iterable[Any]], holder: object, column: Any
) -> None:
    """Refuses `reals` if any was rounded. `originals(flags)` gives the exact flagged numbers."""
    if (flags := suspects(reals)) is not None:
        for number in originals(flags):
            if is_rounded(number):
                raise would_round(holder, column, number)


def is_rounded(number: int | Decimal | str) -> bool:
    """Whether float64 would change a number's digits before the point."""
    exact = Decimal(number)
    return exact.copy_abs() > EXACT and exact != Decimal(float(exact))


def would_round(holder: object, column: Any, value: object, *more: Remedy) -> InvalidDataError:
    fault = f"{_subject(holder, column)} holds {value}, which float64 would round"
    return InvalidDataError(fault, *_remedies(holder, column), *more)


def out_of_range(holder: object, column: Any, value: Any, dtype: DType) -> InvalidDataError:
    fault = f"{_subject(holder, column)} holds {value}, which does not fit {dtype}"
    if dtype.kind in "iu" and not Decimal(str(value)).is_finite():
        return InvalidDataError(fault, "use a real dtype, such as float64")
    if dtype == INT64:
        return InvalidDataError(fault, *_remedies(holder, column))
    if dtype == FLOAT64:
        return InvalidDataError(fault, "no type is wider, so put inf in its place")
    return InvalidDataError(fault, "use a wider dtype")


def _subject(holder: object, column: Any) -> str:
    if column is None:
        return str(holder)
    if isinstance(holder, Path):
        return f"{holder}: the column {column!r}"
    return f"the column {column!r} of {holder}"


def _remedies(holder: object, column: Any) -> list[Remedy]:
    if isinstance(holder, Path):
        accept = Remedy("accept rounding with {dtype}", dtype="float64")
        avoid = [
            Remedy("carry the column as a key with {keys:read_keys}"),
            Remedy("leave it out with {exclude}", exclude=[column]),
        ]
    else:
        accept = Remedy("accept rounding with ctx.asarray(..., dtype='float64')")
        avoid = [Remedy("take that column on its own")]
    return [accept] if column is None else [accept, *avoid]


def _first(values: HostArray, cells: HostArray, columns: Names) -> tuple[Any, Any]:
    index = np.unravel_index(np.argmax(cells), cells.shape)
    column = columns[int(index[1]) if values.ndim == 2 else 0] if columns else None
    return column, values[index].item()


def _reaches(values: HostArray, size: float) -> bool:
    """Whether any value is that large. It allocates nothing."""
    ends = (np.fmax.reduce(values, None), np.fmin.reduce(values, None)) if values.size else ()
    return any(abs(float(end)) >= size for end in ends)


def _is_real(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in HALVES


def _has_long_integers(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


@cache
def _largest(dtype: DType) -> float:
    return float((np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype.type)).max)
