"""Distances between rows, and searches by distance."""
