"""The types of the columns that a command wrote, as its report names them."""

from __future__ import annotations

import pyarrow as pa

import mgdense as mg

_ARROW_NAMES = {
    "string": "text",
    "large_string": "text",
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
}


def of_array(x: mg.Array) -> str:
    """No format has bfloat16."""
    return "float32" if x.dtype.name == "bfloat16" else str(x.dtype)


def of_columns(member: mg.Array | mg.Keys) -> list[str]:
    if isinstance(member, mg.Array):
        return [of_array(member)] * (member.shape[1] if member.ndim == 2 else 1)
    kinds = member[:0].compute().schema.types
    names = (str(kind.value_type if pa.types.is_dictionary(kind) else kind) for kind in kinds)
    return [_ARROW_NAMES.get(name, name) for name in names]
