"""CSV and TSV: the start of a file settles how it is written, and PyArrow parses it in pieces."""
