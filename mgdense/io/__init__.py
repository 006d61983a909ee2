"""Reads and writes files, with a folder for each format."""
