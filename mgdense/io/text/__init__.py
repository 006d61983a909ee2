"""CSV and TSV: the start of a file settles how it is written, and PyArrow parses it in pieces."""

from mgdense.io.text.reader import open_labels, open_source
from mgdense.io.text.writer import prepare

__all__ = ["open_labels", "open_source", "prepare"]
