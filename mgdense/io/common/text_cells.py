"""Keys as the cells of a text file."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mgdense.errors import InvalidDataError
from mgdense.io.common.tables import is_text

_FORMULA = r"^'*[=+\-@\t\r]"
_SIGNED_NUMBER = r"^'*[-+]([0-9.]+([eE][-+]?[0-9]+)?)?$"  # or a sign alone: no spreadsheet runs it


def _is_formula(texts: Any) -> Any:
    starts, harmless = (pc.match_substring_regex(texts, x) for x in (_FORMULA, _SIGNED_NUMBER))
    return pc.and_not(starts, harmless)


def unescaped(texts: Any) -> Any:
    """Without the apostrophe that `as_cells` adds."""
    is_escaped = pc.and_(pc.starts_with(texts, "'"), _is_formula(texts))
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(texts, 1), texts)


def check_fits_text(field: pa.Field) -> None:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    tests = (pa.types.is_primitive, pa.types.is_decimal, pa.types.is_null, is_text)
    if kind != pa.uuid() and not any(test(kind) for test in tests):
        raise InvalidDataError(
            f"the column {field.name!r} holds {field.type}, which a text file cannot; write Parquet"
        )


def as_cells(values: pa.ChunkedArray, from_text: bool) -> pa.Array:
    """Text is in quotes, and a null is empty. What a text file held is not escaped again."""
    if values.type == pa.uuid():
        return pa.array([str(x or "") for x in values.to_pylist()], "string")
    texts = values.cast(pa.string()).combine_chunks()
    if is_text(values.type):
        if not from_text:
            marked = pc.binary_join_element_wise("'", texts, "")
            texts = pc.if_else(_is_formula(texts), marked, texts)
        texts = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return texts.fill_null("")
