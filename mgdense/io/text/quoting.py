"""Finds quoted fields, whose own quotes are doubled or, by Spark and R, escaped."""

from __future__ import annotations

import re

_DOUBLED = rb'[^"]*(?:""[^"]*)*'
_ESCAPED = rb'[^"\\]*(?:\\.[^"\\]*)*'


def quoted_field(delimiter: str, content: bytes = _DOUBLED) -> re.Pattern[bytes]:
    mark = re.escape(delimiter.encode())
    return re.compile(rb'"(?<![^%b\r\n]")%b"(?![^%b\r\n])' % (mark, content, mark), re.DOTALL)


def with_doubled_quotes(text: bytes, delimiter: str) -> bytes:
    """A path may end in a backslash, so it is an escape only if nothing else fits the quotes."""
    if b"\\" not in text or b'\\"' not in text:
        return text
    escaped = quoted_field(delimiter, _ESCAPED)
    if b'"' not in quoted_field(delimiter).sub(b"", text) or b'"' in escaped.sub(b"", text):
        return text
    return escaped.sub(lambda field: b'"%b"' % field[0][1:-1].replace(b'\\"', b'""'), text)
