"""CSV and TSV: the start of a file settles how it is written, and PyArrow parses it in pieces."""

from mgdense.io.text.labels import MISSING_LABELS, open_keys, open_labels
from mgdense.io.text.opening import open_source
from mgdense.io.text.writer import prepare

__all__ = ["MISSING_LABELS", "open_keys", "open_labels", "open_source", "prepare"]
