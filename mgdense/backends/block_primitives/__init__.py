"""Sorts, counts, scans and searches of one block, on either back end."""
