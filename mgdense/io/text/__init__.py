"""CSV and TSV: the start of a file shows how it is written, and PyArrow parses it in pieces."""
